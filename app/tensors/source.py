"""Tensors that are read a piece at a time, wherever their values come from."""

from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from copy import copy

from .model import Array, Model, Owned, dtype_of, specs_of, width_of
from .space import PIECE, UNBOUNDED, Space, pieces
from .spec import TensorSpec


class TensorSource(Mapping[str, Array]):
    """A model whose values need not exist all at once.

    A subclass passes its specs to `__init__` and implements `read`. It is then also a mapping of
    names to whole tensors, of which the large ones are put together in `space`.
    """

    def __init__(self, specs: Iterable[TensorSpec], space: Space = UNBOUNDED) -> None:
        self._space = space
        self._specs = {spec.name: spec for spec in specs}

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return list(self._specs.values())

    @abstractmethod
    def read(self, name: str, span: slice) -> Array:
        """Returns a span of the flattened tensor. Several threads may call it at once."""

    def __getitem__(self, name: str) -> Array:
        spec = self._specs[name]
        if spec.size <= PIECE:
            return self.read(name, slice(None)).reshape(spec.shape)
        whole = self._space.empty(spec.size, dtype_of(spec.dtype))
        for span in pieces(spec.size):
            whole[span] = self.read(name, span)
        return whole.reshape(spec.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


class Picked(TensorSource):
    """Tensors picked from other models, and read only when they are needed. `owners` maps names to those."""

    def __init__(self, owners: Mapping[str, Model]) -> None:
        models = {id(model): model for model in owners.values()}.values()
        specs = {(id(model), spec.name): spec for model in models for spec in specs_in(model)}
        super().__init__(specs[id(model), name] for name, model in owners.items())
        self._owners = owners

    def read(self, name: str, span: slice) -> Array:
        return reader_of(self._owners[name])(name, span)

    def __getitem__(self, name: str) -> Array:
        return self._owners[name][name]


def without(model: Model, names: Container[str]) -> Model:
    """Returns a model less some tensors, and reads none of the others."""
    kept = [name for name in model if name not in names]
    if isinstance(model, TensorSource):
        return Picked(dict.fromkeys(kept, model))
    rest = copy(model) if isinstance(model, Owned) else dict(model)
    for name in model.keys() - kept:
        del rest[name]
    return rest


def bytes_in(model: Model) -> int:
    """Returns the size of a model's values, without reading them."""
    if isinstance(model, TensorSource):
        return sum(spec.size * width_of(spec) for spec in model.specs)
    return sum(getattr(array, "nbytes", 0) for array in model.values())


def specs_in(model: Model) -> Sequence[TensorSpec]:
    """Describes a model's tensors, without reading them if it is a source."""
    return model.specs if isinstance(model, TensorSource) else specs_of(model)


def reader_of(model: Model) -> Callable[[str, slice], Array]:
    """Returns a function that reads a span of a flattened tensor, whether or not the model is a source."""
    if isinstance(model, TensorSource):
        return model.read

    def read(name: str, span: slice) -> Array:
        array = model[name]
        return array.reshape(-1)[span] if array.flags.c_contiguous else _span_of(array, span)

    return read


def _span_of(array: Array, span: slice) -> Array:
    """Copies only the rows that hold the span, from an array that is not contiguous."""
    start, stop, _ = span.indices(array.size)
    row = array.size // len(array)
    first = start // row
    rows = array[first : -(-stop // row)]
    return rows.ravel()[start - first * row : stop - first * row]
