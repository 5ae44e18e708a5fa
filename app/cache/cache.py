"""Which rows are on the device, and the swaps that keep the right ones there."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..tensors.model import Array
from . import loops
from .devices.device import CacheDevice
from .index import Index
from .stores.store import Notes, RowStore


@dataclass
class Statistics:
    """A hit or a miss is one distinct id of one pull."""

    hits: int = 0
    misses: int = 0
    swaps_in: int = 0
    swaps_out: int = 0
    """Changed rows that were written back."""
    evictions: int = 0

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)


class Cache:
    """A row is kept longer the more often it is used. Whatever can fail is done before anything changes."""

    def __init__(
        self,
        device: CacheDevice,
        store: RowStore,
        capacity: int,
        width: int,
        create: Callable[[Array], Array],
    ) -> None:
        self.rows, self.statistics = device.allocate(capacity, width), Statistics()
        self._device, self._store, self._width, self._create = device, store, width, create
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._index, self._ids = Index(self._capacity), np.zeros(self._capacity, np.int64)
        self._stamps, self._uses = np.zeros(self._capacity, np.int64), np.zeros(self._capacity, np.uint8)
        self.changed = np.zeros(self._capacity, bool)
        self._hand = self._now = self._last_batch = 0
        self._pulled: tuple[Array | None, Array] = None, self._ids[:0]

    def admit(self, ids: Array, *, pull: bool = False, ahead: bool = False) -> tuple[Array, Array]:
        """Bring distinct ids in. Returns their slots, -1 for those that don't fit, and the rows of those.

        Rows that are fetched `ahead` leave the last batch's where they are.
        """
        if not (pull or ahead) and ids is self._pulled[0]:  # a push after its pull, with nothing between
            return self._pulled[1], self.load(ids[:0])
        self._now, self._pulled = self._now + 1, (None, ids[:0])
        self._last_batch = self._last_batch if ahead else self._now
        slots = self._index.find(ids)
        absent = np.flatnonzero(slots < 0)
        rows = self.load(ids[absent])
        loops.touch(slots, self._stamps, self._uses, self._now, int(pull))
        if len(absent):
            free = self._free(len(absent))
            entering = absent[: len(free)]
            self._device.scatter(self.rows, free, self._device.to_device(rows[: len(free)]))
            self._ids[free], slots[entering], rows = ids[entering], free, rows[len(free) :]
            self._index.put(ids[entering], free)
            self.statistics.swaps_in += len(free)
        if pull:
            self.statistics.hits += len(ids) - len(absent)
            self.statistics.misses += len(absent)
            self._pulled = (None if len(rows) else ids), slots
        return slots, rows

    def load(self, ids: Array) -> Array:
        """Rows from the store, or new ones."""
        rows = np.empty((len(ids), self._width), np.float32)
        if len(ids) and len(new := self._store.read(ids, rows)):
            rows[new] = self._create(ids[new])
        return rows

    def write_back(self, slots: Array, notes: Notes) -> None:
        if len(slots) or notes:
            rows = self._device.to_host(self._device.gather(self.rows, slots, self._width))
            self._store.write(self._ids[slots], rows, notes)
            self.changed[slots] = False
            self.statistics.swaps_out += len(slots)

    def _free(self, wanted: int) -> Array:
        """Up to `wanted` empty slots. Until the cache is full, the hand is at the first unused one."""
        used = self._index.count
        slots, hand = loops.sweep(
            self._stamps, self._uses, self._hand, self._last_batch or 1, self._now, wanted
        )
        victims = slots[self._capacity - used :]
        self.write_back(victims[self.changed[victims]], {})
        self._index.remove(self._ids[victims])
        self._hand = hand
        self.statistics.evictions += len(victims)
        return slots
