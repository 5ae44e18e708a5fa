"""What a group holds of the open iteration's updates.

New updates are first taken, shard by shard, into space of their own. They count only once they
are accepted, so a refused one leaves no trace.
"""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from ..kernels.aggregation.kernel import CollectingKernel, StreamingKernel
from ..kernels.compiled import all_finite
from ..tensors.model import Array, read_only
from .groups import Group, Shard

Updates = Sequence[list[Array]]

_BATCH = 32  # bounds the packed copies of small tensors that are alive at once


class Tally:
    """Holds nothing, as for frozen tensors, but still checks the values."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.weights: list[float] = []

    def reserve(self, count: int) -> None:
        """Make room for `count` more updates."""

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        """False if a value is not finite."""
        return all(all_finite(shard.read(update)) for update in updates)

    def accept(self, weights: Array) -> None:
        self.weights += weights.tolist()

    def clear(self) -> None:
        self.weights = []

    def close(self) -> None:
        self.clear()


class Sums(Tally):
    """Running sums for a streaming kernel, in two copies that swap at each accepted batch."""

    def __init__(self, group: Group, kernel: StreamingKernel) -> None:
        super().__init__(group)
        self.kernel = kernel
        self._accepted, self._taken = (
            {name: np.empty(group.size, dtype) for name, dtype in kernel.workspaces.items()} for _ in "ab"
        )

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        workspace = {name: shard.of(flat) for name, flat in self._taken.items()}
        for name, array in workspace.items():
            array[...] = shard.of(self._accepted[name]) if self.weights else 0
        for start in range(0, len(updates), _BATCH):
            batch = [shard.read(update) for update in updates[start : start + _BATCH]]
            if not self.kernel.fold(batch, weights[start : start + _BATCH], workspace):
                return False
        return True

    def accept(self, weights: Array) -> None:
        super().accept(weights)
        self._accepted, self._taken = self._taken, self._accepted

    def result(self, shard: Shard, total_weight: float) -> Array:
        return self.kernel.finish({name: shard.of(a) for name, a in self._accepted.items()}, total_weight)


class Copies(Tally):
    """Every update, for a collecting kernel. The first `in_memory` stay there, and the rest go to disk."""

    def __init__(self, group: Group, kernel: CollectingKernel, in_memory: int, folder: Path | None) -> None:
        super().__init__(group)
        self.kernel = kernel
        self._in_memory, self._folder = in_memory, folder
        self._dtype = np.dtype(group.dtype)
        self._rows: list[Array] = []  # reused, as fresh pages cost more than the copy into them
        self._spill: IO[bytes] | None = None

    def reserve(self, count: int) -> None:
        wanted = len(self.weights) + count
        if (missing := min(wanted, self._in_memory) - len(self._rows)) > 0:
            self._rows += list(np.empty((missing, self.group.size), self._dtype))
        if wanted > self._in_memory and self._spill is None:
            self._spill = tempfile.TemporaryFile(dir=self._folder)

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        for row, update in enumerate(updates, len(self.weights)):
            values = shard.read(update)
            if not all_finite(values):
                return False
            if row < self._in_memory:
                shard.of(self._rows[row])[...] = values
            else:
                self._write(values, (row - self._in_memory) * self.group.size + shard.span.start)
        return True

    def updates(self, shard: Shard, chosen: Sequence[int]) -> list[Array]:
        rows = self._rows[: len(self.weights)]
        if self._spill and (spilled := len(self.weights) - len(rows)):
            # A mapping for each shard, so that its pages leave our memory with it.
            rows += list(
                np.asarray(np.memmap(self._spill, self._dtype, "r", shape=(spilled, self.group.size)))
            )
        return [read_only(shard.of(rows[index])) for index in chosen]

    def clear(self) -> None:
        super().clear()
        if self._spill:
            self._spill.close()
            self._spill = None

    def close(self) -> None:
        super().close()
        self._rows = []

    def _write(self, values: Array, position: int) -> None:
        assert self._spill
        data, offset = values.reshape(-1).view(np.uint8).data, position * self._dtype.itemsize
        while data:
            written = os.pwrite(self._spill.fileno(), data, offset)
            data, offset = data[written:], offset + written
