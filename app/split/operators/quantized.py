"""Convolutions in eight bits."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .convolution import Convolution
from .info import Node, Unsplittable, Value, attribute, count_of, optional, rank_of

if TYPE_CHECKING:
    from ..builder import Builder


class QLinearConvolution(Convolution):
    """A `QLinearConv`. Partial sums stay in int32, and are rounded once."""

    weight = 3
    per_filter = (3, 4, 5, 8)

    def sum_of_parts(self, build: "Builder", node: Node, channels: int) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = node.inputs[:8]
        if w_zero.const_value is None or len(zeros := np.unique(w_zero.const_value.numpy())) > 1:
            raise Unsplittable("its weights don't share one constant zero point")

        def unsigned(value: Value, like: Value) -> Value:
            """ConvInteger runs on uint8. Moving a value and its zero point alike changes nothing."""
            if like.dtype.numpy() == np.uint8:
                return value
            if value.const_value is not None:
                return build.constant((value.const_value.numpy().astype(np.int32) + 128).astype(np.uint8))
            return build.cast(
                build.op("Add", [build.cast(value, np.int32), build.constant(np.int32(128))]), np.uint8
            )

        def part(span: range) -> Value:
            cut = [build.take(x, 1, span), build.take(w, 1, span), x_zero, build.constant(zeros[0])]
            inputs = [unsigned(value, like) for value, like in zip(cut, (x_zero, w_zero) * 2, strict=True)]
            return build.like(node, inputs, "ConvInteger")

        def by_channel(value: Value) -> Value:
            return build.op("Reshape", [value, build.constant(np.array([-1] + [1] * (rank_of(w) - 2)))])

        total, *others = self.shares(build, channels, part)
        for other in others + ([by_channel(node.inputs[8])] if optional(node, 8) else []):
            total = build.op("Add", [total, other])
        scale = by_channel(build.op("Mul", [x_scale, w_scale]))
        return build.op(
            "QuantizeLinear", [build.op("Mul", [build.cast(total, np.float32), scale]), y_scale, y_zero]
        )


class DequantizedConvolution(Convolution):
    """A `Conv` between quantise and dequantise nodes. Its channels split as those of a `QLinearConv` do."""

    def split_channels(self, build: "Builder", node: Node) -> tuple[Value, Value]:
        try:
            inputs, result = _as_integers(build, node)
        except Unsplittable:  # runtimes compute such a convolution in floating point too
            return super().split_channels(build, node)
        twin = build.detached("QLinearConv", inputs, node)
        return result, QLinearConvolution(self.name, self.strategy).split_channels(build, twin)[1]


def _as_integers(build: "Builder", node: Node) -> tuple[list[Value], Value]:
    """The inputs of the equivalent QLinearConv, and the value that it gives."""
    readers = node.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "QuantizeLinear" or node.outputs[0].is_graph_output():
        raise Unsplittable
    x, w = (_quantised(build, value.producer(), "DequantizeLinear") for value in node.inputs[:2])
    y = _quantised(build, readers[0], "QuantizeLinear")
    per_filter = count_of(w[1]) == 1 or attribute(node.inputs[1].producer(), "axis", 1) == 0
    if count_of(x[1]) > 1 or count_of(y[1]) > 1 or not per_filter or x[2].dtype != y[2].dtype:
        raise Unsplittable
    if any(parts[2].dtype.numpy() not in (np.int8, np.uint8) for parts in (x, w, y)):
        raise Unsplittable
    bias = []
    if optional(node, 2):
        values, scale, zero = _quantised(build, node.inputs[2].producer(), "DequantizeLinear")
        scales = [value.const_value.numpy().ravel() for value in (scale, x[1], w[1])]
        if zero.const_value.numpy().any() or not np.allclose(
            scales[0], scales[1] * scales[2], rtol=1e-6, atol=0
        ):
            raise Unsplittable
        bias = [build.cast(values, np.int32) if values.dtype.numpy() != np.int32 else values]
    return [*x, *w, *y[1:], *bias], readers[0].outputs[0]


def _quantised(build: "Builder", node: Any, op_type: str) -> list[Value]:
    """A node's tensor, scale and zero point."""
    if node is None or node.op_type != op_type or attribute(node, "block_size", 0):
        raise Unsplittable
    if any(value and value.const_value is None for value in node.inputs[1:]):
        raise Unsplittable
    integers = node.outputs[0] if op_type == "QuantizeLinear" else node.inputs[0]
    return [*node.inputs[:2], optional(node, 2) or build.constant(np.zeros((), integers.dtype.numpy()))]
