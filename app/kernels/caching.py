"""A disk cache for compiled loops that never serves stale or damaged code.

Numba's own cache watches only the file that defines a loop, and believes whatever it reads.
"""

import hashlib
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.typing.templates import builtin_registry

# Their code changes only with their versions. Numba checks its own version and Python's.
_LIBRARIES = {"numba", "llvmlite", "numpy", *sys.stdlib_module_names}


def fingerprint(function: Any) -> str:
    """Returns a hash of a function's code and of every function and constant that it can reach."""
    description = np.__version__ + _describe(function, (), ())
    return hashlib.sha256(description.encode()).hexdigest()


class LoopCache(FunctionCache):  # type: ignore[misc]
    """Keeps a loop's compiled code under its fingerprint. It raises `RuntimeError` if nowhere is writable."""

    def __init__(self, loop: Any) -> None:
        super().__init__(loop.py_func)
        self._loop = loop
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return signature, codegen.magic_tuple(), fingerprint(self._loop)


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """Stores each entry with its key and a checksum. Anything that doesn't match is compiled again.

    Numba numbers its files with no lock, so processes that compile at once can mix them up.
    """

    def save(self, key: Any, data: Any) -> None:
        payload = self._dump((key, data))
        with suppress(OSError):  # a full disk costs only the next process's time
            super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            checksum, payload = super().load(key)
            if checksum == hashlib.sha256(payload).digest():
                stored_key, data = pickle.loads(payload)
                return data if stored_key == key else None
        return None

    def _load_index(self) -> Any:
        try:
            return dict(super()._load_index())
        except Exception:
            return {}


def _describe(value: Any, names: tuple[str, ...], outer: tuple[int, ...]) -> str:
    """Returns text that is the same in every process, and changes when the value does.

    `names` are those that the calling code mentions, and `outer` holds the ids of the values
    that led here, so that a cycle ends.
    """
    if id(value) in outer:
        return f"cycle {outer.index(id(value))}"
    outer = (*outer, id(value))
    parts = _parts(value, names)
    if parts is None:
        return _describe_leaf(value)
    if isinstance(value, FunctionType):
        names = tuple(_names_in(value.__code__))
    described = [_describe(part, names, outer) for part in parts]
    if isinstance(value, set | frozenset):
        described.sort()
    if isinstance(value, FunctionType):
        described += sorted({_describe(overload, names, outer) for overload in _overloads_of(value)})
    return f"{type(value).__name__}({', '.join(described)})"


def _parts(value: Any, names: tuple[str, ...]) -> list[Any] | None:
    """Returns what a value is made of, or None if it is a plain value or belongs to a library."""
    if isinstance(value, ModuleType | FunctionType | type) and _is_from_library(value):
        return None
    if isinstance(value, FunctionType):
        used_globals = _pick(value.__globals__, tuple(_names_in(value.__code__)))
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used_globals]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, ModuleType):
        return [_pick(vars(value), names)]
    if isinstance(value, type):
        jitted_methods = getattr(getattr(value, "class_type", None), "jit_methods", None)
        return [_pick(vars(value), names), getattr(value, "_fields", None), jitted_methods]
    if isinstance(value, Enum):
        return [value.name, value.value]
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, tuple | list | set | frozenset):
        return [*value, *getattr(value, "_fields", ())]
    if hasattr(value, "__wrapped__"):  # a function under one of Numba's decorators
        return [value.__wrapped__, getattr(value, "targetoptions", None), getattr(value, "locals", None)]
    return None


def _describe_leaf(value: Any) -> str:
    if isinstance(value, np.ndarray):  # its repr leaves values out
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, np.generic):  # its repr follows the print options
        return f"{value.dtype}{value.tobytes().hex()}"
    if isinstance(value, ModuleType):
        return value.__name__
    if callable(value) and hasattr(value, "__qualname__"):  # its repr holds an address
        return f"{getattr(value, '__module__', '')}.{value.__qualname__}"
    return repr(value)


def _is_from_library(value: Any) -> bool:
    if hasattr(value, "class_type"):  # a user's `jitclass`
        return False
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _pick(namespace: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _names_in(code: CodeType) -> Iterator[str]:
    """Yields the globals and attributes that the code mentions, with those of its inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _overloads_of(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    """Yields each implementation that Numba compiles in a function's place, with its options."""
    for target, numba_type in builtin_registry.globals:
        if target is function:
            for template in getattr(numba_type, "templates", ()):
                yield getattr(template, "_overload_func", None), getattr(template, "_jit_options", None)
