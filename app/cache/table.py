"""An embedding table."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...config.choices import Choice, StoreChoice
from ...config.settings import Settings
from ..errors import StateError, TensorError, UnknownKindError, suggest
from ..kernels.optimizers.rows import RowKernel
from ..tensors.files import read_specs
from ..tensors.model import Array
from ..tensors.spec import TensorSpec
from . import loops, transfer
from .batches import checked_gradients, checked_ids
from .cache import Cache, Statistics
from .devices.device import CacheDevice
from .index import SALT
from .initializers import Initializer
from .stores.store import RowStore
from .stores.write_behind import WriteBehind

ROW_FORMAT = 1

_LARGEST_GRADIENT = np.float32(1e15)  # squares of these can add up for a long time in float32
_RECEIPTS = 64


class Table:
    """Rows of float32 by int64 id. It opens when it is entered or first used, and is safe under threads."""

    def __init__(
        self,
        name: str,
        state_dir: Path | None = None,
        *,
        settings: Settings,
        device: CacheDevice,
        optimizer_kernels: Callable[..., RowKernel],
        initializers: Callable[..., Initializer],
        row_stores: Callable[..., RowStore],
    ) -> None:
        if name not in settings.tables:
            raise UnknownKindError(f"the settings have no table {name!r}. {suggest(name, settings.tables)}")
        self.name, self.settings, self.dim = name, settings.tables[name], settings.tables[name].dim
        self._device, self._state_dir = device, state_dir or settings.job.state_dir
        chosen, spec = (
            self.settings,
            TensorSpec("float32", (self.dim,), name, device=device.name, layout="rows"),
        )
        self._kernel = optimizer_kernels(chosen.optimizer.kind, spec, options=chosen.optimizer)
        self._initializer = initializers(chosen.init.kind, options=chosen.init)
        choice = chosen.store or StoreChoice(kind="disk" if self._state_dir else "memory")
        store = row_stores(choice.kind, options=choice)
        self._store = WriteBehind(store, max(chosen.capacity // 8, 1024)) if store.slow else store
        self._columns = self._kernel.columns(self.dim)
        self._width = max(span.stop for span in self._columns.values())
        self._key = int.from_bytes(hashlib.sha256(f"{settings.job.seed}/{name}".encode()).digest()[:7])
        self._identity = {
            "format": ROW_FORMAT,
            "dim": self.dim,
            "optimizer": [chosen.optimizer.kind, *self._columns],
            "init": _described(chosen.init, self._initializer),
            "seed": [settings.job.seed, name],
        }
        self._lock, self._helper = threading.RLock(), ThreadPoolExecutor(1, "kernelyard-prefetch")
        self._cache: Cache | None = None
        self._notes: dict[str, bytes] = {}
        self._last_batch: tuple[Array, ...] = ()
        self._sums, self._closed = np.empty((0, self.dim), np.float32), False

    def __enter__(self) -> Self:
        with self._opened():
            return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, flush: bool = True) -> None:
        """Flush, and let another writer in. If the flush fails the table stays open, with all its rows."""
        with self._lock:
            if self._cache and not self._closed:
                if flush:
                    self.flush()
                self._store.close()
            self._closed = True
        self._helper.shutdown(cancel_futures=True)

    @property
    def statistics(self) -> Statistics:
        return replace(self._cache.statistics) if self._cache else Statistics()

    def pull(self, ids: Any) -> Array:
        """A copy of each id's row, in the shape of `ids` plus `dim`."""
        ids = checked_ids(ids)
        with self._opened() as cache:
            unique, places = self._distinct(ids)
            slots, spare = cache.admit(unique, pull=True)
            rows = self._device.to_host(self._device.gather(cache.rows, slots.clip(0)[places], self.dim))
        if len(spare):
            outside = (slots < 0)[places]
            rows[outside] = spare[(np.cumsum(slots < 0) - 1)[places[outside]], : self.dim]
        return rows.reshape(*ids.shape, self.dim)

    def push(self, ids: Any, gradients: Any) -> None:
        """Sum the gradients of repeated ids, and take one optimizer step on each row."""
        ids, device = checked_ids(ids), self._device
        gradients = checked_gradients(gradients, (*ids.shape, self.dim))
        with self._opened() as cache:
            unique, places = self._distinct(ids)
            if len(self._sums) < len(unique):
                self._sums = np.empty((ids.size, self.dim), np.float32)
            sums = self._sums[: len(unique)]
            if not loops.sum_rows(gradients, places, sums, _LARGEST_GRADIENT):
                culprit = unique[np.argmin((np.abs(sums) < _LARGEST_GRADIENT).all(axis=1))]
                raise TensorError(f"the gradient of id {culprit} is not finite, or is above 1e15")
            self._store.make_room()
            slots, spare = cache.admit(unique)
            if len(spare):
                outside, block = slots < 0, device.to_device(spare)
                self._kernel.step_rows(block, np.arange(len(spare)), device.to_device(sums[outside]))
                self._store.write(unique[outside], device.to_host(block), {})
                slots, sums = slots[~outside], sums[~outside]
            cache.changed[slots] = True
            self._kernel.step_rows(cache.rows, slots, device.to_device(sums))

    def push_once(self, sender: str, receipt: str, ids: Any, gradients: Any, flush: bool) -> None:
        """Push, unless the receipt is among the sender's last few. Receipts are stored with the rows."""
        name = f"receipts:{hashlib.sha256(sender.encode()).hexdigest()}"
        with self._opened():
            receipts = json.loads(self._notes.get(name) or self._store.note(name) or b"[]")
            if receipt not in receipts:
                self.push(ids, gradients)
                self._notes[name] = json.dumps([receipt, *receipts][:_RECEIPTS]).encode()
            if flush:
                self.flush()

    def prefetch(self, ids: Any) -> Future[None]:
        """Start to bring in the rows of the next batch. A failure shows when that batch is pulled."""

        def fetch(ids: Array) -> None:
            with self._opened() as cache:
                cache.admit(loops.distinct(ids.reshape(-1), SALT)[0], ahead=True)

        with self._opened():
            return self._helper.submit(fetch, checked_ids(ids))

    def flush(self) -> None:
        """Once this returns, every change so far survives a kill."""
        with self._opened() as cache:
            cache.write_back(np.flatnonzero(cache.changed), self._notes)
            self._notes = {}
            self._store.flush()

    def export_to(self, path: str | PathLike[str], only_unsaved: bool = False) -> None:
        """Write every row that was ever changed to a safetensors file, by rising id, with its state.

        `only_unsaved` writes just those that the store has not taken, and works while it is down.
        """
        with self._opened() as cache:
            cache.write_back(np.flatnonzero(cache.changed), {})
            ids = self._store.unsaved() if only_unsaved else self._store.ids()
            transfer.export_rows(Path(path), np.sort(ids), self._columns, cache.load)

    def import_from(self, path: str | PathLike[str]) -> None:
        """Overwrite rows from a file with `weight`, and optionally `ids` and state. It is checked first."""
        with self._opened() as cache:
            if absent := set(self._kernel.kernel.holds_weight) - {
                spec.name for spec in read_specs(Path(path))
            }:
                kind = self.settings.optimizer.kind
                raise TensorError(
                    f"{kind} works out weights from its state, and {path} has no {', '.join(absent)}"
                )
            for _ in transfer.read_rows(Path(path), self._columns):
                pass
            self.flush()
            cache.clear()
            for ids, rows in transfer.read_rows(Path(path), self._columns):
                self._store.write(ids, rows, {})
                self._store.flush()

    @contextmanager
    def _opened(self) -> Iterator[Cache]:
        with self._lock:
            if self._closed:
                raise StateError(f"the table {self.name} is closed")
            self._cache = self._cache or self._open()
            yield self._cache

    def _open(self) -> Cache:
        probe = self._device.to_device(np.zeros((1, self._width), np.float32))
        self._kernel.step_rows(
            probe, np.arange(1), self._device.to_device(np.zeros((1, self.dim), np.float32))
        )
        if not np.isfinite(self._device.to_host(probe)).all():
            raise StateError(
                f"{self.settings.optimizer} would make NaN of a zero gradient. Give it an eps above 0"
            )
        with ExitStack() as undo:
            self._store.open(self.name, self._width, self._state_dir)
            undo.callback(self._store.close)
            stored = json.loads(self._store.note("identity") or b"{}")
            for what in (what for what in stored if stored[what] != self._identity.get(what)):
                raise StateError(
                    f"the store of table {self.name} was made with {what} {stored[what]}, "
                    f"not {self._identity.get(what)}. Give the table those settings, or another store"
                )
            try:
                cache = Cache(self._device, self._store, self.settings.capacity, self._width, self._create)
            except MemoryError as error:
                raise StateError(f"the capacity of table {self.name} is too large: {error}") from None
            if not stored:
                cache.write_back(np.empty(0, np.int64), {"identity": json.dumps(self._identity).encode()})
                self._store.flush()
            undo.pop_all()
        return cache

    def _create(self, ids: Array) -> Array:
        rows = np.zeros((len(ids), self._width), np.float32)
        self._initializer.fill(self._key, ids, rows[:, : self.dim])
        return rows

    def _distinct(self, ids: Array) -> tuple[Array, ...]:
        """A push usually has the ids of the pull before it."""
        if not (self._last_batch and np.array_equal(self._last_batch[0], ids)):
            self._last_batch = ids, *loops.distinct(ids.reshape(-1), SALT)
        return self._last_batch[1:]


def _described(choice: Choice, product: Any) -> list[Any]:
    return [choice.kind, product.options and product.options.model_dump(mode="json")]
