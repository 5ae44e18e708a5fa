"""Reads safetensors files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import TensorError
from .model import Array, dtype_of
from .spec import TensorSpec
from .wire import DTYPES


def read_specs(path: Path) -> list[TensorSpec]:
    """Describes a file's tensors from its header alone."""
    with opened(path) as file:
        return _specs(file, path)


def read_model(path: Path) -> dict[str, Array]:
    with opened(path) as file:
        dtypes = {spec.name: dtype_of(spec.dtype) for spec in _specs(file, path)}
        return {name: file.get_tensor(name).view(dtype) for name, dtype in dtypes.items()}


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
