"""The format of a download: each large parameter in eight bits, with a scale for each 256 values."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from ...errors import TensorError
from ...tensors.model import Array, Model, dtype_of, name_of, width_of
from ...tensors.source import reader_of
from ...tensors.space import Space, pieces
from ...tensors.spec import FLOATS, TensorSpec
from .codes import GROUP, Codes, grouped, groups_in, rounded
from .largest import largest
from .packing import PREFIX

_LIMIT = 127
_HEADROOM = 1.25  # a new scale leaves room for its values to grow
_LEAST_USED = 0.6  # of a scale's range; below that, a finer scale is chosen


def coded_specs(tensors: Model, names: Iterable[str]) -> list[TensorSpec]:
    """Describes the codes and the scales of these tensors."""
    return [spec for name in names for spec in _specs_for(name, tensors[name])]


def quantise(tensors: Model, names: Sequence[str], space: Space) -> dict[str, Array]:
    """Returns the codes and the scales of these tensors."""
    coded = _allocate(coded_specs(tensors, names), space)
    read = reader_of(tensors)
    for name in names:
        codes = Codes(*_parts_of(coded, name, tensors[name]), bits=8)
        for span in pieces(tensors[name].size):
            codes.write(span.start, read(name, span))
    return coded


def follow(shown: Model, tensors: Model, names: Sequence[str], fraction: float, space: Space) -> Model:
    """Like `quantise`, but differs little from `shown`, an earlier result. With none, it starts anew.

    A group keeps its scale while that suits it, and in such groups at most `fraction` of the codes change:
    those furthest from their values. A code that is left behind stays far, and so is chosen later.
    """
    coded = _allocate(coded_specs(tensors, names), space)
    read = reader_of(tensors)
    for name in names:
        codes, scales = _parts_of(coded, name, tensors[name])
        old_codes, old_scales = _parts_of(shown, name, tensors[name]) if shown else (codes, scales)
        if not shown:
            old_codes[...] = old_scales[...] = 0
        for span in pieces(len(codes)):
            groups = slice(span.start // GROUP, groups_in(span.stop))
            step = _step(read(name, span), old_codes[span], old_scales[groups], fraction)
            codes[span], scales[groups] = step
    return coded


def restore(download: Model, space: Space) -> dict[str, Array]:
    """Returns the model that a download stands for. Raises a `TensorError` if its parts don't fit."""
    specs = []
    for key, codes in download.items():
        if key.startswith(PREFIX) and not key.startswith(f"{PREFIX}scales:"):
            dtype, _, name = key.removeprefix(PREFIX).partition(":")
            scales = download.get(f"{PREFIX}scales:{name}")
            has_scales = scales is not None and scales.shape == (groups_in(codes.size),)
            if dtype not in FLOATS or codes.dtype != np.int8 or not has_scales:
                raise TensorError(f"tensor {key!r:.200} of the download doesn't fit its scales")
            specs.append(TensorSpec(dtype, codes.shape, name))
    restored = _allocate(specs, space)
    for name, tensor in restored.items():
        reader = Codes(*_parts_of(download, name, tensor, PREFIX), bits=8)
        for span in pieces(tensor.size):
            tensor.reshape(-1)[span] = reader.read(span)
    return {name: array for name, array in download.items() if not name.startswith(PREFIX)} | restored


def _step(values: Array, old_codes: Array, old_scales: Array, fraction: float) -> tuple[Array, Array]:
    """Returns the next codes and scales of one piece."""
    rows = grouped(values)
    needed = np.abs(rows).max(axis=1) / _LIMIT
    suits = (needed <= old_scales) & (needed >= _LEAST_USED * old_scales)
    scales = np.where(suits, old_scales, np.minimum(needed * _HEADROOM, _largest_scale(values)))
    codes = rounded(rows, scales, _LIMIT)
    if fraction < 1:
        old = grouped(old_codes)
        may_wait = (codes != old) & suits[:, None]
        lag = (rows - old * scales[:, None]) * may_wait
        for places in largest(lag.reshape(-1), math.ceil(fraction * len(values))):
            may_wait.reshape(-1)[places] = False
        codes = np.where(may_wait, old.astype(np.int8), codes)
    return codes.reshape(-1)[: len(values)], scales


def _largest_scale(values: Array) -> float:
    """Headroom must not let a code stand for more than float16 holds."""
    return float(np.finfo(np.float16).max) / _LIMIT if values.dtype == np.float16 else math.inf


def _specs_for(name: str, tensor: Array) -> tuple[TensorSpec, TensorSpec]:
    codes = TensorSpec("int8", tensor.shape, f"{name_of(tensor.dtype)}:{name}")
    return codes, TensorSpec("float32", (groups_in(tensor.size),), f"scales:{name}")


def _parts_of(coded: Model, name: str, tensor: Array, prefix: str = "") -> tuple[Array, Array]:
    """Returns a tensor's flat codes, and its scales."""
    codes, scales = _specs_for(name, tensor)
    return coded[prefix + codes.name].reshape(-1), coded[prefix + scales.name]


def _allocate(specs: Sequence[TensorSpec], space: Space) -> dict[str, Array]:
    """Returns views of one array, since a space keeps small arrays in memory, however many they are."""
    lengths = (-(-spec.size * width_of(spec) // 64) * 64 for spec in specs)
    starts = list(accumulate(lengths, initial=0))
    room = space.empty(starts[-1], np.uint8)
    return {
        spec.name: np.ndarray(spec.shape, dtype_of(spec.dtype), room, start)
        for spec, start in zip(specs, starts, strict=False)
    }
