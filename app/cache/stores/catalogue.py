"""A disk store keeps its layout, its notes and the ids of each segment in LMDB."""

import itertools
import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from ...tensors.model import Array
from .segments import Extent
from .store import Notes

FORMAT = 2

_MIGRATED_VALUES = 1 << 23


class Catalogue:
    """A segment's value is the number of its last write, then its ids. Of two copies, the later counts."""

    def __init__(self, folder: Path, width: int) -> None:
        with ExitStack() as undo:
            self._database: Any = undo.enter_context(lmdb.open(str(folder), map_size=1 << 40, max_dbs=4))
            self._segments = self._database.open_db(b"segments")
            self._notes = self._database.open_db(b"table")
            self._single_rows = self._database.open_db(b"rows", integerkey=True)
            self.width = self._stored_width(width)
            self.close = undo.pop_all().close

    def extents(self) -> Iterator[Extent]:
        """Returns every segment in use, the oldest first. Call this before the first commit."""
        with self._database.begin(self._segments) as transaction:
            order = sorted(
                (int.from_bytes(value[:8]), int.from_bytes(key)) for key, value in transaction.cursor()
            )
        last_write = order[-1][0] if order else -1
        self._writes = itertools.count(last_write + 1)
        return (self.extent(segment) for _, segment in order)

    def extent(self, segment: int) -> Extent:
        with self._database.begin(self._segments) as transaction:
            ids = np.frombuffer(transaction.get(segment.to_bytes(8)), np.int64, offset=8)
        return Extent(segment, 0, ids.copy())

    def note(self, name: str) -> bytes | None:
        with self._database.begin(self._notes) as transaction:
            note: bytes | None = transaction.get(name.encode())
            return note

    def commit(self, extents: list[Extent], emptied: list[int], notes: Notes) -> None:
        """Records new extents, forgets emptied segments and stores notes, all in one transaction."""
        with self._database.begin(self._segments, write=True) as transaction:
            for segment, start, ids in extents:
                key = segment.to_bytes(8)
                earlier_ids = transaction.get(key, b"")[8 : 8 + 8 * start]
                write_number = next(self._writes).to_bytes(8)
                transaction.put(key, write_number + earlier_ids + ids.tobytes())
            for segment in emptied:
                transaction.delete(segment.to_bytes(8))
            for name, note in notes.items():
                transaction.put(name.encode(), note, db=self._notes)

    def drain_format_1(self) -> Iterator[tuple[Array, Array]]:
        """Yields batches of the ids and rows of format 1, and deletes each when the next is asked for."""
        while batch := self._first_single_rows(1 + _MIGRATED_VALUES // self.width):
            keys, values = zip(*batch, strict=True)
            ids = np.frombuffer(b"".join(keys), np.int64)
            rows = np.frombuffer(b"".join(values), np.float32)
            yield ids.copy(), rows.reshape(len(ids), -1)
            with self._database.begin(self._single_rows, write=True) as transaction:
                for key in keys:
                    transaction.delete(key)

    def _first_single_rows(self, count: int) -> list[tuple[bytes, bytes]]:
        with self._database.begin(self._single_rows) as transaction:
            return list(itertools.islice(transaction.cursor(), count))

    def _stored_width(self, wanted: int) -> int:
        """The rows keep their own width, since a table that wants another is refused only later.

        The layout takes the place of format 1's notes, where every release looks for a format's number.
        """
        old_notes = self._database.open_db(b"notes")
        first_row = self._first_single_rows(1)
        with self._database.begin(old_notes, write=True) as transaction:
            layout = json.loads(transaction.get(b"identity", b'{"format": 1}'))
            if layout["format"] > FORMAT:
                raise OSError(f"it has format {layout['format']}, and this release reads up to {FORMAT}")
            if layout["format"] == 1:
                transaction.cursor(self._notes).putmulti(list(transaction.cursor()))
                transaction.drop(old_notes, delete=False)
            if not transaction.stat(self._segments)["entries"]:
                width = len(first_row[0][1]) // 4 if first_row else wanted
                layout = {"format": FORMAT, "width": width}
                transaction.put(b"identity", json.dumps(layout).encode())
        return int(layout["width"])
