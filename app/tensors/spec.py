"""A tensor's description, which is all that a matcher sees of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

Role = Literal["parameter", "buffer"]
Layout = Literal["dense", "rows"]

FULL_FLOATS = ("float32", "float64")
HALF_FLOATS = ("float16", "bfloat16")
FLOATS = FULL_FLOATS + HALF_FLOATS
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "bool")

_VARIANCES = ("running_var", "moving_variance")
_RUNNING_STATISTICS = ("running_mean", "moving_mean", *_VARIANCES)


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor without its values. Integer and bool tensors are always buffers."""

    dtype: str
    shape: tuple[int, ...] = ()
    name: str = ""
    role: Role = "parameter"
    device: str = "cpu"
    layout: Layout = "dense"

    def __post_init__(self) -> None:
        if self.dtype in INTEGERS:
            object.__setattr__(self, "role", "buffer")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape)} {self.role}".strip()


def role_of(name: str, buffers: Iterable[str] = ()) -> Role:
    """A tensor is a buffer if it matches a glob, or is named as PyTorch and Keras name their statistics."""
    statistic = name.partition(":")[0].endswith(_RUNNING_STATISTICS)
    return "buffer" if statistic or any(matches(name, glob) for glob in buffers) else "parameter"


def is_variance(name: str) -> bool:
    return name.partition(":")[0].endswith(_VARIANCES)


def matches(name: str, glob: str) -> bool:
    """A name matches itself even when it holds brackets."""
    return name == glob or fnmatchcase(name, glob)


def globs(given: Iterable[str]) -> list[str]:
    """A lone string is one glob, and not one for each of its letters."""
    return [given] if isinstance(given, str) else list(given)
