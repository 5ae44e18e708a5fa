"""Finds the files of a checkpoint, from its folder, its index or any one of its shards."""

import os
import re
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, Field, ValidationError

from ...errors import TensorError

SAFETENSORS = ".safetensors"
NPZ = ".npz"
TORCH = (".pt", ".pth", ".pth.tar", ".bin", ".ckpt")
INDEX = ".index.json"
SUFFIXES = (SAFETENSORS, NPZ, *TORCH, INDEX)

MAX_SHARDS = 500
MAX_TENSORS = 200_000
MAX_INDEX_BYTES = 32 << 20

_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<suffix>(\.\w+)+)", re.ASCII)
_USUAL = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
)
"""The names that transformers and peft look for in a folder, with the one that they prefer first."""

Shards = dict[Path, set[str]]
"""The files of a checkpoint, each with the tensors that an index says it holds."""


class _Index(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1, max_length=MAX_TENSORS)


def shards_of(path: Path) -> Shards:
    """Returns all the files of the checkpoint that a path stands for. A `TensorError` says what is amiss."""
    try:
        path = _main_file_in(path) if path.is_dir() else path
        if "*" in path.name and not path.exists():
            raise TensorError(f"{path} is a pattern, which isn't expanded. Name the folder, or any one shard")
        if not path.is_file():
            raise TensorError(f"{path} can't be read: {'it is not a' if path.exists() else 'no such'} file")
        shards = _listed_in(path) if path.suffix == ".json" else {file: set() for file in _series_of(path)}
        for shard in shards:
            if not shard.is_file():
                raise TensorError(
                    f"{path} is part of a sharded checkpoint that lacks the shard {shard.name!r}"
                )
    except (OSError, ValueError) as error:
        raise TensorError(f"{path} can't be read: {error}") from None
    return shards


def _main_file_in(folder: Path) -> Path:
    names = sorted(name for name in os.listdir(folder) if name.endswith(SUFFIXES) and name[0] != ".")
    if usual := next((name for name in _USUAL if name in names), None):
        return folder / usual
    for suffixes in INDEX, SAFETENSORS, (NPZ, *TORCH):
        series = {_SHARD.sub(r"\g<stem>\g<suffix>", name): name for name in names if name.endswith(suffixes)}
        found = list(series.values())
        if len(found) == 1:
            return folder / found[0]
        if found:
            raise TensorError(
                f"the folder {folder} holds several checkpoints. Name one: {', '.join(found[:8])}"
            )
    hint = ". For a job's commit, use `kernelyard export`" if (folder / "commits").is_dir() else ""
    raise TensorError(f"the folder {folder} holds no checkpoint: no name ends in {', '.join(SUFFIXES)}{hint}")


def _series_of(path: Path) -> list[Path]:
    """Completes a name such as `model-00002-of-00003.safetensors`. Any other stands for itself."""
    match = _SHARD.fullmatch(path.name)
    if match is None:
        return [path]
    stem, number, count, suffix = match.group("stem", "number", "count", "suffix")
    _check_count(path, int(count))

    def shard(index: int) -> Path:
        return path.with_name(f"{stem}-{index:0{len(number)}}-of-{count}{suffix}")

    indices = [index for index in range(int(count) + 1) if shard(index).exists()]
    first = 0 if 0 in indices else 1  # a few publishers count from zero
    return [shard(index) for index in sorted({*indices, int(number), *range(first, first + int(count))})]


def _listed_in(index: Path) -> Shards:
    """A shard may be a link that leads anywhere, as in Hugging Face's cache, but its name may not."""
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise TensorError(
            f"{index} is too large for an index of shards: the limit is {MAX_INDEX_BYTES:,} bytes"
        )
    try:
        weight_map = _Index.model_validate_json(index.read_text("utf-8-sig")).weight_map
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*(f"{part!s:.200}" for part in first["loc"]), first["msg"]])
        raise TensorError(f"{index} is not an index of shards: {problem}") from None
    tensors_in: dict[str, set[str]] = {}
    for tensor, name in weight_map.items():
        tensors_in.setdefault(name, set()).add(tensor)
    _check_count(index, len(tensors_in))
    shards: Shards = {}
    for name, tensors in sorted(tensors_in.items()):
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise TensorError(f"{index} names the shard {name!r:.200}, which is outside its folder")
        shards.setdefault(index.parent / name, set()).update(tensors)
    return shards


def _check_count(path: Path, count: int) -> None:
    if count > MAX_SHARDS:
        raise TensorError(
            f"{path} is part of a checkpoint of {count:,} shards, and the limit is {MAX_SHARDS}"
        )
