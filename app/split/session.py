"""A model that runs on several devices, with the interface of ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import SplitError, suggest
from .reading import inputs_of, read_onnx, sizes_of
from .rewrite import DEVICES
from .runtime import provider_of
from .schedule import Schedule
from .splitter import Splitter


class Argument(NamedTuple):
    name: str
    shape: list[int | None]
    type: str


def _argument(name: str, tensor: Any) -> Argument:
    return Argument(
        name, sizes_of(tensor), f"tensor({onnx.TensorProto.DataType.Name(tensor.elem_type).lower()})"
    )


class SplitSession:
    """A plain model is split for the shapes that it is fed. One that is already split runs as it is."""

    def __init__(self, path: str | os.PathLike[str], splitter: Splitter) -> None:
        self._proto, self._splitter, settings = read_onnx(Path(path)), splitter, splitter.settings
        self._inputs, self._outputs = inputs_of(self._proto), [info.name for info in self._proto.graph.output]
        self._tagged = next(
            (e.value.split(",") for e in self._proto.metadata_props if e.key == DEVICES), None
        )
        self._devices = settings.devices or self._tagged or settings.device_names
        if self._tagged and len(self._tagged) != len(self._devices):
            raise SplitError(
                f"{path} is split for {len(self._tagged)} devices, and split.devices has {len(self._devices)}"
            )
        for device in self._devices:
            provider_of(device)
        self._schedule = lru_cache(maxsize=4)(self._plan)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        for names, known in (output_names or (), self._outputs), (input_feed, self._inputs):
            for name in (name for name in names if name not in known):
                raise SplitError(f"the model has no input or output {name!r}. {suggest(name, known)}")
        feeds = {name: self._checked(name, input_feed) for name in self._inputs}
        shapes = () if self._tagged else tuple((name, array.shape) for name, array in feeds.items())
        return self._schedule(shapes).run(output_names or self._outputs, feeds)

    def get_inputs(self) -> list[Argument]:
        return [_argument(name, tensor) for name, tensor in self._inputs.items()]

    def get_outputs(self) -> list[Argument]:
        return [_argument(info.name, info.type.tensor_type) for info in self._proto.graph.output]

    def _checked(self, name: str, feeds: Mapping[str, Any]) -> Any:
        if name not in feeds:
            raise SplitError(f"the input {name} is missing")
        array, tensor = np.asarray(feeds[name], order="C"), self._inputs[name]
        dtype, sizes = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), sizes_of(tensor)
        fits = len(sizes) == array.ndim and all(
            s in (None, n) for s, n in zip(sizes, array.shape, strict=True)
        )
        if array.dtype != dtype or (tensor.HasField("shape") and not fits):
            raise SplitError(
                f"the input {name} should be {dtype}{sizes}, not {array.dtype}{list(array.shape)}"
            )
        return array

    def _plan(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Schedule:
        model = (
            ir.from_proto(self._proto) if self._tagged else self._splitter.split(self._proto, dict(shapes))[0]
        )
        return Schedule(model, self._devices)
