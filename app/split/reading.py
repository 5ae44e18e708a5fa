"""Reads an ONNX file, and tidies the model into the one form that the rewrite expects."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..errors import SplitError, suggest

Shapes = Mapping[str, Sequence[int]]

_OLDEST_OPSET = 7  # the oldest that ONNX Runtime runs
_SHAPES_OPSET = 13  # the first in which ONNX infers shapes that the graph computes
_STANDARD_DOMAINS = ("", "ai.onnx")


def read_onnx(path: Path) -> Any:
    """Returns the file's `ModelProto`, or raises `SplitError`."""
    try:
        proto = onnx.load(path, format="protobuf")
        if not (proto.graph.output and proto.opset_import):
            raise ValueError("it holds no graph")
    except Exception as error:  # protobuf, the checker and the system each have classes of their own
        raise SplitError(f"{path} can't be read as an ONNX model: {error}") from error
    return proto


def inputs_of(proto: Any) -> dict[str, Any]:
    """Maps each input's name to its tensor type. It leaves out weights, which old files list as inputs."""
    weights = {tensor.name for tensor in proto.graph.initializer}
    return {info.name: info.type.tensor_type for info in proto.graph.input if info.name not in weights}


def sizes_of(tensor_type: Any) -> list[int | None]:
    """Returns the size of each axis, with None for one that is dynamic."""
    return [dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim]


def fits(shape: Sequence[int], tensor_type: Any) -> bool:
    """Returns whether a shape has the declared rank, and every size that is not dynamic."""
    sizes = sizes_of(tensor_type)
    if len(sizes) != len(shape):
        return False
    return all(declared in (None, given) for declared, given in zip(sizes, shape, strict=True))


def prepared(original: Any, shapes: Shapes) -> Any:
    """Returns a model with these input shapes, its constants as initializers, and its shapes inferred.

    The model keeps its opset, because ONNX's converter changes the values of some operators.
    It raises `SplitError` if the shapes don't fit or the model is malformed.
    """
    try:
        proto = onnx.ModelProto()
        proto.CopyFrom(original)
        _fix_shapes(proto, shapes)
        if _opset_of(proto) < _OLDEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
        model = ir.from_proto(proto)
        model.ir_version = max(model.ir_version, 10)  # the first with metadata on nodes
        ir.passes.Sequential(
            passes.InlinePass(),
            passes.TopologicalSortPass(),
            passes.RemoveInitializersFromInputsPass(),
            passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
            passes.RemoveUnusedNodesPass(),
        )(model)
        return ir.from_proto(_with_shapes(ir.to_proto(model)))
    except SplitError:
        raise
    except Exception as error:
        raise SplitError(
            f"the model is malformed, over 2 GB, or has a type that onnx-ir lacks: {error.__cause__ or error}"
        ) from error


def reads(node: Any) -> Iterator[Any]:
    """Yields a node's inputs, and the values that its subgraphs read."""
    yield from filter(None, node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from (value for inner in attribute.value for value in reads(inner))


def _opset_of(proto: Any) -> int:
    versions = (opset.version for opset in proto.opset_import if opset.domain in _STANDARD_DOMAINS)
    return next(versions, _SHAPES_OPSET)


def _with_shapes(proto: Any) -> Any:
    """Infers shapes. An old model borrows them from a converted copy, in which ONNX can infer more."""
    if _opset_of(proto) < _SHAPES_OPSET:
        with suppress(Exception):  # the converter refuses some valid models
            converted = _with_shapes(onnx.version_converter.convert_version(proto, _SHAPES_OPSET))
            names = {name for node in proto.graph.node for name in node.output}
            known = {info.name: info for info in [*proto.graph.value_info, *converted.graph.value_info]}
            del proto.graph.value_info[:]
            proto.graph.value_info.extend(info for name, info in known.items() if name in names)
    return onnx.shape_inference.infer_shapes(proto, data_prop=True)


def _fix_shapes(proto: Any, shapes: Shapes) -> None:
    inputs = inputs_of(proto)
    static = all(None not in sizes_of(tensor) for tensor in inputs.values())
    for name, shape in shapes.items():
        if name not in inputs:
            raise SplitError(f"the model has no input {name!r}. {suggest(name, inputs)}")
        if inputs[name].HasField("shape") and not fits(shape, inputs[name]):
            sizes = sizes_of(inputs[name])
            raise SplitError(f"the input {name} has shape {sizes}, and can't take {list(shape)}")
        del inputs[name].shape.dim[:]
        for size in shape:
            inputs[name].shape.dim.add().dim_value = size
    # Exporters write -1 for a dynamic size, and leave inner sizes that held only for their sample.
    for dim in (dim for tensor in inputs.values() for dim in tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value <= 0:
            dim.ClearField("dim_value")
    if static and any(node.domain not in _STANDARD_DOMAINS for node in proto.graph.node):
        return  # ONNX can't infer the sizes after a custom operator, so the file's are the only ones
    for info in [*proto.graph.output, *proto.graph.value_info]:
        for dim in info.type.tensor_type.shape.dim:
            dim.ClearField("dim_value")
