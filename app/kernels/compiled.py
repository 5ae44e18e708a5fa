"""Compiles loops, and lets them read floats of any width. Importing this loads Numba."""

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
    """Compiles a function at its first call, to run without the GIL. It is cached if anywhere is writable."""

    def decorate(function: F) -> F:
        loop = numba.njit(nogil=True, error_model="numpy", **flags)(function)
        with suppress(RuntimeError):
            loop._cache = LoopCache(loop)
        return cast(F, loop)

    return decorate


def addresses(arrays: Sequence[Array]) -> tuple[Array, Any]:
    """Returns the addresses of contiguous float arrays and a value of their type, which `pointer` takes.

    A typed list would cost microseconds an array, and a tuple a compilation for each length.
    It raises `TensorError` if the arrays are not floats.
    """
    like = _STAND_INS.get(name_of(arrays[0].dtype))
    if like is None:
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
        byte_pointer = target.get_value_type(types.voidptr)
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [byte_pointer], function_type)
        options = [int32(0), int32(3), int32(1)]  # for reading, into every cache level, as data
        builder.call(prefetch, [builder.inttoptr(arguments[0], byte_pointer), *options])
        return target.get_dummy_value()

    return types.none(types.intp), emit


fetch = intrinsic(_fetch)
"""`fetch(address)` asks for the memory there, without waiting for it."""

AHEAD = 32
"""How many steps ahead a loop asks for its memory."""


@compiled(inline="always")
def fetch_row(address: Any, columns: int) -> None:
    """Asks for a row of float32. The processor follows on by itself from the start of a long one."""
    for offset in range(0, min(4 * columns, 512), 64):
        fetch(address + offset)


def widen(value: Any) -> Any:
    """Returns the float that an element stands for. Only compiled code can call it."""


def _widen(value: Any) -> Any:
    def from_bfloat16(value: Any) -> Any:
        return np.uint32(np.uint32(value) << 16).view(np.float32)

    def from_float16(value: Any) -> Any:
        # The shift moves the fields into place, and the factor corrects the exponent's bias.
        bits = np.uint32((np.int32(value) << 13) & 0x8FFFE000)
        is_inf_or_nan = value & 0x7C00 == 0x7C00
        bits = np.uint32(bits | 0x70000000) if is_inf_or_nan else bits
        return np.uint32(bits).view(np.float32) * np.float32(2.0**112)

    return {types.uint16: from_bfloat16, types.int16: from_float16}.get(value, lambda value: value)


def narrow(value: Any, like: Any) -> Any:
    """Returns the element nearest to a float, with ties to even. Only compiled code can call it."""


def _narrow(value: Any, like: Any) -> Any:
    def to_bfloat16(value: Any, like: Any) -> Any:
        rounded = np.copysign(_rounded(value, 7, -126), value)
        return np.float32(rounded).view(np.uint32) >> 16

    def to_float16(value: Any, like: Any) -> Any:
        bits: Any = np.float32(_rounded(value, 10, -14) * 2.0**-112).view(np.uint32) >> 13
        magnitude = min(int(np.int64(bits)), 0x7C00)
        sign = (np.float64(value).view(np.int64) >> 48) & 0x8000
        return magnitude | sign

    return {types.uint16: to_bfloat16, types.int16: to_float16}.get(like, lambda value, like: value)


@compiled(inline="always")
def _rounded(value: Any, fraction_bits: int, least_exponent: int) -> Any:
    """Returns the magnitude at a lower precision. Adding a far larger power of two rounds it in hardware."""
    magnitude = abs(np.float64(value))
    bits: Any = np.float64(magnitude).view(np.int64)
    exponent = min(max(bits >> 52, 1023 + least_exponent), 1023 + 200)
    large = np.int64((exponent + 52 - fraction_bits) << 52).view(np.float64)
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


@compiled()
def _all_within(values: Array, limit: float) -> bool:
    bad = False
    for i in range(len(values)):
        bad |= abs(widen(values[i])) > limit
    return not bad


def all_within(array: Array, limit: float) -> bool:
    """Returns whether no value of a float array is larger in size than the limit. NaN is not."""
    return _all_within(array.ravel().view(_STAND_INS[name_of(array.dtype)].dtype), limit)


def all_finite(array: Array, copy_to: Array | None = None) -> bool:
    """Returns whether an array holds no NaN and no infinity. It fills any flat `copy_to` as it looks."""
    array = array.ravel()
    like = _STAND_INS.get(name_of(array.dtype))
    if like is None:
        if copy_to is not None:
            copy_to[...] = array
        return True
    if array.itemsize == 2:
        array = array.view(like.dtype)
        if copy_to is not None:
            copy_to = copy_to.view(like.dtype)
    return _all_finite(array, copy_to)


@compiled()
def _convert(source: int, source_like: Any, divisor: float, target: int, target_like: Any, size: int) -> None:
    old = pointer(source, source_like, 0)
    new = pointer(target, target_like, 0)
    for i in range(size):
        new[i] = narrow(widen(old[i]) / divisor, target_like)


def convert(values: Array | Quotient, target: Array) -> Array:
    """Copies values into a contiguous `target` of their shape. NumPy is slow at 16-bit floats."""
    quotient = values if isinstance(values, Quotient) else Quotient(np.asarray(values, order="C"), 1.0)
    source = quotient.dividend
    old = _STAND_INS.get(name_of(source.dtype))
    new = _STAND_INS.get(name_of(target.dtype))
    if old is None or new is None or source.shape != target.shape:
        np.copyto(target, values, casting="unsafe")
    else:
        _convert(source.ctypes.data, old, float(quotient.divisor), target.ctypes.data, new, target.size)
    return target
