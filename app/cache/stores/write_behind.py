"""Gathers writes for a slow store."""

from pathlib import Path

import numpy as np

from ...tensors.model import Array
from .memory import MemoryStore
from .store import Notes, RowStore


class WriteBehind(RowStore):
    """Writing never fails: rows wait here until the store has taken them.

    A table calls `make_room` before it changes anything, which passes them on once there are `most`.
    """

    def __init__(self, store: RowStore, most: int) -> None:
        self._store, self._most, self._waiting = store, most, MemoryStore()

    def open(self, table: str, width: int, state_dir: Path | None) -> None:
        self._waiting.open(table, width, state_dir)
        self._store.open(table, width, state_dir)

    def make_room(self) -> None:
        if self._waiting.index.count >= self._most:
            self.flush()

    def read(self, ids: Array, rows: Array) -> Array:
        absent = self._waiting.read(ids, rows)
        stored = np.empty((len(absent), rows.shape[1]), np.float32)
        new = self._store.read(ids[absent], stored) if len(absent) else absent
        rows[absent] = stored
        return absent[new]

    def write(self, ids: Array, rows: Array, notes: Notes) -> None:
        self._waiting.write(ids, rows, notes)

    def note(self, name: str) -> bytes | None:
        return self._waiting.note(name) or self._store.note(name)

    def ids(self) -> Array:
        return np.union1d(self._waiting.ids(), self._store.ids())

    def unsaved(self) -> Array:
        return self._waiting.ids()

    def flush(self) -> None:
        if len(ids := self._waiting.ids()) or self._waiting.notes:
            self._waiting.read(ids, rows := np.empty((len(ids), self._waiting.width), np.float32))
            self._store.write(ids, rows, self._waiting.notes)
            self._waiting.clear()

    def close(self) -> None:
        self._store.close()
