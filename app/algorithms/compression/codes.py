"""Values as codes of a few bits. Each group of 256 has scales of its own."""

import numpy as np

from ...tensors.model import Array
from ...tensors.spec import TensorSpec
from .planes import planes_shape, read_planes, write_planes

GROUP = 256
MAX_SCALE = 1e36
"""No code times this overflows float32."""

_LLOYD_STEPS = 4


def groups_in(count: int) -> int:
    return -(-count // GROUP)


def grouped(values: Array) -> Array:
    """Returns the values in float32, with a row for each group. Zeros fill the last."""
    if values.size % GROUP == 0:
        return values.astype(np.float32, copy=False).reshape(-1, GROUP)
    rows = np.zeros((groups_in(values.size), GROUP), np.float32)
    rows.reshape(-1)[: values.size] = values
    return rows


def rounded(rows: Array, scales: Array, limit: int) -> Array:
    """Returns each value as the nearest multiple of its row's scale, from -`limit` to `limit`."""
    multiples = rows / np.where(scales, scales, 1)[:, None]
    np.rint(multiples, out=multiples)
    return np.asarray(multiples.clip(-limit, limit, out=multiples).astype(np.int8))


class Codes:
    """Writes and reads the arrays that `specs` describes.

    With 4 or 8 bits, a value is a multiple of its group's scale. With 1 or 2, it is a sign and one of its
    group's 1 or 2 magnitudes, so that no code is spent on zero. That suits values chosen for being large.
    """

    def __init__(self, codes: Array, scales: Array, bits: int) -> None:
        self._codes = codes
        self._scales = scales
        self._bits = bits
        self._limit = 2 ** (bits - 1) - 1

    @staticmethod
    def specs(count: int, bits: int) -> list[TensorSpec]:
        scales = TensorSpec(
            "float32", (groups_in(count),) if bits > 2 else (groups_in(count), bits), "scales"
        )
        if bits == 8:
            return [TensorSpec("int8", (count,), "codes"), scales]
        return [TensorSpec("uint8", planes_shape(bits, count), "codes"), scales]

    def write(self, start: int, values: Array) -> None:
        """Stores values from number `start` on, which must be the first of a group."""
        rows = grouped(values)
        if self._bits > 2:
            scales = np.abs(rows).max(axis=1) / self._limit
            codes = rounded(rows, scales, self._limit)
        else:
            scales, is_high = _fit_magnitudes(np.abs(rows), self._bits)
            codes = 2 * is_high.view(np.int8) + (rows < 0)
        self._scales[start // GROUP : start // GROUP + len(rows)] = scales
        codes = codes.reshape(-1)[: len(values)]
        if self._bits == 8:
            self._codes[start : start + len(codes)] = codes
        else:
            write_planes(self._codes, start, codes)

    def read(self, span: slice) -> Array:
        """Returns a span of the values, as a new float32 array."""
        first = span.start // GROUP
        scales = self._scales[first : groups_in(span.stop)]
        whole = slice(first * GROUP, span.stop)
        codes = self._codes[whole] if self._bits == 8 else read_planes(self._codes, whole, np.int8)
        if self._bits > 2:
            rows = grouped((codes ^ 8) - 8 if self._bits == 4 else codes)  # the fourth bit is the sign
            rows *= scales[:, None]
        else:
            rows = np.where(grouped(codes >> 1), scales[:, -1:], scales[:, :1])
            rows *= grouped(1 - 2 * (codes & 1))
        return rows.reshape(-1)[span.start - whole.start : span.stop - whole.start]


def _fit_magnitudes(sizes: Array, count: int) -> tuple[Array, Array]:
    """Returns the 1 or 2 magnitudes that stand for each row, and which sizes take the second.

    It lowers the squared error by Lloyd's algorithm. Zeros are padding, and don't count.
    """
    present = np.count_nonzero(sizes, axis=1)
    total = sizes.sum(axis=1, dtype=np.float64)
    border = total / np.maximum(present, 1)
    if count == 1:
        return border[:, None], np.zeros(sizes.shape, bool)
    for _ in range(_LLOYD_STEPS):
        is_high = sizes > border.astype(np.float32)[:, None]
        above = np.count_nonzero(is_high, axis=1)
        high_total = (sizes * is_high).sum(axis=1, dtype=np.float64)
        low = np.maximum(total - high_total, 0) / np.maximum(present - above, 1)
        high = np.where(above, high_total / np.maximum(above, 1), low)
        border = (low + high) / 2
    return np.stack([low, high], axis=1), is_high
