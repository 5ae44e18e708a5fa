"""Finds the values of the largest magnitude in a float32 vector, a piece at a time.

Of equal values it takes the first. It never takes a zero, so it may find fewer than were asked for.
"""

from collections.abc import Iterator

import numpy as np

from ...tensors.model import Array
from ...tensors.space import PIECE, pieces

_DIGITS = 1 << 16


def largest(values: Array, count: int) -> Iterator[Array]:
    """Yields the rising places of the `count` largest values."""
    if len(values) <= PIECE:
        yield from largest_in_blocks(values, count, max(1, len(values)))
        return
    least, ties = _least_of_largest(values, count)
    for span in pieces(len(values)):
        sizes = _sizes(values[span])
        chosen = sizes > least
        if ties and least:
            equal = np.flatnonzero(sizes == least)[:ties]
            chosen[equal] = True
            ties -= len(equal)
        yield np.flatnonzero(chosen) + span.start


def largest_in_blocks(values: Array, count: int, block: int) -> Iterator[Array]:
    """Yields the rising places of the `count` largest values of each block. A short last block has fewer."""
    whole = len(values) - len(values) % block
    for span in pieces(whole, PIECE // block * block):
        yield _largest_in_rows(_sizes(values[span]).reshape(-1, block), count) + span.start
    if rest := len(values) - whole:
        yield _largest_in_rows(_sizes(values[whole:])[None], share_of(rest, count, block)) + whole


def share_of(size: int, count: int, block: int) -> int:
    """Returns how many of `size` values are kept, at `count` a block."""
    return -(-size * count // block)


def _sizes(values: Array) -> Array:
    """Returns the floats' bits with no sign. As integers they are in the order of the magnitudes."""
    return values.view(np.int32) & 0x7FFFFFFF


def _largest_in_rows(sizes: Array, count: int) -> Array:
    """It sorts, since `partition` crawls where many values are equal, as when most are zero."""
    top = np.sort(sizes, axis=1)[:, -count:]
    least = np.maximum(top[:, :1], 1)
    places = np.flatnonzero(sizes >= least)
    if len(places) == np.count_nonzero(top):
        return places
    rows = places // sizes.shape[1]
    ties = np.flatnonzero(sizes.reshape(-1)[places] == least[rows, 0])
    tied_rows = rows[ties]
    ranks = np.arange(len(ties)) - np.searchsorted(tied_rows, np.arange(len(sizes)))[tied_rows]
    room = np.count_nonzero(top == least, axis=1)
    return np.delete(places, ties[ranks >= room[tied_rows]])


def _least_of_largest(values: Array, count: int) -> tuple[int, int]:
    """Returns the least of the `count` largest sizes, and how many of those equal it.

    One pass counts the sizes by their high 16 bits, and a second by their low 16 (a radix selection).
    """
    highs = np.zeros(_DIGITS, np.int64)
    for span in pieces(len(values)):
        highs += np.bincount(_sizes(values[span]) >> 16, minlength=_DIGITS)
    high, count = _reached(highs, count)
    lows = np.zeros(_DIGITS, np.int64)
    for span in pieces(len(values)):
        sizes = _sizes(values[span])
        lows += np.bincount(sizes[sizes >> 16 == high] & 0xFFFF, minlength=_DIGITS)
    low, count = _reached(lows, count)
    return high << 16 | low, count


def _reached(histogram: Array, count: int) -> tuple[int, int]:
    """Takes `count` values from the top down. Returns the last bin that it reaches, and how many it takes."""
    digit = len(histogram) - 1 - int(np.searchsorted(np.cumsum(histogram[::-1]), count))
    return digit, count - int(histogram[digit + 1 :].sum())
