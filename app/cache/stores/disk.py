from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ByteSize

from ....config.options import Options as BaseOptions
from ...errors import StateError
from ...state.durable import only_writer
from ...tensors.model import Array
from .store import Notes, RowStore, fill_found


class DiskStore(RowStore):
    """An LMDB database, in which each write is one synced transaction."""

    class Options(BaseOptions):
        path: Path | None = None
        """A folder. By default, `tables/<name>` in the state folder."""
        max_size: ByteSize = ByteSize(1 << 40)
        """The file only takes the space that it needs."""

    options: Options

    def open(self, table: str, width: int, state_dir: Path | None) -> None:
        import lmdb

        if not (folder := self.options.path or (state_dir and state_dir / "tables" / table)):
            raise StateError(f"the disk store of table {table} needs a `path`, or a job.state_dir")
        self._folder, self._lmdb = folder, lmdb
        with self._explained("open"), ExitStack() as stack:
            stack.enter_context(only_writer(folder, "table"))
            self._database: Any = lmdb.open(
                str(folder), map_size=self.options.max_size, max_dbs=2, lock=False, readahead=False
            )
            stack.callback(self._database.close)
            self._rows = self._database.open_db(b"rows", integerkey=True)
            self._notes = self._database.open_db(b"notes")
            self._resources = stack.pop_all()

    def read(self, ids: Array, rows: Array) -> Array:
        order = np.argsort(ids.view(np.uint64))  # neighbours share the tree's upper pages
        with self._explained("read"), self._database.begin(self._rows) as transaction:
            values = list(map(transaction.get, _keys(ids[order])))
        return fill_found(rows, order, values)

    def write(self, ids: Array, rows: Array, notes: Notes) -> None:
        order = np.argsort(ids.view(np.uint64))
        with self._explained("write"), self._database.begin(self._rows, write=True) as transaction:
            values = map(rows.__getitem__, order.tolist())
            transaction.cursor().putmulti(zip(_keys(ids[order]), values, strict=True))
            for name, note in notes.items():
                transaction.put(name.encode(), note, db=self._notes)

    def note(self, name: str) -> bytes | None:
        with self._explained("read"), self._database.begin(self._notes) as transaction:
            note: bytes | None = transaction.get(name.encode())
            return note

    def ids(self) -> Array:
        with self._explained("read"), self._database.begin(self._rows) as transaction:
            return np.fromiter(transaction.cursor().iternext(values=False), "V8").view(np.int64)

    def close(self) -> None:
        self._resources.close()

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except self._lmdb.MapFullError:
            raise StateError(
                f"the table in {self._folder} is full: its store needs a larger max_size"
            ) from None
        except (OSError, self._lmdb.Error) as error:
            raise StateError(f"can't {action} the table in {self._folder}: {error}") from error


def _keys(ids: Array) -> list[bytes]:
    keys: list[bytes] = ids.view("V8").tolist()
    return keys
