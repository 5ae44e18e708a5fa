"""The compiled loops of tables. They wait on memory, so they ask for it a few steps ahead."""

from typing import Any

import numpy as np

from ..kernels.compiled import AHEAD, compiled, fetch, pointer
from ..tensors.model import Array

MOST_USES = 7


@compiled(inline="always")
def mix(value: Any) -> Any:
    """SplitMix64's finaliser."""
    bits = np.uint64(value)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


# A hash table is rows of (id, value + 1), with linear probing. Zero marks a free row.


@compiled(inline="always")
def _home(table: Array, salt: int, key: Any) -> Any:
    return np.int64(mix(key ^ salt)) & len(table) - 1


@compiled(inline="always")
def _probe(table: Array, salt: int, ids: Array, i: int) -> Any:
    """The row that holds `ids[i]`, or else the free one where it belongs."""
    fetch(table.ctypes.data + 16 * _home(table, salt, ids[min(i + 2 * AHEAD, len(ids) - 1)]))
    row = _home(table, salt, ids[i])
    while table[row, 1] and table[row, 0] != ids[i]:
        row = row + 1 & len(table) - 1
    return row


@compiled()
def find(table: Array, salt: int, ids: Array) -> Array:
    values = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        values[i] = table[_probe(table, salt, ids, i), 1] - 1
    return values


@compiled()
def insert(table: Array, salt: int, ids: Array, values: Array) -> None:
    for i in range(len(ids)):
        row = _probe(table, salt, ids, i)
        table[row, 0], table[row, 1] = ids[i], values[i] + 1


@compiled()
def remove(table: Array, salt: int, ids: Array) -> None:
    """Later entries move back into each gap, so that no tombstones build up."""
    mask = len(table) - 1
    for i in range(len(ids)):
        gap = _probe(table, salt, ids, i)
        row = gap + 1 & mask
        while table[row, 1]:
            if row - _home(table, salt, table[row, 0]) & mask >= row - gap & mask:
                table[gap, 0], table[gap, 1], gap = table[row, 0], table[row, 1], row
            row = row + 1 & mask
        table[gap, 1] = 0


@compiled()
def distinct(ids: Array, salt: int) -> tuple[Array, Array]:
    """The distinct ids in order of appearance, and each id's place among them."""
    size = 16
    while size < 3 * len(ids):
        size *= 2
    table, count = np.zeros(size, np.int32), 0
    unique, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        row = _home(table, salt, ids[i])
        while table[row] and unique[table[row] - 1] != ids[i]:
            row = row + 1 & size - 1
        if not table[row]:
            unique[count], count = ids[i], count + 1
            table[row] = count
        places[i] = table[row] - 1
    return unique[:count], places


@compiled()
def touch(slots: Array, stamps: Array, uses: Array, now: int, used: int) -> None:
    for slot in slots:
        if slot >= 0:
            stamps[slot], uses[slot] = now, min(uses[slot] + used, MOST_USES)


@compiled()
def sweep(stamps: Array, uses: Array, hand: int, keep_from: int, now: int, wanted: int) -> tuple[Array, int]:
    """A clock whose hand takes one use from each row, and evicts those with none.

    Rows stamped `keep_from` or later are passed over, so fewer than `wanted` may be found.
    """
    victims, found, passed = np.empty(wanted, np.int64), 0, 0
    while found < wanted and passed < len(stamps):
        passed = passed + 1 if stamps[hand] >= keep_from else 0
        if not passed and uses[hand]:
            uses[hand] -= 1
        elif not passed:
            victims[found], stamps[hand], found = hand, now, found + 1
        hand = hand + 1 if hand + 1 < len(stamps) else 0
    return victims[:found], hand


def row_addresses(rows: Array, positions: Array | None = None) -> Array:
    """Where the rows of a contiguous float32 array start: all of them, or those at `positions`."""
    return _row_addresses(rows, np.arange(len(rows)) if positions is None else positions)


@compiled()
def _row_addresses(rows: Array, positions: Array) -> Array:
    addresses: Array = np.int64(rows.ctypes.data) + positions * rows.strides[0]
    return addresses


@compiled()
def copy_rows(sources: Array, targets: Array, columns: int) -> None:
    for i in range(len(sources)):
        later = min(i + AHEAD, len(sources) - 1)
        for offset in range(0, 4 * columns, 64):
            fetch(sources[later] + offset)
            fetch(targets[later] + offset)
        values, copies = pointer(sources[i], np.float32(0), 0), pointer(targets[i], np.float32(0), 0)
        for column in range(columns):
            copies[column] = values[column]


@compiled()
def sum_rows(gradients: Array, places: Array, sums: Array, limit: Any) -> bool:
    """Places come in order of first appearance. False if a sum is not finite, or reaches `limit`."""
    width, seen, bad = gradients.shape[1], 0, False
    for i in range(len(places)):
        values = pointer(gradients.ctypes.data, limit, i * width)
        totals = pointer(sums.ctypes.data, limit, places[i] * width)
        if places[i] == seen:
            seen += 1
            for column in range(width):
                totals[column] = values[column]
        else:
            for column in range(width):
                totals[column] += values[column]
    totals = pointer(sums.ctypes.data, limit, 0)
    for i in range(seen * width):
        bad |= not abs(totals[i]) < limit
    return not bad


@compiled()
def draw(levels: Array, key: int, ids: Array, rows: Array) -> None:
    """Each value is one of 65,536 levels, picked by a hash of the key, the id and the column."""
    for i in range(len(ids)):
        stream, bits = mix(mix(ids[i]) ^ np.uint64(key)), np.uint64(0)
        for column in range(rows.shape[1]):
            if column % 4 == 0:
                stream += np.uint64(0x9E3779B97F4A7C15)
                bits = mix(stream)
            rows[i, column], bits = levels[np.uint16(bits)], bits >> np.uint64(16)
