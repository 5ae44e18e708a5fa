"""Operators that join a region without doing much work of their own."""

from .info import Node, OperatorInfo, Unsplittable, attribute, count_of, rank_of, size_of


class Elementwise(OperatorInfo):
    """An element-wise operator. Inputs that broadcast on the axis stay whole."""

    def sliced_inputs(self, node: Node, axis: int) -> dict[int, int]:
        rank = rank_of(node.outputs[0])
        sliced = {}
        for index, value in enumerate(node.inputs):
            if value:
                own_axis = axis - rank + rank_of(value)  # broadcasting lines up the last axes
                if own_axis >= 0 and size_of(value, own_axis) > 1:
                    sliced[index] = own_axis
        return sliced


class Concat(OperatorInfo):
    """A concatenation on some other axis."""

    def sliced_inputs(self, node: Node, axis: int) -> dict[int, int]:
        if attribute(node, "axis", 1) % rank_of(node.outputs[0]) == axis:
            raise Unsplittable("it joins along the same axis")
        return dict.fromkeys(range(len(node.inputs)), axis)


class PerChannel(OperatorInfo):
    """An operator whose other inputs are scalars, or have one value for each channel."""

    def sliced_inputs(self, node: Node, axis: int) -> dict[int, int]:
        if attribute(node, "training_mode", 0) or attribute(node, "block_size", 0):
            raise Unsplittable("it mixes values along the axis")
        if axis and not attribute(node, "spatial", 1):  # BatchNormalization before opset 9
            raise Unsplittable("it has statistics for each position on the axis")
        has_many_scales = node.op_type.endswith("uantizeLinear") and count_of(node.inputs[1]) > 1
        if has_many_scales and attribute(node, "axis", 1) % rank_of(node.outputs[0]) == axis:
            raise Unsplittable("it has a scale for each position on the axis")
        return {0: axis}


class PerSample(OperatorInfo):
    """An operator that keeps samples apart, but mixes rows."""

    def sliced_inputs(self, node: Node, axis: int) -> dict[int, int]:
        if axis or (node.op_type == "Flatten" and attribute(node, "axis", 1) != 1):
            raise Unsplittable("it mixes values along the axis")
        return {0: 0}
