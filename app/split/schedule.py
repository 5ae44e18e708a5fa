"""Runs a split model: its devices at the same time, and each device's pieces in turn."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..pool import Pool, usable_cores
from .builder import DEVICE, JOIN, PIECE, REGION
from .operators.info import Node, attribute
from .reading import reads
from .runtime import Runner


class Step:
    """Some nodes as a model of their own, which is loaded when its inputs' types are first seen."""

    def __init__(self, model: Any, nodes: list[Node], wanted: set[Any], device: str, threads: int) -> None:
        self._model, self._nodes, self._device, self._threads = model, nodes, device, threads
        own, read = (
            set(nodes),
            {value: None for node in nodes for value in reads(node) if value.graph is model.graph},
        )
        self._weights = [value for value in read if value.const_value is not None]
        self.inputs = [v.name for v in read if v.const_value is None and v.producer() not in own]
        self.outputs = [value.name for node in nodes for value in node.outputs if value in wanted]
        self._runners: dict[object, Runner] = {}

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {name: values[name] for name in self.inputs}
        if (key := tuple(map(_list_length, feeds.values()))) not in self._runners:
            self._runners[key] = Runner(self._proto(feeds), self._device, self._threads, lean=True)
        return dict(zip(self.outputs, self._runners[key].run(self.outputs, feeds), strict=True))

    def _proto(self, feeds: Mapping[str, Any]) -> Any:
        helper = onnx.helper
        inputs = [_described(name, value) for name, value in feeds.items()]
        weights = [
            onnx.numpy_helper.from_array(value.const_value.numpy(), value.name) for value in self._weights
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, self.outputs))
        graph = helper.make_graph(list(map(ir.to_proto, self._nodes)), "step", inputs, outputs, weights)
        opsets = [helper.make_opsetid(*opset) for opset in self._model.opset_imports.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)


class Schedule:
    """Stages alternate: unsplit nodes, on the first device, and then the pieces that are ready."""

    def __init__(self, model: Any, devices: Sequence[str]) -> None:
        graph, cores, stages = model.graph, usable_cores(), _stages(model.graph)
        places = {
            node: (stages[node], *map(node.metadata_props.get, (DEVICE, REGION, PIECE))) for node in graph
        }
        wanted = {v for node in graph for v in reads(node) if places.get(v.producer()) != places[node]}
        wanted |= set(graph.outputs)
        groups: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
        self._joins: dict[str, tuple[str, int, int, slice]] = {}
        for node in graph:
            if JOIN in node.metadata_props:
                ends = np.cumsum([0, *map(int, node.metadata_props[JOIN].split(","))]).tolist()
                for value, span in zip(node.inputs, map(slice, ends, ends[1:]), strict=True):
                    self._joins[value.name] = node.outputs[0].name, attribute(node, "axis", 0), ends[-1], span
            else:
                groups[places[node]].append(node)
        self._stages: list[dict[int, list[Step]]] = [
            defaultdict(list) for _ in range(max(stages.values(), default=0) + 1)
        ]
        for (stage, device, *_), nodes in groups.items():
            threads = cores if device is None else max(1, cores // len(devices))
            step = Step(model, nodes, wanted, devices[int(device or 0)], threads)
            self._stages[stage][int(device or 0)].append(step)
        self._last_use = {
            name: number
            for number, stage in enumerate(self._stages)
            for steps in stage.values()
            for step in steps
            for name in step.inputs
        }
        self._constants = {v.name: v.const_value.numpy() for v in graph.outputs if v.const_value is not None}
        self._pool, self._lock = Pool(len(devices)), threading.Lock()

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> list[Any]:
        values = {**feeds, **self._constants}

        def take_turns(steps: list[Step]) -> None:
            for step in steps:
                self._keep(step.run(values), values)

        for number, stage in enumerate(self._stages):
            self._pool.map(take_turns, list(stage.values()))
            for name in [name for name in values if self._last_use.get(name) == number and name not in names]:
                del values[name]
        return [values[name] for name in names]

    def _keep(self, results: Mapping[str, Any], values: dict[str, Any]) -> None:
        """A piece goes straight into its joined tensor, so the pieces are never all alive beside it."""
        for name, part in results.items():
            if name not in self._joins:
                values[name] = part
                continue
            joined, axis, size, span = self._joins[name]
            with self._lock:
                if joined not in values:
                    values[joined] = np.empty((*part.shape[:axis], size, *part.shape[axis + 1 :]), part.dtype)
            values[joined][(slice(None),) * axis + (span,)] = part


def _described(name: str, value: Any) -> Any:
    """Sizes stay open, but for the length of a list of sizes, which operators such as Resize read."""
    first = value[0] if isinstance(value, list) else value
    kind = onnx.helper.np_dtype_to_tensor_dtype(first.dtype)
    if isinstance(value, list):
        return onnx.helper.make_tensor_sequence_value_info(name, kind, None)
    return onnx.helper.make_tensor_value_info(
        name, kind, value.shape if _list_length(value) else [None] * value.ndim
    )


def _list_length(value: Any) -> int:
    short = isinstance(value, np.ndarray) and value.ndim == 1 and value.size <= 8 and value.dtype == np.int64
    return len(value) if short else 0


def _stages(graph: Any) -> dict[Node, int]:
    """The earliest stage of each node: even for those that were not split, and odd for a region's."""
    unit = {node: node.metadata_props.get(REGION, node) for node in graph}
    before: dict[Any, set[Any]] = defaultdict(set)
    for node in graph:
        before[unit[node]] |= {unit[v.producer()] for v in reads(node) if v.producer() in unit} - {unit[node]}
    stage: dict[Any, int] = {}
    for this in TopologicalSorter(before).static_order():
        latest = max((stage[other] for other in before[this]), default=0)
        stage[this] = latest + 1 + latest % 2 if isinstance(this, str) else latest + latest % 2
    return {node: stage[unit[node]] for node in graph}
