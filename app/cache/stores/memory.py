from pathlib import Path

import numpy as np

from ...tensors.model import Array, aligned_empty
from .store import Notes, RowStore


class MemoryStore(RowStore):
    """The host's memory. The rows last as long as the table is open."""

    slow = False

    def open(self, table: str, width: int, state_dir: Path | None) -> None:
        self.rows = np.empty((0, width), np.float32)
        self.clear()

    def clear(self) -> None:
        from ..index import Index

        self.index, self.notes = Index(len(self.rows)), dict[str, bytes]()

    def read(self, ids: Array, rows: Array) -> Array:
        from ..loops import copy_rows

        positions = self.index.find(ids)
        found = np.flatnonzero(positions >= 0)
        copy_rows(self.rows, positions[found], rows, found)
        return np.flatnonzero(positions < 0)

    def write(self, ids: Array, rows: Array, notes: Notes) -> None:
        from ..loops import copy_rows

        positions, count = self.index.find(ids), self.index.count
        if len(new := np.flatnonzero(positions < 0)):
            if count + len(new) > len(self.rows):
                larger = aligned_empty((2 * (count + len(new)), self.rows.shape[1]), self.rows.dtype)
                larger[:count] = self.rows[:count]
                self.rows = larger
            positions[new] = np.arange(count, count + len(new))
        copy_rows(rows, np.arange(len(ids)), self.rows, positions)
        self.index.insert(ids[new], positions[new])
        self.notes |= notes

    def note(self, name: str) -> bytes | None:
        return self.notes.get(name)

    def ids(self) -> Array:
        return self.index.items()[0]
