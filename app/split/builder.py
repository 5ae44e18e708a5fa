"""Adds nodes to a graph, each tagged with the device that it is built for."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from .operators.info import Node, Value, attribute, count_of, rank_of

DEVICE, REGION, PIECE = "kernelyard.device", "kernelyard.region", "kernelyard.piece"
JOIN = "kernelyard.join"
"""On a region's Concat: the size of each input, so that pieces can be written straight into place."""


class Builder:
    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.opset: int = graph.opset_imports.get("", graph.opset_imports.get("ai.onnx", 0))
        """The model's version of the standard operators, which new nodes must follow."""
        self.region = 0
        self.shares: Counter[int] = Counter()
        """How much of the current node each device has been given, as a fraction."""
        self._tag: dict[str, str] = {}
        self._numbers, self._cuts = itertools.count(), dict[object, Value]()

    @contextmanager
    def on(self, device: int, piece: int) -> Iterator[None]:
        self._tag = {DEVICE: str(device), REGION: str(self.region), PIECE: str(piece)}
        try:
            yield
        finally:
            self._tag = {}

    def count(self, device: int, fraction: float) -> None:
        self.shares[device] += fraction  # type: ignore[assignment]

    def op(self, op_type: str, inputs: Sequence[Value], domain: str = "", **attributes: Any) -> Value:
        inputs, name = [self._own(value) for value in inputs], self._name(op_type)
        while inputs[-1] is None:
            inputs.pop()
        given = {key: value for key, value in attributes.items() if value is not None}
        node = ir.node(op_type, inputs, given, domain=domain, name=name, metadata_props=dict(self._tag))
        node.outputs[0].name = f"{name}:0"
        self.graph.append(node)
        return node.outputs[0]

    def like(self, node: Node, inputs: Sequence[Value], op_type: str = "", **changes: Any) -> Value:
        """The same operator on other inputs. An attribute that is changed to None is left out."""
        return self.op(op_type or node.op_type, inputs, node.domain, **{**node.attributes, **changes})

    def detached(self, op_type: str, inputs: Sequence[Value], like: Node) -> Node:
        """A node for a rule to read, which nothing uses and which is swept away at the end."""
        return self.like(like, inputs, op_type).producer()

    def constant(self, array: Any) -> Value:
        tensor = ir.tensor(np.array(array), name=self._name("constant"))
        value = ir.Value(
            name=tensor.name, shape=tensor.shape, type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.op("Cast", [value], to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def take(self, value: Value, axis: int, span: range) -> Value:
        """A span of a value. Constants are cut now, and quantised values before they are dequantised."""
        if value.const_value is not None:
            if (key := (value, axis, span)) not in self._cuts:
                self._cuts[key] = self.constant(np.take(value.const_value.numpy(), span, axis))
            return self._cuts[key]
        if source := _dequantiser(value):
            per_axis = count_of(source.inputs[1]) > 1 and not (attribute(source, "axis", 1) - axis) % rank_of(
                value
            )
            scales = [
                self.take(scale, 0, span) if scale and per_axis else scale for scale in source.inputs[1:]
            ]
            return self.like(source, [self.take(source.inputs[0], axis, span), *scales])
        if self.opset < 10:
            return self.op("Slice", [value], starts=[span.start], ends=[span.stop], axes=[axis])
        bounds = [self.constant([number]) for number in (span.start, span.stop, axis)]
        return self.op("Slice", [value, *bounds])

    def join(self, values: Sequence[Value], axis: int, sizes: Sequence[int] = ()) -> Value:
        joined = self.op("Concat", values, axis=axis)
        if sizes:
            joined.producer().metadata_props.update(
                {REGION: str(self.region), JOIN: ",".join(map(str, sizes))}
            )
        return joined

    def replace(self, old: Value, new: Value) -> None:
        """The new value takes the old one's name, type and readers."""
        new.name, old.name, new.type, new.shape = old.name, self._name("replaced"), old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _own(self, value: Value) -> Value:
        """A piece dequantises for itself, so that a runtime can fuse that with the operator."""
        source = self._tag and _dequantiser(value)
        return self.like(source, source.inputs) if source and source.metadata_props != self._tag else value

    def _name(self, what: str) -> str:
        place = f"device{self._tag[DEVICE]}/" if self._tag else ""
        return f"kernelyard/{place}{what}_{next(self._numbers)}"


def _dequantiser(value: Value) -> Node:
    source = value and value.producer()
    plain = (
        source is not None and source.op_type == "DequantizeLinear" and not attribute(source, "block_size", 0)
    )
    return source if plain else None
