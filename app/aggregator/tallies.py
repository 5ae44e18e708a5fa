"""What a group holds of the open iteration's updates.

New updates are first taken, shard by shard, in a way that can be forgotten. They count only once
every shard has passed, so a refused one leaves no trace.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any, Literal

import numpy as np

from ..errors import RegistrationError
from ..files import as_state_error
from ..kernels.aggregation.kernel import CollectingKernel, StreamingKernel
from ..kernels.compiled import all_finite
from ..tensors.model import Array, Summed, read_only
from ..tensors.space import Space
from .groups import Group, Shard, Tensors

Updates = Sequence[Tensors]

_SPILL = "keep the updates that are past compute.memory"
MAX_KEPT = 32
"""How many owned updates may wait to be folded."""
_BATCH = 32  # bounds the packed copies of small tensors that are alive at once


class Tally:
    """Holds nothing, as for frozen tensors, but still checks the values."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.weights: list[float] = []

    def reserve(self, count: int, owned: bool) -> None:
        """Gets ready to take `count` more updates. If they are `owned`, it may keep their arrays."""

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        """Takes a shard of each update. Returns False if a value is not finite."""
        return all(all_finite(shard.read(update)) for update in updates)

    @property
    def has_kept(self) -> bool:
        """Whether it holds on to the arrays of the last update."""
        return False

    @property
    def unsettled(self) -> bool:
        """Whether the updates that were taken need `settle` before they are accepted."""
        return False

    def settle(self, shard: Shard, updates: Updates, weights: Array) -> object:
        """Does the part of taking that can't be undone."""

    def accept(self, updates: Updates, weights: Array) -> None:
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

    A pass over float64 sums moves more memory than an update does, so updates wait and are folded together.
    Those that are owned wait as they are, and a few others as copies. If all can wait until the commit, the
    sums never exist but for one shard. Sums that hold nothing yet can be spoilt at no cost, so the first
    fold is its own check. Later ones are checked first, and folded when they are settled.
    """

    def __init__(self, group: Group, kernel: StreamingKernel, space: Space) -> None:
        super().__init__(group)
        self.kernel = kernel
        self._space = space
        self._sums: dict[str, Array] = {}
        self._rows: list[Array] = []  # reused, as fresh pages cost more than the copy into them
        self._max_copies = 7 if np.dtype(group.dtype).itemsize <= 2 else 3  # narrow ones are cheaper to keep
        self._waiting: list[Callable[[Shard], Array]] = []
        self._copies = 0
        self._folded = 0
        self._plan: Literal["keep", "copy", "fold"] = "fold"

    def warm_up(self) -> None:
        for name, dtype in self.kernel.workspaces.items():
            if (sums := self._space.in_memory(self.group.size, dtype)) is not None:
                sums.fill(0)
                self._sums[name] = sums
        rows = self._space.in_memory((self._max_copies, self.group.size), self.group.dtype)
        self._rows = [] if rows is None else list(rows)

    def reserve(self, count: int, owned: bool) -> None:
        if owned and self.group.has_large_tensors and len(self._waiting) + count <= MAX_KEPT:
            self._plan = "keep"
        elif len(self._waiting) + count <= self._max_copies:
            self._plan = "copy"
            while len(self._rows) < self._copies + count:
                self._rows.append(self._space.empty(self.group.size, self.group.dtype))
        else:
            self._plan = "fold"
            self._make_sums()

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        if self._plan == "copy":
            return all(map(shard.copy_if_finite, updates, self._rows[self._copies :]))
        if self._plan == "fold" and not self._folded:
            return self.settle(shard, updates, weights)
        return super().take(shard, updates, weights)

    @property
    def has_kept(self) -> bool:
        return self._plan == "keep"

    @property
    def unsettled(self) -> bool:
        return self._plan == "fold" and self._folded > 0

    def settle(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        sums = self._workspace(shard)
        if not self._folded:
            for array in sums.values():
                array[...] = 0
        # Sums of finite values can overflow too. That is for the commit to find.
        return self._fold(shard, updates, weights, sums) or super().take(shard, updates, weights)

    def accept(self, updates: Updates, weights: Array) -> None:
        super().accept(updates, weights)
        if self._plan == "fold":
            self._all_folded()
        elif self._plan == "keep":
            self._waiting += [partial(Shard.read, model=update) for update in updates]
        else:
            rows = self._rows[self._copies : self._copies + len(updates)]
            self._waiting += [partial(Shard.of, flat=row) for row in rows]
            self._copies += len(rows)

    def clear(self) -> None:
        super().clear()
        self._all_folded()

    def close(self) -> None:
        super().close()
        self._sums = {}
        self._rows = []

    def result(self, shard: Shard, total_weight: float) -> Any:
        """Returns a shard of the aggregate, and changes nothing."""
        return self.kernel.finish(self._sums_of_all(shard), total_weight)

    def export(self) -> dict[str, Array]:
        """Returns a copy of the sums, by `slot/tensor`."""
        group = self.group
        whole = {slot: self._space.empty(group.size, dtype) for slot, dtype in self.kernel.workspaces.items()}
        for shard in group.shards:
            for slot, sums in self._sums_of_all(shard).items():
                shard.of(whole[slot])[...] = sums
        return {f"{slot}/{name}": array for slot, flat in whole.items() for name, array in group.split(flat)}

    def merge(self, sums: Summed, weight: float) -> None:
        """Takes one update of `weight`, and adds the sums that it carries."""
        self._make_sums()
        others = {slot: self.group.join(sums, f"{slot}/", self._space) for slot in self._sums if sums}
        for shard in self.group.shards:
            if self._waiting or not self._folded:
                self.settle(shard, [], np.empty(0))
            if sums:
                other = {slot: shard.of(flat) for slot, flat in others.items()}
                self.kernel.merge(
                    other, sums.weight if self.kernel.weighted else sums.count, self._workspace(shard)
                )
        self.weights.append(weight if self.kernel.weighted else 1.0)
        self._all_folded()

    def _sums_of_all(self, shard: Shard) -> dict[str, Array]:
        if not self._folded:
            sums = {name: np.zeros(shard.shape, dtype) for name, dtype in self.kernel.workspaces.items()}
        elif self._waiting:
            sums = {name: array.copy() for name, array in self._workspace(shard).items()}
        else:
            return self._workspace(shard)
        self._fold(shard, [], np.empty(0), sums)
        return sums

    def _fold(self, shard: Shard, updates: Updates, weights: Array, sums: dict[str, Array]) -> bool:
        """Adds the waiting updates to the sums, and then these."""
        arrays = chain((read(shard) for read in self._waiting), map(shard.read, updates))
        weights = np.concatenate([self.weights[self._folded :], weights])
        folds = [
            self.kernel.fold(list(islice(arrays, _BATCH)), weights[start : start + _BATCH], sums)
            for start in range(0, len(weights), _BATCH)
        ]
        return all(folds)

    def _all_folded(self) -> None:
        self._folded = len(self.weights)
        self._waiting = []
        self._copies = 0

    def _make_sums(self) -> None:
        for name, dtype in self.kernel.workspaces.items():
            if name not in self._sums:
                self._sums[name] = self._space.empty(self.group.size, dtype)

    def _workspace(self, shard: Shard) -> dict[str, Array]:
        return {name: shard.of(flat) for name, flat in self._sums.items()}


class Copies(Tally):
    """Every update, for a collecting kernel. Those for which the space has no memory share one file."""

    def __init__(self, group: Group, kernel: CollectingKernel, space: Space) -> None:
        super().__init__(group)
        self.kernel = kernel
        self._space = space
        self._dtype = np.dtype(group.dtype)
        self._rows: list[Array] = []  # reused, as fresh pages cost more than the copy into them
        self._spill: IO[bytes] | None = None

    def reserve(self, count: int, owned: bool) -> None:
        missing = len(self.weights) + count - len(self._rows)
        while missing > 0 and self._spill is None:
            row = self._space.in_memory(self.group.size, self._dtype)
            if row is None:
                with as_state_error(_SPILL):
                    self._spill = self._space.new_file()
            else:
                self._rows.append(row)
                missing -= 1

    def take(self, shard: Shard, updates: Updates, weights: Array) -> bool:
        in_memory = len(self._rows)
        for row, update in enumerate(updates, len(self.weights)):
            if row < in_memory:
                if not shard.copy_if_finite(update, self._rows[row]):
                    return False
            elif all_finite(values := shard.read(update)):
                with as_state_error(_SPILL):
                    self._write(values, (row - in_memory) * self.group.size + shard.span.start)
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


def tally_for(group: Group, space: Space) -> Tally:
    match group.aggregation:
        case StreamingKernel() as kernel:
            return Sums(group, kernel, space)
        case CollectingKernel() as kernel:
            return Copies(group, kernel, space)
        case None:
            return Tally(group)
    raise RegistrationError(f"{group.aggregation!r} is neither a StreamingKernel nor a CollectingKernel")
