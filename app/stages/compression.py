"""Smaller uploads and downloads. Only parameters are compressed: buffers travel as they are."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ...config.options import Options as BaseOptions
from ..errors import TensorError
from ..messages.requests import UpdateModel
from ..messages.training import Plan, Update
from ..tensors.changes import Flat
from ..tensors.model import Array, Model, Shapes, as_model, dtype_of, name_of
from ..tensors.spec import TensorSpec
from .stage import ClientStage, Onward, Stage, Terms, unusual_roles

if TYPE_CHECKING:
    from ..rounds.attempt import Attempt
    from ..rounds.job import Job

_BLOCK = 256
_OURS = "compression:"


def quantise(values: Array) -> dict[str, Array]:
    """Eight bits a value, with a scale for each block of 256."""
    blocks = np.zeros((math.ceil(values.size / _BLOCK), _BLOCK), np.float32)
    blocks.reshape(-1)[: values.size] = values.ravel()
    scales = np.abs(blocks).max(axis=1, keepdims=True, initial=0) / 127
    codes = np.rint(blocks / np.where(scales, scales, 1)).clip(-127, 127).astype(np.int8)
    return {"codes": codes.reshape(-1)[: values.size].reshape(values.shape), "scales": scales[:, 0]}


def dequantise(codes: Array, scales: Array) -> Array:
    return np.asarray(codes * np.repeat(scales, _BLOCK)[: codes.size].reshape(codes.shape))


def _largest(sizes: Array, count: int) -> Array:
    """Their places, in order. `argpartition` would crawl where many are equal, as when most are zero."""
    least = np.sort(sizes := np.nan_to_num(sizes.astype(np.float32), nan=np.inf))[-count]
    chosen = sizes > least
    chosen[np.flatnonzero(sizes == least)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


def _pack(change: Array, terms: Terms) -> dict[str, Array]:
    if (kept := terms["kept"]) is None:
        return quantise(change)
    places = _largest(np.abs(change), kept) if kept else np.empty(0, np.intp)
    return quantise(change[places]) | {"places": places.astype(np.min_scalar_type(len(change)))}


def _unpack(parts: Model, size: int, terms: Terms) -> Array:
    count = size if terms["kept"] is None else terms["kept"]
    specs = [
        TensorSpec("int8", (count,), "codes"),
        TensorSpec("float32", (math.ceil(count / _BLOCK),), "scales"),
    ]
    specs += [] if terms["kept"] is None else [TensorSpec(np.min_scalar_type(size).name, (count,), "places")]
    codes, scales, *places = Shapes(specs).arrays(parts)
    if places and places[0].max(initial=0) >= max(size, 1):
        raise TensorError("tensor 'places' points past the model")
    change = np.zeros(size)
    with np.errstate(invalid="ignore", over="ignore"):
        change[places[0] if places else ...] = dequantise(codes, scales)
    return change


class Int8(Stage):
    """Eight bits a value, in both directions."""

    class Options(BaseOptions):
        download: bool = True
        """Whether the model that clients train on is quantised too. The final one never is."""

    options: Options
    name = "compression"
    protocols = {  # noqa: RUF012
        "secure": "masked values can't be compressed",
        "parameter_server": "it sends changes to a model, and not gradients",
    }

    def kept(self, size: int) -> int | None:
        return None

    def open(self, job: "Job", stored: Model, iteration: int) -> None:
        super().open(job, stored, iteration)
        roles = unusual_roles(job)
        parameters = Flat.of_parameters(job.aggregator.model, roles)
        self._terms = {"roles": roles, "kept": self.kept(parameters.size)}
        self._downloads = list(parameters.spans) if self.options.download else []

    def terms(self) -> Terms:
        return self._terms

    def outgoing(self, tensors: Model) -> Model:
        packed = dict(tensors)
        for name in self._downloads:
            if tensors[name].size >= _BLOCK:  # a smaller one would grow
                parts, dtype = quantise(packed.pop(name)), name_of(tensors[name].dtype)
                packed |= {f"{_OURS}{dtype}:{name}": parts["codes"], f"{_OURS}scales:{name}": parts["scales"]}
        return packed

    def count(self, attempt: "Attempt", update: UpdateModel, base: Model, onward: Onward) -> UpdateModel:
        flat, given = Flat.of_parameters(base, self.terms()["roles"]), update.tensors
        parts = {name.removeprefix(_OURS): array for name, array in given.items() if name.startswith(_OURS)}
        whole = {name: array for name, array in given.items() if not name.startswith(_OURS)}
        return onward(
            update.model_copy(update={"tensors": whole | flat.moved(_unpack(parts, flat.size, self.terms()))})
        )


class TopK(Int8):
    """Uploads only the largest changes. What a client leaves out is added to its next update."""

    class Options(Int8.Options):
        fraction: float = Field(0.1, gt=0, le=0.5)
        """Of the parameters."""

    options: Options

    def kept(self, size: int) -> int:
        return math.ceil(self.options.fraction * size)


class Compressor(ClientStage):
    def receive(self, tensors: dict[str, Array], plan: Plan, terms: Terms) -> dict[str, Array]:
        model = {name: array for name, array in tensors.items() if not name.startswith(_OURS)}
        for key in tensors.keys() - model.keys():
            _, dtype, name = key.split(":", 2)
            if dtype != "scales":
                model[name] = dequantise(tensors[key], tensors[f"{_OURS}scales:{name}"]).astype(
                    dtype_of(dtype)
                )
        return model

    def send(self, update: Update, base: Model, terms: Terms) -> Update:
        flat, model = Flat.of_parameters(base, terms["roles"]), as_model(update.model)
        change = flat.change({name: model[name] for name in base}) + self.memory.get("left_out", 0)
        parts = _pack(change, terms)
        self.memory["left_out"] = change - _unpack(parts, flat.size, terms)
        whole = {name: array for name, array in model.items() if name not in flat.spans}
        return replace(update, model=whole | {_OURS + name: array for name, array in parts.items()})
