"""A file of rows that is written a segment at a time, so that scattered changes become long writes."""

import itertools
import os
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from ...files import sync_folder
from ...tensors.model import Array
from ..index import Index
from ..loops import copy_rows, row_addresses

_MAX_SEGMENT_BYTES = 1 << 20
_MAX_SEGMENT_ROWS = 4096
_CLEANED_TOGETHER = 16


class Extent(NamedTuple):
    """The rows of these ids lie together in one segment, from its row `start`."""

    segment: int
    start: int
    ids: Array


class Segments:
    """A changed row is written anew, and its old copy is left to be cleaned away.

    What is written counts only once it is recorded. One thread may `read` while another does the rest.
    """

    def __init__(self, path: Path, width: int, max_bytes: int) -> None:
        path.touch()
        sync_folder(path.parent)
        self._path = path
        self._width = width
        self._row_bytes = 4 * width
        self._segment_rows = min(max(_MAX_SEGMENT_BYTES // self._row_bytes, 1), _MAX_SEGMENT_ROWS)
        segment_bytes = self._row_bytes * self._segment_rows
        self._max_segments = max(max_bytes // segment_bytes, 4)
        self.index = Index(0, partial(_zeros_on_disk, path.parent))
        self._lock = threading.Lock()
        self._rows: Array = np.empty((0, width), np.float32)
        self._filled = np.zeros(0, np.int64)  # how many rows each segment holds
        self._live = np.zeros(0, np.int64)  # how many of those have no later copy
        self._newest = -1
        self._extend(path.stat().st_size // segment_bytes)

    def read(self, ids: Array, rows: Array) -> Array:
        with self._lock:
            positions = self.index.find(ids)
            found = np.flatnonzero(positions >= 0)
            copy_rows(row_addresses(self._rows, positions[found]), row_addresses(rows, found), self._width)
        return np.flatnonzero(positions < 0)

    def write(self, ids: Array, rows: Array) -> list[Extent]:
        """Writes and syncs the rows to places that hold nothing, and returns those places."""
        extents = []
        done = 0
        open_segments = self._open_segments()
        with self._path.open("r+b") as file:
            while done < len(ids):
                segment = next(open_segments)
                start = int(self._filled[segment])
                part = slice(done, done + self._segment_rows - start)
                done = part.stop
                file.seek(self._row_bytes * (segment * self._segment_rows + start))
                file.write(rows[part].data)
                extents.append(Extent(segment, start, ids[part]))
            file.flush()
            os.fsync(file.fileno())
        with self._lock:
            self.index.reserve(len(ids))
        return extents

    def record(self, extent: Extent) -> None:
        """Makes an extent's rows the latest copies."""
        if extent.segment >= len(self._filled):
            raise OSError(f"{self._path} is cut short")
        with self._lock:
            former = self.index.put(extent.ids, self._positions(extent))
        np.subtract.at(self._live, former[former >= 0] // self._segment_rows, 1)
        self._live[extent.segment] += len(extent.ids)
        self._filled[extent.segment] = extent.start + len(extent.ids)
        self._newest = extent.segment

    def to_clean(self, coming: int) -> list[int]:
        """Returns the emptiest segments, once old copies take more room than the rows, or room is short."""
        used = np.count_nonzero(self._filled)
        free = self._max_segments - used
        roomy = free > self._max_segments // 4 + coming // self._segment_rows
        if roomy and used <= 2 * self.index.count // self._segment_rows + _CLEANED_TOGETHER:
            return []
        wasteful = np.flatnonzero((self._filled > 0) & (self._live < 0.9 * self._segment_rows))
        chosen = wasteful[wasteful != self._newest]
        chosen = chosen[np.argsort(self._live[chosen])[:_CLEANED_TOGETHER]]
        survivors_fit = np.cumsum(self._live[chosen]) <= free * self._segment_rows
        segments: list[int] = chosen[survivors_fit].tolist()
        return segments

    def survivors(self, extents: list[Extent]) -> tuple[Array, Array]:
        """Returns the ids and rows of these extents that have no later copy."""
        ids = np.concatenate([extent.ids for extent in extents])
        positions = np.concatenate([self._positions(extent) for extent in extents])
        latest = self.index.find(ids) == positions
        return ids[latest], self._rows[positions[latest]]

    def release(self, segments: list[int]) -> None:
        self._filled[segments] = 0

    def close(self) -> None:
        del self._rows, self.index  # which unmaps them

    def _positions(self, extent: Extent) -> Array:
        return extent.segment * self._segment_rows + extent.start + np.arange(len(extent.ids))

    def _open_segments(self) -> Iterator[int]:
        if self._newest >= 0 and self._filled[self._newest] < self._segment_rows:
            yield self._newest
        unused: list[int] = np.flatnonzero(self._filled == 0).tolist()
        for segment in itertools.chain(unused, range(len(self._filled), self._max_segments)):
            if segment >= len(self._filled):
                self._extend(min(segment + segment // 2 + 1, self._max_segments))
            yield segment
        raise OSError("it is full. Its store needs a larger max_size")

    def _extend(self, count: int) -> None:
        """The file is sparse, so segments take no room until they are written."""
        if more := count - len(self._filled):
            rows = np.memmap(self._path, np.float32, "r+", shape=(count * self._segment_rows, self._width))
            with self._lock:  # the old mapping ends here, and a reader may be inside it
                self._rows = np.asarray(rows)
            self._filled = np.pad(self._filled, (0, more))
            self._live = np.pad(self._live, (0, more))


def _zeros_on_disk(folder: Path, shape: tuple[int, int]) -> Array:
    """Returns zeros that the system can page out. They are written first, so that a full disk shows here."""
    with TemporaryFile(dir=folder) as file:
        chunk = np.zeros((min(shape[0], 1 << 18), shape[1]), np.int64)
        file.writelines(itertools.repeat(chunk.data, shape[0] // len(chunk)))
        return np.asarray(np.memmap(file, np.int64, "r+", shape=shape))
