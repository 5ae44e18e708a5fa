"""A model that runs on several devices, with the interface of ONNX Runtime."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import SplitError, suggest
from .reading import fits, inputs_of, read_onnx, sizes_of
from .rewrite import DEVICES
from .runtime import provider_of
from .schedule import Schedule
from .splitter import Splitter


class Argument(NamedTuple):
    """This describes an input or an output, as ONNX Runtime's `NodeArg` does."""

    name: str
    shape: list[int | None]
    type: str


def _argument(name: str, tensor: Any) -> Argument:
    dtype = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    return Argument(name, sizes_of(tensor), f"tensor({dtype})")


def _check_names(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise SplitError(f"the model has no input or output {name!r}. {suggest(name, known)}")


class SplitSession:
    """A plain model is split for the shapes that it is fed. One that is already split runs as it is."""

    def __init__(self, path: str | os.PathLike[str], splitter: Splitter) -> None:
        self._proto = read_onnx(Path(path))
        self._splitter = splitter
        self._inputs = inputs_of(self._proto)
        self._outputs = [info.name for info in self._proto.graph.output]
        metadata = {entry.key: entry.value for entry in self._proto.metadata_props}
        self._already_split = DEVICES in metadata
        split_for = metadata[DEVICES].split(",") if self._already_split else []
        self._devices = splitter.settings.devices or split_for or splitter.settings.device_names
        if self._already_split and len(split_for) != len(self._devices):
            raise SplitError(
                f"{path} is split for {len(split_for)} devices, and split.devices has {len(self._devices)}"
            )
        for device in self._devices:
            provider_of(device)
        self._schedule = lru_cache(maxsize=4)(self._plan)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """Returns the named outputs, or all of them for None.

        It raises `SplitError` for an unknown name, or an input that is missing or doesn't fit the model.
        """
        _check_names(output_names or (), self._outputs)
        _check_names(input_feed, self._inputs)
        feeds = {name: self._checked(name, input_feed) for name in self._inputs}
        shapes = () if self._already_split else tuple((name, array.shape) for name, array in feeds.items())
        return self._schedule(shapes).run(output_names or self._outputs, feeds)

    def get_inputs(self) -> list[Argument]:
        return [_argument(name, tensor) for name, tensor in self._inputs.items()]

    def get_outputs(self) -> list[Argument]:
        return [_argument(info.name, info.type.tensor_type) for info in self._proto.graph.output]

    def _checked(self, name: str, feeds: Mapping[str, Any]) -> Any:
        if name not in feeds:
            raise SplitError(f"the input {name} is missing")
        array = np.asarray(feeds[name], order="C")
        tensor = self._inputs[name]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if array.dtype != dtype or (tensor.HasField("shape") and not fits(array.shape, tensor)):
            raise SplitError(
                f"the input {name} should be {dtype}{sizes_of(tensor)}, not {array.dtype}{list(array.shape)}"
            )
        return array

    def _plan(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Schedule:
        if self._already_split:
            model = ir.from_proto(self._proto)
        else:
            model, _, _ = self._splitter.split(self._proto, dict(shapes))
        return Schedule(model, self._devices)
