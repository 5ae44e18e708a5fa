"""How loops are compiled, and how they read floats of any width. Importing this loads Numba."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from ..errors import TensorError
from ..tensors.model import Array, Quotient, name_of
from .caching import LoopCache

F = TypeVar("F", bound=Callable[..., Any])

# Numba has no 16-bit floats. Their bits travel as integers, and the sign tells the two formats apart.
_STAND_INS: dict[str, Any] = {
    "float32": np.float32(0),
    "float64": np.float64(0),
    "bfloat16": np.uint16(0),
    "float16": np.int16(0),
}


def compiled(**flags: Any) -> Callable[[F], F]:
    """Compile at first call, without the GIL. The code is cached, if anywhere is writable."""

    def decorate(function: F) -> F:
        loop = numba.njit(nogil=True, error_model="numpy", **flags)(function)
        with suppress(RuntimeError):
            loop._cache = LoopCache(loop)
        return cast(F, loop)

    return decorate


def addresses(arrays: Sequence[Array]) -> tuple[Array, Any]:
    """Contiguous float arrays as their addresses and a value of their type, which `pointer` takes.

    A typed list would cost microseconds an array, and a tuple a compilation for each length.
    """
    if (like := _STAND_INS.get(name_of(arrays[0].dtype))) is None:
        raise TensorError(f"a kernel for floats was matched with a tensor of {arrays[0].dtype}")
    return np.array([array.ctypes.data for array in arrays], np.intp), like


def _pointer(context: Any, address: Any, like: Any, offset: Any) -> Any:
    def emit(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.inttoptr(arguments[0], target.get_value_type(signature.return_type))
        return builder.gep(first, [arguments[2]])

    return types.CPointer(like)(types.intp, like, types.intp), emit


pointer = intrinsic(_pointer)
"""`pointer(address, like, offset)[i]` is element `offset + i`, with no checks to stop vectorisation."""


def _fetch(context: Any, address: Any) -> Any:
    def emit(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, int32 = target.get_value_type(types.voidptr), ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [byte, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [byte], shape)
        builder.call(prefetch, [builder.inttoptr(arguments[0], byte), int32(0), int32(3), int32(1)])
        return target.get_dummy_value()

    return types.none(types.intp), emit


fetch = intrinsic(_fetch)
"""Ask for the memory at an address, without waiting for it."""

AHEAD = 32
"""How many steps ahead a loop asks for its memory."""


@compiled(inline="always")
def fetch_row(address: Any, columns: int) -> None:
    """Ask for a row of float32. The processor follows on by itself from the start of a long one."""
    for offset in range(0, min(4 * columns, 512), 64):
        fetch(address + offset)


def widen(value: Any) -> Any:
    """The float that an element stands for. Only compiled code can call it."""


def _widen(value: Any) -> Any:
    def from_bfloat16(value: Any) -> Any:
        return np.uint32(np.uint32(value) << 16).view(np.float32)

    def from_float16(value: Any) -> Any:
        # Moves the fields into place; an exponent of all ones stays so; the factor mends the bias.
        bits = np.uint32((np.int32(value) << 13) & 0x8FFFE000)
        bits = np.uint32(bits | 0x70000000) if value & 0x7C00 == 0x7C00 else bits
        return np.uint32(bits).view(np.float32) * np.float32(2.0**112)

    return {types.uint16: from_bfloat16, types.int16: from_float16}.get(value, lambda value: value)


def narrow(value: Any, like: Any) -> Any:
    """The element nearest to a float, with ties to even. Only compiled code can call it."""


def _narrow(value: Any, like: Any) -> Any:
    def to_bfloat16(value: Any, like: Any) -> Any:
        return np.float32(np.copysign(_rounded(value, 7, -126), value)).view(np.uint32) >> 16

    def to_float16(value: Any, like: Any) -> Any:
        bits: Any = np.float32(_rounded(value, 10, -14) * 2.0**-112).view(np.uint32) >> 13
        return min(int(np.int64(bits)), 0x7C00) | (np.float64(value).view(np.int64) >> 48) & 0x8000

    return {types.uint16: to_bfloat16, types.int16: to_float16}.get(like, lambda value, like: value)


@compiled(inline="always")
def _rounded(value: Any, fraction_bits: int, least_exponent: int) -> Any:
    """The magnitude at a lower precision. Adding a far larger power of two has the hardware round it."""
    magnitude = abs(np.float64(value))
    bits: Any = np.float64(magnitude).view(np.int64)
    exponent = min(max(bits >> 52, 1023 + least_exponent), 1023 + 200)
    large = np.int64(exponent + 52 - fraction_bits << 52).view(np.float64)
    return magnitude + large - large


overload(widen, strict=False)(_widen)
overload(narrow, strict=False)(_narrow)


@compiled()
def _all_finite(values: Array, copy_to: Array | None) -> bool:
    bad = False
    for i in range(len(values)):
        value = widen(values[i])
        bad |= value - value != 0
        if copy_to is not None:
            copy_to[i] = values[i]
    return not bad


def all_finite(array: Array, copy_to: Array | None = None) -> bool:
    """Whether an array of any dtype holds no NaN and no infinity. It can fill a flat copy as it looks."""
    array, like = array.ravel(), _STAND_INS.get(name_of(array.dtype))
    if like is None:
        if copy_to is not None:
            copy_to[...] = array
        return True
    if array.itemsize == 2:
        array, copy_to = array.view(like.dtype), None if copy_to is None else copy_to.view(like.dtype)
    return _all_finite(array, copy_to)


@compiled()
def _convert(source: int, source_like: Any, divisor: float, target: int, target_like: Any, size: int) -> None:
    old, new = pointer(source, source_like, 0), pointer(target, target_like, 0)
    for i in range(size):
        new[i] = narrow(widen(old[i]) / divisor, target_like)


def convert(values: Array | Quotient, target: Array) -> Array:
    """Copy values into a contiguous array of their shape. NumPy is slow at 16-bit floats."""
    quotient = values if isinstance(values, Quotient) else Quotient(np.asarray(values, order="C"), 1.0)
    source = quotient.dividend
    old, new = (_STAND_INS.get(name_of(array.dtype)) for array in (source, target))
    if old is None or new is None or source.shape != target.shape:
        np.copyto(target, values, casting="unsafe")
    else:
        _convert(source.ctypes.data, old, float(quotient.divisor), target.ctypes.data, new, target.size)
    return target
