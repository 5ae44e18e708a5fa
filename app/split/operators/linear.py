"""Matrix products whose second operand is a constant weight."""

from typing import TYPE_CHECKING

from .info import Node, OperatorInfo, Unsplittable, Value, attribute, count_of, optional, rank_of, size_of

if TYPE_CHECKING:
    from ..builder import Builder


class Linear(OperatorInfo):
    """`Gemm` or `MatMul`. The summed axis is its input channels."""

    def work(self, node: Node) -> int:
        return count_of(node.outputs[0]) * size_of(node.inputs[1], self._axes(node)[1])

    def sliced_inputs(self, node: Node, axis: int) -> dict[int, int]:
        if axis >= rank_of(node.outputs[0]) - 1:
            raise Unsplittable("the axis holds its channels")
        by_row = (bias := optional(node, 2)) and rank_of(bias) == 2 and size_of(bias, 0) > 1
        return {0: 1 if attribute(node, "transA", 0) else axis} | ({2: 0} if by_row else {})

    def split_channels(self, build: "Builder", node: Node) -> tuple[Value, Value]:
        (x, weight), bias, (x_sum, weight_sum) = node.inputs[:2], optional(node, 2), self._axes(node)
        by_column = bias and rank_of(bias) and size_of(bias, -1) > 1

        def columns(span: range) -> Value:
            shift = build.take(bias, rank_of(bias) - 1, span) if by_column else bias
            return build.like(node, [x, build.take(weight, 1 - weight_sum, span), shift])

        def part(span: range) -> Value:
            cut = build.take(x, x_sum, span), build.take(weight, weight_sum, span)
            return build.like(node, [*cut, None if span.start else bias])

        if self.strategy.mode == "out_channels":
            return node.outputs[0], build.join(
                self.shares(build, size_of(weight, 1 - weight_sum), columns), -1
            )
        return node.outputs[0], build.op("Sum", self.shares(build, size_of(weight, weight_sum), part))

    def _axes(self, node: Node) -> tuple[int, int]:
        """The summed axis of each operand."""
        if rank_of(node.inputs[1]) != 2:
            raise Unsplittable("its second operand is not a matrix of weights")
        return 0 if attribute(node, "transA", 0) else -1, attribute(node, "transB", 0)
