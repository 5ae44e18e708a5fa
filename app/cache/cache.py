"""Tracks which rows are on the device, and swaps them with the store."""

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
        self.rows = device.allocate(capacity, width)
        self.statistics = Statistics()
        self._device = device
        self._store = store
        self._capacity = capacity
        self._width = width
        self._create = create
        self.clear()

    def clear(self) -> None:
        """Forgets every row, without writing any back."""
        self._index = Index(self._capacity)
        self._ids = np.zeros(self._capacity, np.int64)
        self._stamps = np.zeros(self._capacity, np.int64)
        self._uses = np.zeros(self._capacity, np.uint8)
        self.changed = np.zeros(self._capacity, bool)
        self._hand = 0
        self._now = 0
        self._last_batch = 0
        self._pulled_ids: Array | None = None
        self._pulled_slots: Array = self._ids[:0]

    def admit(self, ids: Array, *, pull: bool = False, ahead: bool = False) -> tuple[Array, Array]:
        """Brings distinct ids in. It returns their slots, with -1 for those that don't fit, and those rows.

        Rows that are fetched `ahead` never evict the last batch's.
        """
        if not (pull or ahead) and ids is self._pulled_ids:  # a push after its pull, with nothing between
            return self._pulled_slots, self.load(ids[:0])
        self._pulled_ids = None
        self._now += 1
        if not ahead:
            self._last_batch = self._now
        slots = self._index.find(ids)
        absent = np.flatnonzero(slots < 0)
        rows = self.load(ids[absent])
        loops.touch(slots, self._stamps, self._uses, self._now, int(pull))
        if len(absent):
            free = self._free(len(absent))
            entering = absent[: len(free)]
            self._device.scatter(self.rows, free, self._device.to_device(rows[: len(free)]))
            self._ids[free] = ids[entering]
            self._index.put(ids[entering], free)
            self.statistics.swaps_in += len(free)
            slots[entering] = free
            rows = rows[len(free) :]
        if pull:
            self.statistics.hits += len(ids) - len(absent)
            self.statistics.misses += len(absent)
            if not len(rows):
                self._pulled_ids = ids
                self._pulled_slots = slots
        return slots, rows

    def load(self, ids: Array) -> Array:
        """Returns the ids' rows from the store, and creates those that it lacks."""
        rows = np.empty((len(ids), self._width), np.float32)
        if len(ids):
            new = self._store.read(ids, rows)
            if len(new):
                rows[new] = self._create(ids[new])
        return rows

    def write_back(self, slots: Array, notes: Notes) -> None:
        if len(slots) or notes:
            rows = self._device.to_host(self._device.gather(self.rows, slots, self._width))
            self._store.write(self._ids[slots], rows, notes)
            self.changed[slots] = False
            self.statistics.swaps_out += len(slots)

    def _free(self, wanted: int) -> Array:
        """Empties and returns up to `wanted` slots. Until the cache is full, the unused ones come first."""
        unused = self._capacity - self._index.count
        keep_from = max(self._last_batch, 1)
        slots, hand = loops.sweep(self._stamps, self._uses, self._hand, keep_from, self._now, wanted)
        victims = slots[unused:]
        self.write_back(victims[self.changed[victims]], {})
        self._index.remove(self._ids[victims])
        self._hand = hand
        self.statistics.evictions += len(victims)
        return slots
