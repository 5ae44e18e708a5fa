"""Tensors that are read a piece at a time, wherever their values come from."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from .model import Array, Model, specs_of
from .spec import TensorSpec


class TensorSource(Mapping[str, Array]):
    """A model whose values need not exist all at once.

    A subclass passes its specs to `__init__` and implements `read`. It is then also a mapping of
    names to whole tensors.
    """

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return list(self._specs.values())

    @abstractmethod
    def read(self, name: str, span: slice) -> Array:
        """Returns a span of the flattened tensor. Several threads may call it at once."""

    def __getitem__(self, name: str) -> Array:
        shape = self._specs[name].shape
        return self.read(name, slice(None)).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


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
