"""The difference between two models, as one float64 vector."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .model import Array, Model, Shapes, name_of, specs_of
from .spec import FLOATS, role_of


class Flat:
    """Some of a model's tensors, end to end in order of name."""

    def __init__(self, base: Model, names: Iterable[str]) -> None:
        self.base, self.spans, self.size = base, dict[str, slice](), 0
        for name in sorted(names):
            self.spans[name] = slice(self.size, self.size + base[name].size)
            self.size += base[name].size

    @classmethod
    def of_floats(cls, base: Model) -> "Flat":
        return cls(base, (name for name, array in base.items() if name_of(array.dtype) in FLOATS))

    @classmethod
    def of_parameters(cls, base: Model, roles: Mapping[str, str]) -> "Flat":
        """`roles` holds those that can't be told from the tensor's name."""
        return cls(base, (n for n in cls.of_floats(base).spans if roles.get(n, role_of(n)) == "parameter"))

    def change(self, model: Model) -> Array:
        """From the base to `model`, which must fit it."""
        Shapes(specs_of(self.base)).arrays(model)
        change = np.empty(self.size)
        with np.errstate(invalid="ignore", over="ignore"):
            for name, span in self.spans.items():
                change[span] = _difference(model[name].ravel(), self.base[name].ravel())
        return change

    def moved(self, change: Array) -> dict[str, Array]:
        """These tensors of the base after a change, in their own dtypes."""
        with np.errstate(invalid="ignore", over="ignore"):
            return {name: _moved(self.base[name], part) for name, part in self.split(change).items()}

    def split(self, vector: Array) -> dict[str, Array]:
        return {name: vector[span].reshape(self.base[name].shape) for name, span in self.spans.items()}


def _difference(new: Array, old: Array) -> Any:
    if new.dtype.kind in "iu" and new.itemsize == 8:  # by halves, each of which float64 holds exactly
        high, low = (
            np.subtract(*halves, dtype=np.float64)
            for halves in zip(divmod(new, 2**32), divmod(old, 2**32), strict=True)
        )
        return high * 2**32 + low
    return np.subtract(new, old, dtype=np.float64)


def _moved(base: Array, change: Array) -> Array:
    if base.dtype.kind in "iu":  # in integers, as float64 would round a large counter
        return np.asarray(np.add(base, np.rint(change).astype(np.int64).astype(base.dtype)))
    total = base.astype(np.float64) + change
    return np.asarray(total > 0.5 if base.dtype == bool else total).astype(base.dtype)
