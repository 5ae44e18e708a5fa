"""The interface of a row store."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from ....config.options import Configurable
from ...tensors.model import Array

Notes = Mapping[str, bytes]


class RowStore(Configurable, ABC):
    """Float32 rows by id, and notes by name. A failure is a `StateError`. One thread calls at a time."""

    slow: ClassVar[bool] = True
    """If True, evicted rows are gathered in memory, and written in large batches."""

    reads_while_writing: ClassVar[bool] = False
    """If True, those batches are written by a second thread, while the first goes on to `read` and `note`."""

    def open(self, table: str, width: int, state_dir: Path | None) -> None:
        """Become the table's only writer, or raise."""

    @abstractmethod
    def read(self, ids: Array, rows: Array) -> Array:
        """Fill in the rows of the ids that it has, and return the positions of the others."""

    @abstractmethod
    def write(self, ids: Array, rows: Array, notes: Notes) -> None:
        """The ids are distinct. Once this returns, all of it survives a kill. No row is ever torn."""

    @abstractmethod
    def note(self, name: str) -> bytes | None: ...

    @abstractmethod
    def ids(self) -> Array:
        """Every id that it has."""

    def unsaved(self) -> Array:
        """For a store that holds writes back: their ids."""
        return np.empty(0, np.int64)

    def make_room(self) -> None:
        """For a store that holds writes back: raise now, if more can't be taken."""

    def flush(self) -> None:
        """For a store that holds writes back."""

    def close(self) -> None:
        """Let another writer in."""


def fill_found(rows: Array, positions: Array, values: Sequence[bytes | None]) -> Array:
    """Put each value that is not None in the row at its position, and return the other positions."""
    found = np.fromiter(map(bool, values), bool, len(values))
    rows[positions[found]] = np.frombuffer(b"".join(filter(None, values)), np.float32).reshape(
        -1, rows.shape[1]
    )
    return np.extract(~found, positions)
