"""Runs a split model: its devices at the same time, and each device's pieces in turn."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ..pool import Pool, usable_cores
from .builder import DEVICE, JOIN, PIECE, REGION
from .operators.info import Node, attribute
from .reading import reads
from .runtime import Runner


class _Place(NamedTuple):
    """Nodes with the same place run as one step. Those that were not split have only a stage."""

    stage: int
    device: str | None
    region: str | None
    piece: str | None


class _Destination(NamedTuple):
    """A piece belongs at `span` on `axis` of the tensor `name`, which is `size` long on that axis."""

    name: str
    axis: int
    size: int
    span: slice


class Step:
    """A step runs some nodes as a model of their own, which it loads when it first sees their inputs."""

    def __init__(self, model: Any, nodes: list[Node], wanted: set[Any], device: str, threads: int) -> None:
        self._model = model
        self._nodes = nodes
        self._device = device
        self._threads = threads
        own = set(nodes)
        read = dict.fromkeys(value for node in nodes for value in reads(node) if value.graph is model.graph)
        self._weights = [value for value in read if value.const_value is not None]
        self.inputs = [
            value.name for value in read if value.const_value is None and value.producer() not in own
        ]
        self.outputs = [value.name for node in nodes for value in node.outputs if value in wanted]
        self._runners: dict[object, Runner] = {}

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {name: values[name] for name in self.inputs}
        key = tuple(map(_list_length, feeds.values()))
        if key not in self._runners:
            self._runners[key] = Runner(self._proto(feeds), self._device, self._threads, lean=True)
        results = self._runners[key].run(self.outputs, feeds)
        return dict(zip(self.outputs, results, strict=True))

    def _proto(self, feeds: Mapping[str, Any]) -> Any:
        helper = onnx.helper
        inputs = [_value_info(name, value) for name, value in feeds.items()]
        weights = [
            onnx.numpy_helper.from_array(value.const_value.numpy(), value.name) for value in self._weights
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        nodes = [ir.to_proto(node) for node in self._nodes]
        graph = helper.make_graph(nodes, "step", inputs, outputs, weights)
        opsets = [helper.make_opsetid(*opset) for opset in self._model.opset_imports.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)


class Schedule:
    """A schedule alternates two kinds of stage: unsplit nodes on the first device, then the ready pieces."""

    def __init__(self, model: Any, devices: Sequence[str]) -> None:
        graph = model.graph
        stage_of = _stages(graph)
        places = {node: _place_of(node, stage_of[node]) for node in graph}
        wanted = set(graph.outputs)
        groups: dict[_Place, list[Node]] = defaultdict(list)
        self._destinations: dict[str, _Destination] = {}
        for node, place in places.items():
            wanted.update(value for value in reads(node) if places.get(value.producer()) != place)
            if JOIN in node.metadata_props:
                self._destinations |= _destinations_of(node)
            else:
                groups[place].append(node)
        stage_count = max(stage_of.values(), default=0) + 1
        self._stages: list[dict[int, list[Step]]] = [defaultdict(list) for _ in range(stage_count)]
        cores = usable_cores()
        for place, nodes in groups.items():
            device = int(place.device or 0)
            threads = cores if place.device is None else max(1, cores // len(devices))
            step = Step(model, nodes, wanted, devices[device], threads)
            self._stages[place.stage][device].append(step)
        self._last_use = {
            name: number
            for number, stage in enumerate(self._stages)
            for steps in stage.values()
            for step in steps
            for name in step.inputs
        }
        self._constants = {
            value.name: value.const_value.numpy() for value in graph.outputs if value.const_value is not None
        }
        self._pool = Pool(len(devices))
        self._lock = threading.Lock()

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        """Returns the named outputs for these inputs."""
        values = {**feeds, **self._constants}

        def take_turns(steps: list[Step]) -> None:
            for step in steps:
                self._keep(step.run(values), values)

        for number, stage in enumerate(self._stages):
            self._pool.map(take_turns, list(stage.values()))
            spent = [name for name in values if self._last_use.get(name) == number and name not in names]
            for name in spent:
                del values[name]
        return [values[name] for name in names]

    def _keep(self, results: Mapping[str, Any], values: dict[str, Any]) -> None:
        """A piece goes straight into its joined tensor, so the pieces are never all alive beside it."""
        for name, part in results.items():
            if name not in self._destinations:
                values[name] = part
                continue
            joined, axis, size, span = self._destinations[name]
            with self._lock:
                if joined not in values:
                    shape = (*part.shape[:axis], size, *part.shape[axis + 1 :])
                    values[joined] = np.empty(shape, part.dtype)
            earlier_axes = (slice(None),) * axis
            values[joined][*earlier_axes, span] = part


def _place_of(node: Node, stage: int) -> _Place:
    tags = node.metadata_props
    return _Place(stage, tags.get(DEVICE), tags.get(REGION), tags.get(PIECE))


def _destinations_of(join: Node) -> dict[str, _Destination]:
    """Maps the name of each input of a region's Concat to its place in the result."""
    sizes = [int(size) for size in join.metadata_props[JOIN].split(",")]
    axis = attribute(join, "axis", 0)
    destinations = {}
    start = 0
    for value, size in zip(join.inputs, sizes, strict=True):
        span = slice(start, start + size)
        destinations[value.name] = _Destination(join.outputs[0].name, axis, sum(sizes), span)
        start += size
    return destinations


def _value_info(name: str, value: Any) -> Any:
    """Declares an input with dynamic sizes. Only a list of sizes, such as Resize reads, keeps its length."""
    first = value[0] if isinstance(value, list) else value
    kind = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    if isinstance(value, list):
        return onnx.helper.make_tensor_sequence_value_info(name, kind, None)
    shape = value.shape if _list_length(value) else [None] * value.ndim
    return onnx.helper.make_tensor_value_info(name, kind, shape)


def _list_length(value: Any) -> int:
    """Returns the length of an array that looks like a list of sizes, and 0 for anything else."""
    short = isinstance(value, np.ndarray) and value.ndim == 1 and value.size <= 8 and value.dtype == np.int64
    return len(value) if short else 0


def _stages(graph: Any) -> dict[Node, int]:
    """Maps each node to its earliest stage, which is odd for a region's nodes and even for the others."""
    unit = {node: node.metadata_props.get(REGION, node) for node in graph}
    before: dict[Any, set[Any]] = defaultdict(set)
    for node in graph:
        sources = {unit[value.producer()] for value in reads(node) if value.producer() in unit}
        before[unit[node]] |= sources - {unit[node]}
    stage: dict[Any, int] = {}
    for this in TopologicalSorter(before).static_order():
        latest = max((stage[other] for other in before[this]), default=0)
        even_stage = latest + latest % 2
        is_region = isinstance(this, str)
        stage[this] = even_stage + 1 if is_region else even_stage
    return {node: stage[unit[node]] for node in graph}
