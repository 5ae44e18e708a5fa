"""Operators that slide a window, and so need rows on either side of their own."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .info import Node, OperatorInfo, Unsplittable, Value, attribute, size_of

if TYPE_CHECKING:
    from ..builder import Builder


class Window(OperatorInfo):
    """Pooling. Each piece reads its halo, and is padded only where the whole was."""

    def kernel(self, node: Node) -> list[int]:
        return list(attribute(node, "kernel_shape", []))

    def sliced_inputs(self, node: Node, axis: int) -> dict[int, int]:
        if axis:
            output_rows = range(size_of(node.outputs[0], 2))
            last_start, _ = self._rows(node, output_rows[-1:])
            if attribute(node, "ceil_mode", 0) and last_start >= size_of(node.inputs[0], 2):
                raise Unsplittable("its last window lies in the padding, and runtimes disagree about those")
        return {0: axis}

    def reach(self, node: Node, axis: int, wanted: range) -> tuple[range, range]:
        if not axis:
            return wanted, wanted
        start, stop = self._rows(node, wanted)
        height = size_of(node.inputs[0], 2)
        if rows := range(max(0, start), min(height, stop)):
            return wanted, rows
        return range(size_of(node.outputs[0], 2)), range(height)  # all padding, and a piece needs an input

    def piece(self, build: "Builder", node: Node, inputs: Sequence[Value], axis: int, span: range) -> Value:
        if not axis:
            return build.like(node, inputs)
        start, stop = self._rows(node, span)
        overhang = max(0, stop - size_of(node.inputs[0], 2))
        pads = self._pads(node)
        bottom = len(pads) // 2
        pads[0] = max(0, -start)
        pads[bottom] = min(pads[bottom], overhang)
        return build.like(node, inputs, pads=pads, auto_pad=None)

    def _rows(self, node: Node, span: range) -> tuple[int, int]:
        """Returns where the input rows under a span of the output start and stop, padding included."""
        stride, extent = self._windows(node)[0]
        top = self._pads(node)[0]
        return span.start * stride - top, (span.stop - 1) * stride - top + extent

    def _windows(self, node: Node) -> list[tuple[int, int]]:
        """Returns the stride and the dilated extent on each spatial axis."""
        kernel = self.kernel(node)
        ones = [1] * len(kernel)
        steps = zip(kernel, attribute(node, "strides", ones), attribute(node, "dilations", ones), strict=True)
        return [(stride, (size - 1) * dilation + 1) for size, stride, dilation in steps]

    def _pads(self, node: Node) -> list[int]:
        """Returns the padding before each spatial axis, and then that after each."""
        windows = self._windows(node)
        auto_pad = attribute(node, "auto_pad", "NOTSET")
        if not auto_pad.startswith("SAME"):
            return list(attribute(node, "pads", [0] * 2 * len(windows)))
        totals = [
            extent - 1 if stride == 1 else extent - 1 - (size_of(node.inputs[0], axis) - 1) % stride
            for axis, (stride, extent) in enumerate(windows, 2)
        ]
        if min(totals) < -1:
            raise Unsplittable("its auto_pad is negative, and runtimes disagree about that")
        totals = [max(0, total) for total in totals]
        smaller = [total // 2 for total in totals]
        larger = [total - total // 2 for total in totals]
        return larger + smaller if auto_pad == "SAME_LOWER" else smaller + larger
