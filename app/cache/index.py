"""A hash table from any int64 to a position, for whole arrays at a time."""

import secrets

import numpy as np

from ..tensors.model import Array
from . import loops

SALT = secrets.randbits(63)
"""Keeps callers from choosing ids that collide. No result depends on it."""


class Index:
    def __init__(self, expected: int = 0) -> None:
        self._table, self.count = _empty(expected), 0

    def find(self, ids: Array) -> Array:
        """Each id's position, or -1."""
        return loops.find(self._table, SALT, ids)

    def insert(self, ids: Array, positions: Array) -> None:
        """The ids are distinct, and not in it yet."""
        if 2 * (self.count + len(ids)) > len(self._table):
            table = _empty(self.count + len(ids))
            loops.insert(table, SALT, *self.items())
            self._table = table
        loops.insert(self._table, SALT, ids, positions)
        self.count += len(ids)

    def remove(self, ids: Array) -> None:
        """The ids are distinct, and in it."""
        loops.remove(self._table, SALT, ids)
        self.count -= len(ids)

    def items(self) -> tuple[Array, Array]:
        taken = np.flatnonzero(self._table[:, 1])
        return self._table[taken, 0], self._table[taken, 1] - 1


def _empty(count: int) -> Array:
    return np.zeros((1 << (2 * count + 15).bit_length(), 2), np.int64)
