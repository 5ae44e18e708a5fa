"""Reads NumPy's and PyTorch's files, which are zip archives, without running any code that is in them."""

import math
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ...errors import TensorError
from ...extras import needs_extra
from ..model import Array
from ..space import Space, pieces
from .finding import MAX_TENSORS
from .tensors import to_array

MAX_EXPANSION = 100
ALWAYS_ALLOWED = 256 << 20
"""Any file may expand to so many bytes, since a small model of zeros compresses a thousandfold."""

_ALIGNMENT = 64
_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network", "weights")


def read_npz(path: Path, space: Space) -> dict[str, Array]:
    """Unpacks the arrays into one buffer of the space, a piece at a time."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _checked_members(path, archive)
            buffer = space.empty(sum(member.file_size + _ALIGNMENT for member in members), np.uint8)
            arrays = {}
            for member in members:
                name = member.filename.removesuffix(".npy")
                if name == member.filename or name in arrays:
                    raise ValueError(f"{member.filename!r:.200} is not an array with a name of its own")
                with archive.open(member) as file:
                    arrays[name] = _read_array(name, file, buffer[: member.file_size])
                buffer = buffer[member.file_size + -member.file_size % _ALIGNMENT :]
            return arrays
    except TensorError:
        raise
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise TensorError(f"{path} can't be read as an .npz file: {error}") from None


def read_torch(path: Path) -> dict[str, Array]:
    """Returns the weights that `torch.save` wrote, mapped from the file if its format allows that."""
    with needs_extra("torch", f"reading {path.name}"):
        import torch
    try:
        loaded = torch.load(path, "cpu", weights_only=True, mmap=_can_be_mapped(path))
    except TensorError:
        raise
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        reason = (
            f"reading it would run {needed[1]}" if needed else "it holds more than weights, or is damaged"
        )
        raise TensorError(f"{path} is refused, as {reason}. Save the module's state_dict() alone") from None
    except Exception as error:  # PyTorch raises errors of all kinds for a malformed file
        raise TensorError(
            f"{path} can't be read as PyTorch weights: {str(error).split('. ')[0]:.300}"
        ) from None
    tensors = _weights_in(path, loaded)
    # A tensor may repeat one value without end, by a stride of zero.
    _check_expansion(path, sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()))
    arrays = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise TensorError(f"{path}: tensor {name!r:.200} is sparse, quantized or without values")
        arrays[name] = to_array(name, tensor)
    return arrays


def _weights_in(path: Path, loaded: Any) -> dict[str, Any]:
    """Looks inside wrappers such as `{"state_dict": ..., "epoch": 3}`."""
    import torch

    for _ in range(4):
        if not isinstance(loaded, Mapping):
            raise TensorError(f"{path} holds a {type(loaded).__name__}, and not tensors by name")
        entries = {name: value for name, value in loaded.items() if not str(name).endswith("_extra_state")}
        if all(map(torch.is_tensor, entries.values())):
            return entries
        wrapped = [name for name in _WRAPPERS if isinstance(entries.get(name), Mapping)]
        if len(wrapped) != 1:
            break
        loaded = entries[wrapped[0]]
    others = ", ".join(repr(name) for name, value in entries.items() if not torch.is_tensor(value))
    raise TensorError(f"{path} doesn't show which of {others:.300} is the model. Save its state_dict() alone")


def _can_be_mapped(path: Path) -> bool:
    """PyTorch would map a compressed tensor's bytes as they are, and can't map its old format."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in _checked_members(path, archive))


def _checked_members(path: Path, archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    members = archive.infolist()
    if len(members) > MAX_TENSORS:
        raise TensorError(f"{path} has {len(members):,} entries, and the limit is {MAX_TENSORS:,}")
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise TensorError(f"{path} is compressed in a way that neither NumPy nor PyTorch writes")
    _check_expansion(path, sum(member.file_size for member in members))
    return members


def _check_expansion(path: Path, size: int) -> None:
    if size > max(ALWAYS_ALLOWED, MAX_EXPANSION * path.stat().st_size):
        raise TensorError(
            f"{path} would expand to {size:,} bytes, over {MAX_EXPANSION} times its size. "
            "If you trust it, save it as safetensors"
        )


def _read_array(name: str, file: IO[bytes], room: Array) -> Array:
    """Reads one .npy file into `room`, which is as long as that file."""
    shape, is_fortran, dtype = _read_header(name, file)
    if dtype.kind not in "biuf":
        raise ValueError(f"{name!r:.200} holds {dtype}, and not plain numbers")
    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or size != len(room) - file.tell():
        raise ValueError(f"the size of {name!r:.200} doesn't fit its shape")
    values = room[:size].view(dtype.newbyteorder("="))
    for span in pieces(len(values)):
        count = span.stop - span.start
        values[span] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return values.reshape(shape, order="F" if is_fortran else "C")


def _read_header(name: str, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if npy.read_magic(file) != (1, 0):  # later versions are for records, and have no bound on the header
        raise ValueError(f"{name!r:.200} has the header of an array of records")
    try:
        return npy.read_array_header_1_0(file)
    except Exception as error:  # it is parsed as Python, which fails in many ways
        raise ValueError(f"the header of {name!r:.200} is malformed: {error!s:.200}") from None
