"""Codes a run of values as byte planes, and back, with no loss.

The values are unsigned integers that hold the bits of any dtype. Training moves a float by few steps of its
last place, so the high bytes of the integer difference are nearly all zero, and compress well when apart.
"""

from collections.abc import Mapping

import numpy as np
import zstandard

from ..errors import TensorError
from .model import Array

Plane = bytes | memoryview

# A plane's repeats are mostly chance. A tiny hash table finds fewer, which is both quicker and shorter.
_ZSTD = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_MAX_WINDOW = 1 << 20
_WORTH_COMPRESSING = 0.97  # a plane that shrinks less than this is quicker to read as it is


def to_planes(values: Array, base: Array | None) -> dict[int, Plane]:
    """Returns the planes that aren't all zero, by their byte's place. One that is shorter is compressed."""
    if base is not None and np.array_equal(values, base):
        return {}
    codes = _codes_of(values, base)
    used_bits = int(np.bitwise_or.reduce(codes))
    compressor = zstandard.ZstdCompressor(compression_params=_ZSTD)
    planes: dict[int, Plane] = {}
    for place in range(codes.itemsize):
        if used_bits >> 8 * place & 0xFF:
            plane = (codes >> 8 * place if place else codes).astype(np.uint8).data
            compressed = compressor.compress(plane)
            planes[place] = compressed if len(compressed) < _WORTH_COMPRESSING * len(plane) else plane
    return planes


def from_planes(planes: Mapping[int, Plane], base: Array | None, out: Array) -> None:
    """Writes the values to `out`. Raises a `TensorError` if a plane doesn't hold one byte for each."""
    out[...] = 0
    for place in range(max(planes, default=-1), -1, -1):
        if place in planes:
            out |= np.frombuffer(_expanded(planes[place], len(out)), np.uint8)
        if place:
            out <<= 8
    lowest_bit = out & 1
    out >>= 1
    if base is None:
        lowest_bit <<= 8 * out.itemsize - 1
        out |= lowest_bit
    else:
        out ^= np.negative(lowest_bit, out=lowest_bit)
        out += base


def _codes_of(values: Array, base: Array | None) -> Array:
    sign_place = 8 * values.itemsize - 1
    if base is None:  # with the sign moved to the end, a float's exponent starts the top byte
        rotated: Array = values << 1
        rotated |= values >> sign_place
        return rotated
    codes: Array = values - base
    signs = codes.view(f"i{codes.itemsize}") >> sign_place
    codes <<= 1
    codes ^= signs.view(codes.dtype)  # zigzag: 0, -1, 1, -2 become 0, 1, 2, 3
    return codes


def _expanded(plane: Plane, size: int) -> Plane:
    if len(plane) == size:
        return plane
    try:
        # The library allocates as much as a frame declares, so that is checked first.
        if len(plane) > size or zstandard.frame_content_size(plane) != size:
            raise TensorError(f"a plane doesn't hold {size} bytes")
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW)
        return decompressor.decompress(plane, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise TensorError(f"a plane is damaged: {error}") from None
