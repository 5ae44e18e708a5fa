"""One version of the model, with the optimizer state that goes with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import CommitError, RegistrationError
from ..kernels.compiled import all_finite, convert
from ..kernels.optimizers.kernel import Skip
from ..tensors.model import Array, Model, read_only
from .groups import Group, Shard


@dataclass(frozen=True)
class Part:
    """A group's weights and optimizer state, flat. Once filled, it never changes."""

    group: Group
    weights: Array
    state: Mapping[str, Array]
    steps: int

    @classmethod
    def load(cls, group: Group, model: Model, stored: Model) -> "Part":
        state = {
            slot: group.join(stored, group.prefix(slot)) if group.steps else np.zeros(group.size, dtype)
            for slot, dtype in group.optimizer.workspaces.items()
        }
        return cls(group, group.join(model), state, group.steps)

    def successor(self) -> "Part":
        """Space for the next version, which `advance` fills."""
        state = {slot: np.empty_like(array) for slot, array in self.state.items()}
        return Part(self.group, np.empty_like(self.weights), state, self.steps + 1)

    def unoptimized(self) -> "Part":
        """Space for the aggregate itself."""
        return Part(replace(self.group, optimizer=Skip()), np.empty_like(self.weights), {}, 0)

    def advance(self, old: "Part", shard: Shard, aggregate: Array, is_gradient: bool) -> None:
        optimizer, weight = self.group.optimizer, shard.of(self.weights)
        state = {slot: shard.of(array) for slot, array in self.state.items()}
        if np.shape(aggregate) != weight.shape:
            choice = self.group.assignment.aggregation
            raise RegistrationError(
                f"{choice} gave shape {np.shape(aggregate)} for updates of shape {weight.shape}"
            )
        with np.errstate(all="ignore"):
            if not isinstance(optimizer, Skip):
                weight[...] = shard.of(old.weights)
                for slot, array in state.items():
                    array[...] = shard.of(old.state[slot])
                gradient = np.empty(weight.shape, np.promote_types(weight.dtype, np.float32))
                aggregate = (
                    convert(aggregate, gradient)
                    if is_gradient
                    else np.subtract(convert(weight, gradient), aggregate, out=gradient)
                )
            optimizer.step(weight, aggregate, state, self.steps)
        if not all(map(all_finite, [weight, *state.values()])):
            raise CommitError(f"tensor {self._culprit(shard)!r} overflows {self.group.dtype} in this commit")

    def _culprit(self, shard: Shard) -> str:
        bad = np.zeros(self.group.size, bool)
        for flat in (self.weights, *self.state.values()):
            bad[shard.span] |= ~np.isfinite(flat[shard.span])
        return next(name for name, flags in self.group.split(bad) if flags.any())


class Version:
    """An immutable model and optimizer state."""

    def __init__(self, parts: Sequence[Part], names: Sequence[str]) -> None:
        self.parts = parts
        self._tensors = dict.fromkeys(names, np.empty(0))
        for part in parts:
            self._tensors.update(part.group.split(read_only(part.weights)))

    @property
    def model(self) -> dict[str, Array]:
        return dict(self._tensors)

    @property
    def state(self) -> dict[str, Array]:
        """The optimizer's step counts and slots, by name."""
        stored: dict[str, Array] = {}
        for part in self.parts:
            group = part.group
            if not isinstance(group.optimizer, Skip):
                stored |= {group.prefix("steps") + spec.name: np.array(part.steps) for spec in group.specs}
            for slot, flat in part.state.items():
                stored |= {group.prefix(slot) + name: view for name, view in group.split(read_only(flat))}
        return stored
