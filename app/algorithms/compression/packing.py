"""The format that both halves share."""

import math

import numpy as np

from ...errors import TensorError
from ...tensors.model import Array, Model, Shapes
from ...tensors.spec import TensorSpec

BLOCK = 256
PREFIX = "compression:"


def quantise(values: Array) -> dict[str, Array]:
    """Returns `codes` of eight bits a value, and `scales`, one for each block of 256."""
    blocks = np.zeros((math.ceil(values.size / BLOCK), BLOCK), np.float32)
    blocks.reshape(-1)[: values.size] = values.ravel()
    scales = np.abs(blocks).max(axis=1, keepdims=True, initial=0) / 127
    codes = np.rint(blocks / np.where(scales, scales, 1)).clip(-127, 127).astype(np.int8)
    return {"codes": codes.reshape(-1)[: values.size].reshape(values.shape), "scales": scales[:, 0]}


def dequantise(codes: Array, scales: Array) -> Array:
    return np.asarray(codes * np.repeat(scales, BLOCK)[: codes.size].reshape(codes.shape))


def pack(change: Array, kept: int | None) -> dict[str, Array]:
    """Returns the parts of an upload: all of a change, or else its `kept` largest values and their places."""
    if kept is None:
        return quantise(change)
    places = _places_of_largest(change, kept) if kept else np.empty(0, np.intp)
    return quantise(change[places]) | {"places": places.astype(np.min_scalar_type(len(change)))}


def unpack(parts: Model, size: int, kept: int | None) -> Array:
    """Returns the change of `size` values that the parts stand for. Raises a `TensorError` if they misfit."""
    count = size if kept is None else kept
    specs = [
        TensorSpec("int8", (count,), "codes"),
        TensorSpec("float32", (math.ceil(count / BLOCK),), "scales"),
    ]
    if kept is not None:
        specs.append(TensorSpec(np.min_scalar_type(size).name, (count,), "places"))
    codes, scales, *places = Shapes(specs).arrays(parts)
    if places and places[0].max(initial=0) >= max(size, 1):
        raise TensorError("tensor 'places' points past the model")
    change = np.zeros(size)
    with np.errstate(invalid="ignore", over="ignore"):
        change[places[0] if places else ...] = dequantise(codes, scales)
    return change


def _places_of_largest(change: Array, count: int) -> Array:
    """It sorts, since `argpartition` crawls where many values are equal, as when most are zero."""
    sizes = np.nan_to_num(np.abs(change).astype(np.float32), nan=np.inf)
    least = np.sort(sizes)[-count]
    chosen = sizes > least
    ties = np.flatnonzero(sizes == least)
    chosen[ties[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)
