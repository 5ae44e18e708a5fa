"""Tensors that share kernels, laid end to end and cut into shards that fit a core's cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ...config.choices import Choice
from ...config.settings import Settings
from ..kernels.aggregation.kernel import AggregationKernel
from ..kernels.compiled import all_finite
from ..kernels.kernel import Kernel
from ..kernels.optimizers.kernel import OptimizerKernel, Skip
from ..tensors.model import Array, Model
from ..tensors.spec import TensorSpec
from .assignment import Lookup, Treatment

_SMALL = 1 << 13  # tensors under this are copied together, which costs less than a call for each
_PACK = 1 << 16


@dataclass(frozen=True, eq=False)
class Shard:
    """A span of a group: part of one tensor, or several small ones."""

    span: slice
    tensors: slice
    """Positions in an update's list of arrays."""
    part: slice | None
    shape: tuple[int, ...]

    def read(self, arrays: list[Array]) -> Array:
        """This shard of an update, contiguous."""
        if self.part is None:
            # For tiny tensors, this takes half the time of `np.concatenate`.
            joined = bytearray().join(map(np.ndarray.tobytes, arrays[self.tensors]))
            return np.frombuffer(joined, arrays[self.tensors.start].dtype)
        array: Array = arrays[self.tensors.start]
        if not array.flags.c_contiguous:
            array = arrays[self.tensors.start] = array.copy()
        return array.reshape(-1)[self.part] if len(self.shape) == 1 else array

    def copy_if_finite(self, arrays: list[Array], flat: Array) -> bool:
        """Copy this shard of an update into an array that covers the group. False if it is not finite."""
        return all_finite(self.read(arrays), copy_to=flat[self.span])

    def of(self, flat: Array) -> Array:
        """This shard of an array that covers the group."""
        return flat[self.span].reshape(self.shape)


@dataclass(eq=False)
class Group:
    """Tensors of one dtype and role, with the same choices and candidates."""

    assignment: Treatment
    aggregation: AggregationKernel | None
    optimizer: OptimizerKernel
    steps: int = 0
    """Optimizer steps that its tensors had taken when it was formed."""
    specs: list[TensorSpec] = field(default_factory=list)
    shards: list[Shard] = field(default_factory=list)
    size: int = 0

    @property
    def dtype(self) -> str:
        return self.assignment.spec.dtype

    @property
    def kernels(self) -> list[Kernel]:
        return [self.aggregation, self.optimizer] if self.aggregation else [self.optimizer]

    @property
    def elementwise(self) -> bool:
        return all(kernel.elementwise for kernel in self.kernels)

    def prefix(self, slot: str) -> str:
        """Optimizer state is stored as `kind/slot/tensor`, which doesn't depend on the grouping."""
        return f"{self.assignment.optimizer and self.assignment.optimizer.kind}/{slot}/"

    def join(self, tensors: Model, prefix: str = "") -> Array:
        """A flat copy of this group's tensors."""
        return np.concatenate([tensors[prefix + spec.name] for spec in self.specs], axis=None)

    def split(self, flat: Array) -> Iterator[tuple[str, Array]]:
        """Each tensor's name and view."""
        return ((name, flat[span].reshape(shape)) for name, span, shape in self._layout)

    @cached_property
    def _layout(self) -> list[tuple[str, slice, tuple[int, ...]]]:
        bounds = pairwise(accumulate((spec.size for spec in self.specs), initial=0))
        return [(spec.name, slice(*ends), spec.shape) for spec, ends in zip(self.specs, bounds, strict=True)]


def group_tensors(
    assignments: Sequence[Treatment],
    settings: Settings,
    aggregations: Lookup,
    optimizers: Lookup,
    stored: Model,
) -> list[Group]:
    """Look up each tensor's kernels, once. An update's arrays follow the order of the groups' specs.

    A tensor whose optimizer state is not all in `stored`, as after a change of optimizer, starts afresh.
    """

    def build(family: Lookup, choice: Choice, usual: Choice | None, spec: TensorSpec) -> Any:
        return family(choice.kind, spec, **({} if choice is usual else choice.options))

    groups: dict[object, Group] = {}
    for assignment in sorted(assignments, key=lambda a: (a.spec.size, a.spec.name)):
        spec, combine, move = assignment.spec, assignment.aggregation, assignment.optimizer
        group = Group(
            assignment,
            build(aggregations, combine, settings.aggregation, spec) if combine else None,
            build(optimizers, move, settings.optimizer, spec) if move else Skip(),
        )
        if stored and all(
            group.prefix(slot) + spec.name in stored for slot in ("steps", *group.optimizer.workspaces)
        ):
            group.steps = int(stored[group.prefix("steps") + spec.name])
        candidates = [(type(kernel), id(kernel.params_info)) for kernel in group.kernels]
        key = (
            (spec.dtype, spec.role, group.steps, id(combine), id(move), *candidates)
            if group.elementwise
            else spec.name
        )
        groups.setdefault(key, group).specs.append(spec)

    position = 0
    for group in groups.values():
        group.size = sum(spec.size for spec in group.specs)
        group.shards = list(_cut(group, position) if group.elementwise else _whole(group, position))
        position += len(group.specs)
    return list(groups.values())


def _whole(group: Group, position: int) -> Iterator[Shard]:
    if group.size:
        yield Shard(slice(0, group.size), slice(position, position + 1), slice(None), group.specs[0].shape)


def _cut(group: Group, position: int) -> Iterator[Shard]:
    """Shards for a group whose specs rise in size, and whose first is at `position`."""
    sizes, offset, index = [spec.size for spec in group.specs], 0, 0
    most = max(_PACK, min(kernel.shard_size for kernel in group.kernels))
    while index < len(sizes):
        first, size, index = index, sizes[index], index + 1
        while index < len(sizes) and sizes[index] < _SMALL and size + sizes[index] <= _PACK:
            size, index = size + sizes[index], index + 1
        tensors = slice(position + first, position + index)
        for start in range(0, size, most):
            stop = min(size, start + most)
            part = slice(start, stop) if index == first + 1 else None
            yield Shard(slice(offset + start, offset + stop), tensors, part, (stop - start,))
        offset += size
