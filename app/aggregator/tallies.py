"""What a group holds of the open iteration's updates.

New updates are first taken, shard by shard, in a way that can be forgotten. They count only once
every shard has passed, so a refused one leaves no trace.
"""

import os
import tempfile
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import RegistrationError
from ..kernels.aggregation.kernel import CollectingKernel, StreamingKernel
from ..kernels.compiled import all_finite
from ..tensors.model import Array, Summed, read_only
from .groups import Group, Shard, Tensors

Updates = Sequence[Tensors]

_BATCH = 32  # bounds the packed copies of small tensors that are alive at once


class Tally:
    """Holds nothing, as for frozen tensors, but still checks the values."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.weights: list[float] = []

    def reserve(self, count: int) -> None:
        """Makes room for `count` more updates."""

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        """Takes a shard of each update. Returns False if a value is not finite."""
        return all(all_finite(shard.read(update)) for update in updates)

    def unsettled(self, count: int) -> bool:
        """Whether `count` updates that were taken need `settle` before they are accepted."""
        return False

    def settle(self, shard: Shard, updates: Updates, weights: Array) -> object:
        """Does the part of taking that can't be undone."""

    def accept(self, weights: Array) -> None:
        self.weights += weights.tolist()

    def export(self) -> dict[str, Array]:
        return {}

    def merge(self, sums: Summed, weight: float) -> None:
        self.weights.append(1.0)

    def clear(self) -> None:
        self.weights = []

    def close(self) -> None:
        self.clear()


class Sums(Tally):
    """Running sums for a streaming kernel.

    A pass over float64 sums moves more memory than an update does, so a few updates wait as copies
    and are folded together. Sums that hold nothing yet can be spoilt at no cost, so the first fold
    is its own check. Later ones are checked first, and folded when they are settled.
    """

    def __init__(self, group: Group, kernel: StreamingKernel) -> None:
        super().__init__(group)
        self.kernel = kernel
        # Filled, so that the first iteration doesn't wait for their pages.
        self._sums = {name: np.full(group.size, 0, dtype) for name, dtype in kernel.workspaces.items()}
        waiting = 7 if np.dtype(group.dtype).itemsize <= 2 else 3  # narrow copies are cheaper to keep
        self._rows = list(np.empty((waiting, group.size), group.dtype))
        self._folded = 0

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        if self._can_wait(len(updates)):
            free = self._rows[len(self.weights) - self._folded :]
            return all(map(shard.copy_if_finite, updates, free))
        if self._folded:
            return super().take(shard, updates, weights)
        return self.settle(shard, updates, weights)

    def unsettled(self, count: int) -> bool:
        return self._folded > 0 and not self._can_wait(count)

    def settle(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        sums = self._workspace(shard)
        if not self._folded:
            for array in sums.values():
                array[...] = 0
        waiting = self.weights[self._folded :]
        arrays = chain(map(shard.of, self._rows[: len(waiting)]), map(shard.read, updates))
        weights = np.concatenate([waiting, weights])
        folds = [
            self.kernel.fold(list(islice(arrays, _BATCH)), weights[start : start + _BATCH], sums)
            for start in range(0, len(weights), _BATCH)
        ]
        # Sums of finite values can overflow too. That is for the commit to find.
        return all(folds) or super().take(shard, updates, weights)

    def accept(self, weights: Array) -> None:
        waits = self._can_wait(len(weights))
        super().accept(weights)
        if not waits:
            self._folded = len(self.weights)

    def clear(self) -> None:
        super().clear()
        self._folded = 0

    def result(self, shard: Shard, total_weight: float) -> Any:
        """Returns a shard of the aggregate. Call it once for each shard, and then call `clear`."""
        self._fold_waiting(shard)
        return self.kernel.finish(self._workspace(shard), total_weight)

    def export(self) -> dict[str, Array]:
        """Returns a copy of the sums, by `slot/tensor`. Call `clear` afterwards."""
        for shard in self.group.shards:
            self._fold_waiting(shard)
        return {
            f"{slot}/{name}": a
            for slot, flat in self._sums.items()
            for name, a in self.group.split(flat.copy())
        }

    def merge(self, sums: Summed, weight: float) -> None:
        """Takes one update of `weight`, and adds the sums that it carries."""
        others = {slot: self.group.join(sums, f"{slot}/") for slot in self._sums if sums}
        for shard in self.group.shards:
            if not self._folded or self._folded < len(self.weights):
                self._fold_waiting(shard)
            if sums:
                other = {slot: shard.of(flat) for slot, flat in others.items()}
                self.kernel.merge(
                    other, sums.weight if self.kernel.weighted else sums.count, self._workspace(shard)
                )
        self.weights.append(weight if self.kernel.weighted else 1.0)
        self._folded = len(self.weights)

    def _fold_waiting(self, shard: Shard) -> None:
        self.settle(shard, [], np.empty(0))

    def _can_wait(self, count: int) -> bool:
        return len(self.weights) - self._folded + count <= len(self._rows)

    def _workspace(self, shard: Shard) -> dict[str, Array]:
        return {name: shard.of(flat) for name, flat in self._sums.items()}


class Copies(Tally):
    """Every update, for a collecting kernel. The first `in_memory` stay there, and the rest go to disk."""

    def __init__(self, group: Group, kernel: CollectingKernel, in_memory: int, folder: Path | None) -> None:
        super().__init__(group)
        self.kernel = kernel
        self._in_memory = in_memory
        self._folder = folder
        self._dtype = np.dtype(group.dtype)
        self._rows: list[Array] = []  # reused, as fresh pages cost more than the copy into them
        self._spill: IO[bytes] | None = None

    def reserve(self, count: int) -> None:
        wanted = len(self.weights) + count
        missing = min(wanted, self._in_memory) - len(self._rows)
        if missing > 0:
            self._rows += list(np.empty((missing, self.group.size), self._dtype))
        if wanted > self._in_memory and self._spill is None:
            self._spill = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        for row, update in enumerate(updates, len(self.weights)):
            if row < self._in_memory:
                if not shard.copy_if_finite(update, self._rows[row]):
                    return False
            elif all_finite(values := shard.read(update)):
                self._write(values, (row - self._in_memory) * self.group.size + shard.span.start)
            else:
                return False
        return True

    def updates(self, shard: Shard, chosen: Sequence[int]) -> list[Array]:
        rows = self._rows[: len(self.weights)]
        spilled = len(self.weights) - len(rows)
        if self._spill and spilled:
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
        data = values.reshape(-1).view(np.uint8).data
        offset = position * self._dtype.itemsize
        while data:
            written = os.pwrite(self._spill.fileno(), data, offset)
            data = data[written:]
            offset += written


def tallies_for(groups: list[Group], memory: int, spill_dir: Path | None) -> dict[Group, Tally]:
    """Returns a tally for each group. Those that keep copies share `memory` bytes."""
    collected = [group for group in groups if isinstance(group.aggregation, CollectingKernel)]
    update_bytes = sum(group.size * np.dtype(group.dtype).itemsize for group in collected)
    in_memory = memory // max(1, update_bytes)

    def tally(group: Group) -> Tally:
        match group.aggregation:
            case StreamingKernel() as kernel:
                return Sums(group, kernel)
            case CollectingKernel() as kernel:
                return Copies(group, kernel, in_memory, spill_dir)
            case None:
                return Tally(group)
        raise RegistrationError(f"{group.aggregation!r} is neither a StreamingKernel nor a CollectingKernel")

    return {group: tally(group) for group in groups}
