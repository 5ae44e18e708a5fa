"""Reads all the files of a checkpoint as one model."""

from pathlib import Path

import numpy as np

from ...errors import TensorError
from ...files import mapped
from ..files import opened
from ..model import Array, as_model, read_only
from ..space import Space
from ..wire import decode
from .finding import MAX_TENSORS, NPZ, SAFETENSORS, TORCH, shards_of

_WORD = 8
_LFS_POINTER = b"version https://git-lfs"


def read_checkpoint(path: Path, scratch: Path | None = None) -> dict[str, Array]:
    """Returns the tensors of a file, a folder or an index of shards, or raises a `TensorError`.

    They are read-only, and take no memory where the format allows. What must be unpacked goes to a file
    with no name in `scratch`, or in the system's temporary folder.
    """
    space = Space(0, scratch)
    model: dict[str, Array] = {}
    for shard, promised in shards_of(path).items():
        tensors = _read_file(shard, space)
        if lacking := promised - tensors.keys():
            raise TensorError(f"the shard {shard} lacks tensor {min(lacking)!r:.200}, which its index lists")
        if repeated := model.keys() & tensors.keys():
            raise TensorError(f"tensor {min(repeated)!r:.200} is in {shard} and in another shard too")
        model |= tensors
        if len(model) > MAX_TENSORS:
            raise TensorError(f"{path} has more than {MAX_TENSORS:,} tensors, which is the limit")
    if not model:
        raise TensorError(f"{path} has no tensors")
    try:
        return {name: read_only(array) for name, array in sorted(as_model(model).items())}
    except TensorError as error:
        raise TensorError(f"{path}: {error}") from None


def dropped_names(path: Path) -> dict[str, str]:
    """Maps each name that safetensors' `save_model` left out of a checkpoint to the name that it kept."""
    names: dict[str, str] = {}
    for shard in shards_of(path):
        if shard.suffix == SAFETENSORS:
            with opened(shard) as file:
                names |= file.metadata() or {}
    return names


def _read_file(path: Path, space: Space) -> dict[str, Array]:
    try:
        data = mapped(path)
    except OSError as error:
        raise TensorError(f"{path} can't be read: {error}") from None
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise TensorError(f"{path} is only a pointer to a file. Fetch that with `git lfs pull`")
    if path.name.lower().endswith((NPZ, *TORCH)) and not _starts_as_safetensors(data):
        from .archives import read_npz, read_torch

        return read_npz(path, space) if path.suffix.lower() == NPZ else read_torch(path)
    try:
        return decode(_aligned(data, space))
    except TensorError as error:
        raise TensorError(f"{path} can't be read as a safetensors file: {error}") from None


def _starts_as_safetensors(data: memoryview) -> bool:
    return bytes(data[_WORD : _WORD + 1]) == b"{" and int.from_bytes(data[:_WORD], "little") < len(data)


def _aligned(data: memoryview, space: Space) -> memoryview:
    """Early writers didn't pad the header. Such a file is shifted, or its tensors would be copied."""
    shift = -int.from_bytes(data[:_WORD], "little") % _WORD
    if not (shift and _starts_as_safetensors(data)):
        return data
    shifted = space.empty(shift + len(data), np.uint8)[shift:]
    shifted[:] = np.frombuffer(data, np.uint8)
    return shifted.data
