"""One version of the model, with the optimizer state that goes with it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import CommitError
from ..kernels.compiled import all_finite, convert
from ..kernels.optimizers.kernel import Skip
from ..tensors.model import Array, Model, read_only
from ..tensors.space import Space
from .aggregate import Aggregate
from .groups import Group, Shard
from .layout import Layout


@dataclass(frozen=True)
class Part:
    """A group's weights and optimizer state, flat. Once it is filled, it never changes."""

    group: Group
    weights: Array
    state: Mapping[str, Array]
    steps: int

    @classmethod
    def load(cls, group: Group, model: Model, stored: Model, space: Space) -> "Part":
        weights = group.join(model, "", space)
        state = {
            slot: group.join(stored, group.prefix(slot), space)
            if group.steps
            else space.zeros(group.size, dtype)
            for slot, dtype in group.optimizer.workspaces.items()
        }
        return cls(group, weights, state, group.steps)

    def successor(self, space: Space) -> "Part":
        """Returns room for the next version, which `fill` fills."""
        weights = space.empty(self.group.size, self.weights.dtype)
        state = {slot: space.empty(self.group.size, array.dtype) for slot, array in self.state.items()}
        return Part(self.group, weights, state, self.steps + 1)

    def fill(self, old: "Part", shard: Shard, aggregate: Any, is_gradient: bool) -> None:
        """Takes the optimizer's step from `old`, for one shard."""
        optimizer = self.group.optimizer
        weight = shard.of(self.weights)
        state = {slot: shard.of(array) for slot, array in self.state.items()}
        with np.errstate(all="ignore"):
            if not isinstance(optimizer, Skip):
                weight[...] = shard.of(old.weights)
                for slot, array in state.items():
                    array[...] = shard.of(old.state[slot])
                gradient = np.empty(weight.shape, np.promote_types(weight.dtype, np.float32))
                if is_gradient:
                    aggregate = convert(aggregate, gradient)
                else:
                    aggregate = np.subtract(convert(weight, gradient), aggregate, out=gradient)
            optimizer.step(weight, aggregate, state, self.steps)
        for array in weight, *state.values():
            if not all_finite(array):
                name = self.group.culprit(shard, ~np.isfinite(array))
                raise CommitError(f"tensor {name!r} overflows {self.group.dtype} in this commit")


class Version:
    """An immutable model and optimizer state."""

    def __init__(self, layout: Layout, parts: Mapping[Group, Part]) -> None:
        self._layout = layout
        self._parts = parts
        self._tensors = dict.fromkeys(layout.names, np.empty(0))
        for group, part in parts.items():
            self._tensors.update(group.split(read_only(part.weights)))

    @classmethod
    def load(cls, layout: Layout, model: Model, state: Model) -> "Version":
        return cls(layout, {group: Part.load(group, model, state, layout.space) for group in layout.groups})

    @property
    def model(self) -> dict[str, Array]:
        return dict(self._tensors)

    @property
    def frozen(self) -> dict[str, Array]:
        """The tensors that are the same in every version."""
        groups = (group for group in self._parts if not group.aggregation)
        return {spec.name: self._tensors[spec.name] for group in groups for spec in group.specs}

    @property
    def state(self) -> dict[str, Array]:
        """The optimizer's step counts and slots, by name."""
        stored: dict[str, Array] = {}
        for group, part in self._parts.items():
            if not isinstance(group.optimizer, Skip):
                stored |= {group.prefix("steps") + spec.name: np.array(part.steps) for spec in group.specs}
            for slot, flat in part.state.items():
                stored |= {group.prefix(slot) + name: view for name, view in group.split(read_only(flat))}
        return stored

    def step(self, aggregate: Model, is_gradient: bool) -> "Version":
        """Returns the version that an aggregate leads to. Raises a `CommitError` if that overflows."""
        old = self._parts
        new = {group: part.successor(self._layout.space) for group, part in old.items() if group.aggregation}
        fused = aggregate if isinstance(aggregate, Aggregate) else None
        tensors = [] if fused else self._layout.tensors(aggregate)

        def fill(group: Group, shard: Shard) -> None:
            values = fused.of_shard(group, shard) if fused else shard.read(tensors)
            new[group].fill(old[group], shard, values, is_gradient)

        self._layout.each_shard(fill, new, fused.count if fused else 1)
        return Version(self._layout, {**old, **new})
