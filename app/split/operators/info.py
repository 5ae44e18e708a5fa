"""The interface of a rule that splits one operator."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ..strategy import SplitStrategy

if TYPE_CHECKING:
    from ..builder import Builder

Node = Any
Value = Any
"""As in `onnx_ir`."""


class Unsplittable(Exception):
    """The node stays as it is. The message is the reason."""


class UnknownSize(Unsplittable):
    pass


def size_of(value: Value, axis: int) -> int:
    rank = rank_of(value)
    if not (-rank <= axis < rank and isinstance(size := value.shape[axis], int)):
        raise UnknownSize(f"the size of {value.name} on axis {axis} is not known")
    return size


def rank_of(value: Value) -> int:
    if value.shape is None:
        raise UnknownSize(f"the shape of {value.name} is not known")
    return len(value.shape)


def attribute(node: Node, name: str, default: Any) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def optional(node: Node, index: int) -> Value:
    return node.inputs[index] if index < len(node.inputs) else None


def count_of(value: Value) -> int:
    """The number of its elements, taking any size that is not known for 1."""
    return math.prod(size for size in value.shape or () if isinstance(size, int))


class OperatorInfo:
    """For an operator whose first input and output have the same samples and rows, such as an activation.

    Axis 0 is the batch, and axis 2 the height. A method raises `Unsplittable` before it builds anything.
    """

    def __init__(self, name: str, strategy: SplitStrategy) -> None:
        self.name, self.strategy = name, strategy

    def work(self, node: Node) -> int:
        """Its multiply-adds. An operator with none is split only as part of a region that has some."""
        return 0

    def sliced_inputs(self, node: Node, axis: int) -> dict[int, int]:
        """The inputs that are cut when the output is cut on `axis`, and the axis of each."""
        return {0: axis}

    def reach(self, node: Node, axis: int, wanted: range) -> tuple[range, range]:
        """The span of the output to compute, which holds `wanted`, and that of the inputs it reads."""
        return wanted, wanted

    def piece(self, build: "Builder", node: Node, inputs: Sequence[Value], axis: int, span: range) -> Value:
        """The operator on inputs that are already cut."""
        return build.like(node, inputs)

    def split_channels(self, build: "Builder", node: Node) -> tuple[Value, Value]:
        """For `in_channels` and `out_channels`: a value of the graph, and the one to put in its place."""
        raise Unsplittable(f"it has no channels to split by {self.strategy.mode}")

    def shares(self, build: "Builder", size: int, piece: Callable[[range], Value]) -> list[Value]:
        """`piece` of each span of `size` channels, built on its device."""
        if size < 2:
            raise Unsplittable(f"it has only {size} channel to share out")
        values = []
        for number, (device, span) in enumerate(self.strategy.pieces(size)):
            if span:
                with build.on(device, number):
                    values.append(piece(span))
                build.count(device, len(span) / size)
        return values
