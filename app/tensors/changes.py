"""The difference between two models, as one float64 vector."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .model import Array, Model, Shapes, as_model, name_of, specs_of
from .source import TensorSource, specs_in
from .spec import FLOATS, role_of


class Flat:
    """Lays some tensors of a `base` model end to end, in order of name."""

    def __init__(self, base: Model, names: Iterable[str]) -> None:
        self.base = base
        self.spans: dict[str, slice] = {}
        self.size = 0
        for name in sorted(names):
            self.spans[name] = slice(self.size, self.size + base[name].size)
            self.size += base[name].size

    @classmethod
    def of_floats(cls, base: Model) -> "Flat":
        return cls(base, (name for name, array in base.items() if name_of(array.dtype) in FLOATS))

    @classmethod
    def of_parameters(cls, base: Model, roles: Mapping[str, str]) -> "Flat":
        """Leaves out the buffers. `roles` names the role of each tensor whose name doesn't tell it."""
        floats = cls.of_floats(base).spans
        return cls(base, (name for name in floats if roles.get(name, role_of(name)) == "parameter"))

    def change(self, model: Model) -> Array:
        """Returns `model` minus the base, as one vector. It ignores tensors that the base doesn't have.

        Raises a `TensorError` if one of the base's is missing, or doesn't fit.
        """
        model = model if isinstance(model, TensorSource) else as_model(model)
        Shapes(specs_of(self.base)).check([spec for spec in specs_in(model) if spec.name in self.base])
        unrounded = model.changes if isinstance(model, Moved) and model.base is self.base else {}
        change = np.empty(self.size)
        with np.errstate(invalid="ignore", over="ignore"):
            for name, span in self.spans.items():
                if name in unrounded:
                    change[span] = unrounded[name]
                else:
                    change[span] = _difference(model[name].ravel(), self.base[name].ravel())
        return change

    def moved(self, change: Array, rest: Model | None = None) -> "Moved":
        """Returns the model that this change leads to. Other tensors come from `rest`, or else the base."""
        changes = {name: change[span] for name, span in self.spans.items()}
        return Moved(self.base, changes, self.base if rest is None else rest)

    def split(self, vector: Array) -> dict[str, Array]:
        """Cuts a vector into views of the tensors' shapes."""
        return {name: vector[span].reshape(self.base[name].shape) for name, span in self.spans.items()}


class Moved(TensorSource):
    """A base plus flat changes to some of its tensors. It rounds to their dtypes only when it is read."""

    def __init__(self, base: Model, changes: Mapping[str, Array], rest: Model) -> None:
        self.base = base
        self.changes = changes
        self._rest = {name: rest[name] for name in rest if name not in changes}
        super().__init__(specs_of({name: base[name] for name in changes} | self._rest))

    def read(self, name: str, span: slice) -> Array:
        if name in self._rest:
            return self._rest[name].reshape(-1)[span]
        with np.errstate(invalid="ignore", over="ignore"):
            return _sum(self.base[name].reshape(-1)[span], self.changes[name][span])


def _difference(new: Array, old: Array) -> Any:
    if new.dtype.kind in "iu" and new.itemsize == 8:  # by halves, each of which float64 holds exactly
        new_high, new_low = divmod(new, 2**32)
        old_high, old_low = divmod(old, 2**32)
        high = np.subtract(new_high, old_high, dtype=np.float64)
        return high * 2**32 + np.subtract(new_low, old_low, dtype=np.float64)
    return np.subtract(new, old, dtype=np.float64)


def _sum(base: Array, change: Array) -> Array:
    if base.dtype.kind in "iu":  # in integers, as float64 would round a large counter
        return np.asarray(np.add(base, np.rint(change).astype(np.int64).astype(base.dtype)))
    total = base.astype(np.float64)
    total += change
    return total > 0.5 if base.dtype == bool else total.astype(base.dtype, copy=False)
