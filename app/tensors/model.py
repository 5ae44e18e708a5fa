"""Models, and the check that an update fits one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import attrgetter, eq
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import TensorError, cause, suggest
from .spec import FLOATS, INTEGERS, TensorSpec

Array = NDArray[Any]
Model = Mapping[str, Array]

_SHAPE = attrgetter("shape")
_DTYPE = attrgetter("dtype")


@dataclass(frozen=True)
class Quotient:
    """An array that is yet to be divided, so that dividing can share a pass with rounding."""

    dividend: Array
    divisor: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.dividend.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.dividend / self.divisor, dtype)


class Summed(dict[str, Array]):
    """Stands for an update that is already in running sums, named `slot/tensor`.

    Of the `count` updates that were summed together, one carries the sums and the others are empty.
    """

    count = 0
    weight = 0.0


class Owned(dict[str, Array]):
    """A model whose arrays nobody will change, so whoever is given it may keep them with no copy."""

    damage: Callable[[], str | None] | None = None
    """If the arrays lie in a file, this returns what is wrong with that by now, if anything is."""


@cache
def dtype_of(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # Only here, as it takes longer to load than all else that `check` needs.
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)
    return np.dtype(name)


def width_of(spec: TensorSpec) -> int:
    """Returns the bytes in each of a tensor's values."""
    return dtype_of(spec.dtype).itemsize


@lru_cache(maxsize=64)
def name_of(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def as_model(tensors: object) -> dict[str, Array]:
    """Views a mapping of names to array-likes as NumPy arrays of supported dtypes."""
    if not isinstance(tensors, Mapping):
        raise TensorError(f"expected a mapping of names to arrays, not {type(tensors).__name__}")
    model = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TensorError(f"{name!r} can't be the name of a tensor")
        try:
            model[name] = array = np.asarray(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TensorError(f"tensor {name!r} can't be read as an array: {cause(error)}") from error
        if name_of(array.dtype) not in FLOATS + INTEGERS:
            raise TensorError(f"tensor {name!r} is {array.dtype}. Supported: {', '.join(FLOATS + INTEGERS)}")
    return model


def specs_of(model: Model) -> list[TensorSpec]:
    return [TensorSpec(name_of(array.dtype), array.shape, name) for name, array in model.items()]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Returns an array that starts on a cache line."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def writable_copy(model: Model) -> dict[str, Array]:
    return {name: array.copy() for name, array in model.items()}


def is_finite(array: Array) -> bool:
    """Returns whether an array holds no NaN and no infinity, with no temporary array of its size."""
    parts = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 18)
    return all(np.isfinite(part).all() for part in parts)


class Shapes:
    """The names, shapes and dtypes that every version of a model has."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._names = [spec.name for spec in specs]
        self._shapes = [spec.shape for spec in specs]
        self._dtypes = [dtype_of(spec.dtype) for spec in specs]

    def arrays(self, update: Model) -> list[Array]:
        """Returns the update's arrays in the order of the specs. A `TensorError` names any misfit."""
        # Whole-list comparisons keep the cost per tensor far below that of a Python loop.
        if isinstance(update, dict) and len(update) == len(self._names):
            arrays: list[Any] = list(map(update.get, self._names))
            if (
                set(map(type, arrays)) == {np.ndarray}
                and all(map(eq, map(_SHAPE, arrays), self._shapes))
                and list(map(_DTYPE, arrays)) == self._dtypes
            ):
                return arrays
        model = as_model(update)
        self.check(specs_of(model))
        return [model[name] for name in self._names]

    def checked(self, model: Model, finite: Callable[[Array], object] = is_finite) -> dict[str, Array]:
        """Returns the model as arrays. Raises a `TensorError` if it doesn't fit or is not finite."""
        model = as_model(model)
        self.arrays(model)
        for name, array in model.items():
            if not finite(array):
                raise TensorError(f"tensor {name!r} holds a value that is not finite")
        return model

    def check(self, specs: Sequence[TensorSpec]) -> None:
        """Raises a `TensorError` that names the first of these specs that doesn't fit."""
        given = {spec.name: spec for spec in specs}
        missing = [name for name in self._names if name not in given]
        for name in given.keys() - self._names:
            hint = suggest(name, missing or self._names, 5)
            raise TensorError(f"the model has no tensor {name!r:.200}. {hint}")
        if missing:
            more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise TensorError(f"tensor {missing[0]!r} is missing{more}")
        for wanted in self._specs:
            spec = given[wanted.name]
            if spec.shape != wanted.shape:
                raise TensorError(f"tensor {spec.name!r} has shape {spec.shape}, not {wanted.shape}")
            if spec.dtype != wanted.dtype:
                raise TensorError(f"tensor {spec.name!r} is {spec.dtype}, not {wanted.dtype}")
