"""The pass that splits a whole model."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...config.split import SplitSettings
from ..errors import SplitError, suggest
from ..tensors.spec import matches
from .builder import Builder
from .operators.info import (
    Node,
    OperatorInfo,
    UnknownSize,
    Unsplittable,
    attribute,
    count_of,
    rank_of,
    size_of,
)
from .reading import reads
from .regions import AXES, Member, regions_of, split_region
from .strategy import SplitOpKey, SplitStrategy

Lookup = Callable[[SplitOpKey, str, SplitStrategy], OperatorInfo | None]

DEVICES = "kernelyard.devices"
_WEIGHTED = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Gemm", "MatMul", "QLinearMatMul")
_ROWS_WORTH_A_HALO = 16


@dataclass
class Outcome:
    """Work is counted in multiply-adds."""

    split: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    """Convolutions and matrix products that stay as they were, and why."""
    work: Counter[int] = field(default_factory=Counter)
    split_work: int = 0
    """What the nodes that were split cost before."""
    left_work: int = 0


def key_of(node: Node) -> SplitOpKey:
    weight = node.inputs[3 if node.op_type == "QLinearConv" else 1] if node.op_type in _WEIGHTED else None
    dtype = node.inputs[0].dtype.numpy().name if node.inputs[0].dtype else "unknown"
    dequantised = (
        node.op_type == "Conv" and getattr(weight and weight.producer(), "op_type", "") == "DequantizeLinear"
    )
    depthwise = bool(weight and weight.shape and attribute(node, "group", 1) > 1 and weight.shape[1] == 1)
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return SplitOpKey(
        name, "int8" if dequantised or dtype == "uint8" or node.op_type == "QLinearConv" else dtype, depthwise
    )


def _rough_work(node: Node) -> int:
    """For a convolution or a matrix product that has no rule to say."""
    x, weight = node.inputs[0], node.inputs[3 if node.op_type.startswith("QLinear") else 1]
    if "Conv" not in node.op_type:
        return count_of(node.outputs[0]) * (x.shape[-1] if x.shape and isinstance(x.shape[-1], int) else 1)
    filters = weight.shape[0] if weight.shape and isinstance(weight.shape[0], int) else 1
    return count_of(x if node.op_type == "ConvTranspose" else node.outputs[0]) * count_of(weight) // filters


class Rewrite:
    """Changes a prepared model in place."""

    def __init__(self, model: Any, settings: SplitSettings, rates: Sequence[float], infos: Lookup) -> None:
        self._model, self._settings, self._infos = model, settings, infos
        self._usual = SplitStrategy(settings.mode, tuple(rates), settings.tiles)
        self._build, self._outcome = Builder(model.graph), Outcome()
        self._nodes = list(model.graph)
        self._members: dict[Node, Member] = {}
        self._by_channel: dict[Node, OperatorInfo] = {}
        self._work: dict[Node, int] = {}

    def run(self) -> Outcome:
        self._plan()
        for nodes in regions_of(self._nodes, self._members):
            if any(map(self._work.get, nodes)):
                self._build.region += 1
                for node, shares in split_region(self._build, nodes, self._members).items():
                    self._count(node, shares)
        for node, info in self._by_channel.items():
            self._build.region += 1
            self._build.shares.clear()
            try:
                self._build.replace(*info.split_channels(self._build, node))
                self._count(node, self._build.shares)
            except Unsplittable as reason:
                self._outcome.left[node.name] = str(reason)
        self._outcome.left_work = sum(self._work.values()) - self._outcome.split_work
        self._model.metadata_props[DEVICES] = ",".join(self._settings.device_names)
        ir.passes.Sequential(passes.TopologicalSortPass(), passes.RemoveUnusedNodesPass())(self._model)
        return self._outcome

    def _plan(self) -> None:
        varying = set(self._model.graph.inputs)
        for node in self._nodes:
            node.name = node.name or node.outputs[0].name
        names = [node.name for node in self._nodes]
        for glob in (glob for glob in self._settings.nodes if not any(matches(name, glob) for name in names)):
            raise SplitError(f"split.nodes: {glob!r} matches no node. {suggest(glob, names, 8)}")
        for node in self._nodes:
            if varying.intersection(reads(node)):
                varying.update(node.outputs)
                try:
                    if node.op_type in ("Gemm", "MatMul") and node.inputs[1] in varying:
                        raise Unsplittable("its weights are not constant")
                    self._plan_node(node)
                except Unsplittable as reason:
                    if self._work.get(node) or node.op_type in _WEIGHTED:
                        self._outcome.left[node.name] = str(reason)
                        self._work.setdefault(node, _rough_work(node))

    def _plan_node(self, node: Node) -> None:
        info = self._info(node, self._strategy(node))
        self._work[node] = info.work(node)
        if info.strategy.mode == "auto":
            info = self._info(node, replace(info.strategy, mode=self._automatic(node, info.strategy)))
        mode = info.strategy.mode
        if mode == "none":
            raise Unsplittable("the settings leave it whole")
        if mode not in AXES:
            self._by_channel |= {node: info} if self._work[node] else {}
            return
        if sum(bool(value.name) for value in node.outputs) > 1:
            raise Unsplittable("it has more than one output")
        try:
            if rank_of(node.outputs[0]) <= AXES[mode] or size_of(node.outputs[0], AXES[mode]) < 2:
                raise Unsplittable(f"it has no {mode} to share out")
            sliced = info.sliced_inputs(node, AXES[mode])
            for index, axis in sliced.items():
                size_of(node.inputs[index], axis)
        except UnknownSize as error:
            self._demand_shapes(node, AXES[mode], error)
            raise
        self._members[node] = Member(info, sliced)

    def _demand_shapes(self, node: Node, axis: int, error: UnknownSize) -> None:
        for value in self._model.graph.inputs if self._work[node] else ():
            if value.shape is None or not all(
                isinstance(size, int) for size in value.shape[axis:][: 1 + 9 * axis]
            ):
                raise SplitError(
                    f"{node.name} can't be split, as {error}. The input {value.name} is {value.shape}: "
                    f"give its sizes, as in --input-shape {value.name}=1,3,640,640"
                )

    def _strategy(self, node: Node) -> SplitStrategy:
        """A light operator goes along with the one that it follows, unless the settings name it."""
        named = [rule for glob, rule in self._settings.nodes.items() if matches(node.name, glob)]
        if named:
            return replace(self._usual, **named[-1].model_dump(exclude_none=True))
        before = (
            self._members.get(value.producer()) for value in reads(node) if node.op_type not in _WEIGHTED
        )
        return next((member.info.strategy for member in before if member), self._usual)

    def _automatic(self, node: Node, strategy: SplitStrategy) -> Any:
        """The batch costs no extra work, and tall maps little. Otherwise, each device takes some filters."""
        sizes = [size if isinstance(size, int) else 0 for size in node.outputs[0].shape or ()]
        if len(sizes) > 1 and sizes[0] >= len(strategy.rates):
            return "batch"
        tall = len(sizes) > 3 and sizes[2] >= _ROWS_WORTH_A_HALO * len(strategy.rates) * strategy.tiles
        return "height" if tall else "out_channels"

    def _info(self, node: Node, strategy: SplitStrategy) -> OperatorInfo:
        key = key_of(node) if node.inputs and node.inputs[0] else SplitOpKey(node.op_type)
        if info := self._infos(key, node.name, strategy) or self._infos(
            SplitOpKey(key.op_type), node.name, strategy
        ):
            return info
        raise Unsplittable(f"operator_infos has no {key}")

    def _count(self, node: Node, shares: Mapping[int, float]) -> None:
        if work := self._work[node]:
            self._outcome.split.append(node.name)
            self._outcome.split_work += work
            self._outcome.work.update({device: round(work * share) for device, share in shares.items()})
