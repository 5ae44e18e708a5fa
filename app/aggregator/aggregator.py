"""Updates in, the next model out."""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...config.settings import Settings
from ..errors import CommitError, RegistrationError, StateError, TensorError
from ..kernels.aggregation.kernel import CollectingKernel, StreamingKernel
from ..kernels.compiled import all_finite
from ..pool import Pool
from ..rounds.protocols import Protocol
from ..tensors.model import Array, Model, Shapes, Summed, as_model, specs_of
from .assignment import Lookup, assign
from .groups import Group, Shard, group_tensors
from .tallies import Copies, Sums, Tally, Updates
from .version import Part, Version

_WORTH_THREADS = 1 << 18  # values; for fewer, waking a thread costs more than it saves


class Aggregator:
    """Combines updates with each tensor's aggregation kernel, and applies its optimizer kernel.

    It is safe under threads. It never keeps or changes the caller's arrays, and those that it
    returns are read-only.
    """

    def __init__(
        self,
        model: Model,
        *,
        settings: Settings,
        protocol: Protocol,
        aggregation_kernels: Lookup,
        optimizer_kernels: Lookup,
        pool: Pool,
        buffers: Iterable[str] = (),
        spill_dir: Path | None = None,
    ) -> None:
        model = as_model(model)
        if not model:
            raise TensorError("the model has no tensors")
        self.assignments = assign(specs_of(model), settings, buffers)
        self._shapes, self._size = Shapes(specs_of(model)), sum(array.size for array in model.values())
        self._group = partial(
            group_tensors, self.assignments, settings, aggregation_kernels, optimizer_kernels
        )
        self._tally = partial(_tallies, memory=settings.compute.memory, spill_dir=spill_dir)
        self._tallies: list[Tally] = []
        self._gradients, self._pool, self._lock = protocol.gradients, pool, threading.RLock()
        self._total_weight = 0.0
        self.restore(model, {})

    @property
    def model(self) -> dict[str, Array]:
        """The last commit."""
        return self.version.model

    @property
    def pending(self) -> int:
        """How many updates the next commit holds."""
        return len(self._tallies[0].weights)

    def add(self, update: Model, weight: float = 1.0) -> None:
        """Count an update, or raise a `TensorError` and leave no trace."""
        if isinstance(update, Summed):
            with self._lock:
                self._total_weight += (weight := _checked(weight))
                for tally in self._tallies:
                    tally.merge(update, weight)
        else:
            self.add_all([(update, weight)])

    @property
    def linear(self) -> bool:
        """Whether updates can be summed in parts, by several aggregators."""
        return all(getattr(group.aggregation, "linear", not group.aggregation) for group in self.groups)

    def sums(self) -> Summed:
        """If it is `linear`: use up the pending updates, and return their sums for another to `add`."""
        with self._lock:
            sums = Summed(item for tally in self._tallies for item in tally.export().items())
            sums.count, sums.weight = self.pending, self._total_weight
            self.discard()
            return sums

    def add_all(self, updates: Iterable[tuple[Model, float]]) -> None:
        """Count every update or none. It is faster than adding them one by one."""
        arrays, given = [], []
        for pair in updates:
            if not (isinstance(pair, tuple | list) and len(pair) == 2):
                raise TensorError(f"add_all takes (update, weight) pairs, not {type(pair).__name__}")
            arrays.append(self._arrays(pair[0]))
            given.append(_checked(pair[1]))
        with self._lock:
            count, total_weight = len(given), sum(given, self._total_weight)
            if total_weight == math.inf:
                raise TensorError("the weights are too large to sum")
            weights = {t: np.array(given if _is_weighted(t.group) else [1.0] * count) for t in self._tallies}

            def take(tally: Tally, shard: Shard) -> None:
                if not tally.take(shard, arrays, weights[tally]):
                    raise self._not_finite(shard, arrays)

            try:
                for tally in self._tallies:
                    tally.reserve(count)
                self._over_shards(take, self._tallies, count)
            except OSError as error:
                raise StateError(f"updates past compute.memory can't be kept on disk: {error}") from error
            if unsettled := [tally for tally in self._tallies if tally.unsettled(count)]:
                try:
                    self._over_shards(lambda t, shard: t.settle(shard, arrays, weights[t]), unsettled, count)
                except BaseException:  # as from Ctrl-C: half-folded sums must never be committed
                    self.discard()
                    raise
            for tally in self._tallies:
                tally.accept(weights[tally])
            self._total_weight = total_weight

    def commit(self, order: Sequence[int] | None = None, aggregate: Model | None = None) -> dict[str, Array]:
        """Make the pending updates, or else `aggregate`, into the next model.

        With too few of them, or no weight, they stay pending. If the result overflows they are
        dropped. Either way a `CommitError` is raised, and the model and optimizer are unchanged.
        Rules that choose among updates break ties by `order`, a permutation, or else by arrival.
        """
        with self._lock:
            if aggregate is None:
                self.version: Version = self._next(self._reducer(order), Part.successor)
            else:
                arrays = self._arrays(self.checked(aggregate))
                self.version = self._next(lambda tally, shard: shard.read(arrays), Part.successor)
            return self.model

    def aggregate(self, order: Sequence[int] | None = None) -> dict[str, Array]:
        """Use up the pending updates and return their aggregate, without committing it."""
        with self._lock:
            return self._next(self._reducer(order), Part.unoptimized).model

    def checked(self, model: Model) -> dict[str, Array]:
        """The model as arrays, or a `TensorError` if it doesn't fit or is not finite."""
        return self._shapes.checked(model, all_finite)

    def discard(self) -> None:
        """Forget the pending updates."""
        with self._lock:
            self._total_weight = 0.0
            for tally in self._tallies:
                tally.clear()

    def restore(self, model: Model, state: Model) -> None:
        """Go back to a stored `version.model` and `version.state`."""
        with self._lock:
            model = self.checked(model)
            self.discard()
            self.groups = self._group(state)
            places = {assignment.spec.name: place for place, assignment in enumerate(self.assignments)}
            self._order = [places[spec.name] for group in self.groups for spec in group.specs]
            self._tallies = self._tally(self.groups)
            parts = [Part.load(group, model, state) for group in self.groups]
            self.version = Version(parts, [a.spec.name for a in self.assignments])

    def close(self) -> None:
        """Release the threads and the stored updates now, and not when it is collected."""
        with self._lock:
            for tally in self._tallies:
                tally.close()
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _arrays(self, update: Model) -> list[Array]:
        """In the groups' order. They are checked in the model's, which is likelier to be that of memory."""
        return list(map(self._shapes.arrays(update).__getitem__, self._order))

    def _next(self, aggregate: Callable[[Any, Shard], Array], successor: Callable[[Part], Part]) -> Version:
        old = {part.group: part for part in self.version.parts}
        new = {group: successor(part) if group.aggregation else part for group, part in old.items()}

        def advance(tally: Tally, shard: Shard) -> None:
            new[tally.group].advance(old[tally.group], shard, aggregate(tally, shard), self._gradients)

        try:
            self._over_shards(advance, [t for t in self._tallies if t.group.aggregation], self.pending or 1)
        finally:
            self.discard()
        return Version(list(new.values()), [assignment.spec.name for assignment in self.assignments])

    def _reducer(self, order: Sequence[int] | None) -> Callable[[Any, Shard], Array]:
        """Check that there is enough to commit, judge the updates, and return how to reduce a shard."""
        count, total_weight = self.pending, self._total_weight
        if not count:
            raise CommitError("there are no updates to commit")
        for group in self.groups:
            if group.aggregation and count < (fewest := group.aggregation.fewest_updates):
                raise CommitError(f"{group.assignment.aggregation} needs {fewest} updates, and has {count}")
            if _is_weighted(group) and not total_weight:
                raise CommitError("the updates have a total weight of zero")
        chosen = self._judge(order or range(count))

        def aggregate(tally: Sums | Copies, shard: Shard) -> Any:
            if isinstance(tally, Sums):
                return tally.result(shard, total_weight if tally.kernel.weighted else count)
            rows = chosen.get(tally, range(count))
            return tally.kernel.reduce(tally.updates(shard, rows), np.take(tally.weights, rows))

        return aggregate

    def _judge(self, order: Sequence[int]) -> dict[Tally, Sequence[int]]:
        """All the tensors under one choice of rule share one verdict."""
        panels: dict[int, list[Copies]] = {}
        for tally in self._tallies:
            if isinstance(tally, Copies) and tally.kernel.judges and tally.group.size:
                panels.setdefault(id(tally.group.assignment.aggregation), []).append(tally)
        chosen: dict[Tally, Sequence[int]] = {}
        for panel in panels.values():
            work = [(tally, shard) for tally in panel for shard in tally.group.shards]
            evidence: Any = 0
            for start in range(0, len(work), batch := 8 * self._pool.threads):  # bounds the matrices held
                measures = self._pool.map(
                    lambda job: job[0].kernel.measure(job[0].updates(job[1], order)),
                    work[start : start + batch],
                )
                evidence = sum(measures, evidence)
            chosen |= dict.fromkeys(panel, tuple(order[place] for place in panel[0].kernel.choose(evidence)))
        return chosen

    def _over_shards(
        self, work: Callable[[Tally, Shard], object], tallies: list[Tally], updates: int
    ) -> None:
        jobs = [(tally, shard) for tally in tallies for shard in reversed(tally.group.shards)]
        if self._size * updates < _WORTH_THREADS:
            for job in jobs:
                work(*job)
        else:
            self._pool.map(lambda job: work(*job), jobs)

    def _not_finite(self, shard: Shard, updates: Updates) -> TensorError:
        names = [spec.name for group in self.groups for spec in group.specs][shard.tensors]
        number, name = next(
            (number, name)
            for number, update in enumerate(updates, 1)
            for name, array in zip(names, update[shard.tensors], strict=True)
            if not all_finite(array)
        )
        which = f" of update {number}" if len(updates) > 1 else ""
        return TensorError(f"tensor {name!r}{which} holds a value that is not finite")


def _checked(weight: Any) -> float:
    weight = weight.item() if getattr(weight, "shape", None) == () else weight
    if not isinstance(weight, int | float) or not 0 <= weight <= sys.float_info.max:
        raise TensorError(f"a weight should be a finite number of at least 0, not {weight!r:.60}")
    return float(weight)


def _is_weighted(group: Group) -> bool:
    return bool(group.aggregation and group.aggregation.weighted)


def _tallies(groups: list[Group], memory: int, spill_dir: Path | None) -> list[Tally]:
    collected = [group for group in groups if isinstance(group.aggregation, CollectingKernel)]
    in_memory = memory // max(1, sum(group.size * np.dtype(group.dtype).itemsize for group in collected))

    def tally(group: Group) -> Tally:
        match group.aggregation:
            case StreamingKernel() as kernel:
                return Sums(group, kernel)
            case CollectingKernel() as kernel:
                return Copies(group, kernel, in_memory, spill_dir)
            case None:
                return Tally(group)
        raise RegistrationError(f"{group.aggregation!r} is neither a StreamingKernel nor a CollectingKernel")

    return [tally(group) for group in groups]
