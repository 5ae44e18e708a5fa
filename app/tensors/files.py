"""Reads and writes safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import TensorError
from ..files import mapped, write_file
from .encoded import FOR_PYTORCH, encode
from .model import Array, Model
from .spec import TensorSpec
from .wire import DTYPES, decode


def read_specs(path: Path) -> list[TensorSpec]:
    """Describes a file's tensors from its header alone."""
    with opened(path) as file:
        return _specs(file, path)


def read_model(path: Path) -> dict[str, Array]:
    """Returns a file's tensors by name. They are read-only and mapped from it, so they take no memory."""
    try:
        return dict(sorted(decode(mapped(path)).items()))
    except (OSError, TensorError) as error:
        raise TensorError(f"{path} can't be read as a safetensors file: {error}") from error


def write_model(path: Path, model: Model) -> None:
    """Writes a file that transformers accepts, a piece at a time."""
    write_file(path, encode(model, FOR_PYTORCH))


def _specs(file: Any, path: Path) -> list[TensorSpec]:
    specs = []
    names = file.keys()
    for name in names:
        tensor = file.get_slice(name)
        if tensor.get_dtype() not in DTYPES:
            raise TensorError(f"{path}: tensor {name!r} is {tensor.get_dtype()}, which is not supported")
        specs.append(TensorSpec(DTYPES[tensor.get_dtype()], tuple(tensor.get_shape()), name))
    return specs


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="np") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise TensorError(f"{path} can't be read as a safetensors file: {error}") from error
