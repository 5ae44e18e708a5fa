"""Small unsigned numbers as planes of bits: row `n` holds bit `n` of each number, eight to a byte."""

import numpy as np
from numpy.typing import DTypeLike

from ...tensors.model import Array


def planes_shape(width: int, count: int) -> tuple[int, int]:
    """Returns the shape of the planes of `count` numbers, each `width` bits wide."""
    return width, -(-count // 8)


def write_planes(planes: Array, start: int, numbers: Array) -> None:
    """Stores the low bits of the numbers, from number `start` on. That must be a multiple of 8."""
    for bit, plane in enumerate(planes):
        packed = np.packbits(numbers & (1 << bit) != 0)
        plane[start // 8 : start // 8 + len(packed)] = packed


def read_planes(planes: Array, span: slice, dtype: DTypeLike) -> Array:
    """Returns a span of the numbers."""
    skipped = span.start % 8
    count = span.stop - span.start
    numbers = np.zeros(count, dtype)
    for plane in planes[::-1]:
        numbers += numbers
        numbers += np.unpackbits(plane[span.start // 8 : -(-span.stop // 8)])[skipped : skipped + count]
    return numbers
