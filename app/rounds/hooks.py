"""The decisions that a host may take over, and their defaults."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...config.settings import Settings

if TYPE_CHECKING:
    from ..state.commit import Commit


@dataclass(frozen=True)
class Draw:
    """`count` places are free in `iteration`. `rng` is seeded by the job, the iteration and the attempt."""

    count: int
    iteration: int
    rng: random.Random


Clock = Callable[[], float]
Selection = Callable[[Sequence[str], Draw], Iterable[str]]
Planner = Callable[[int], Mapping[str, Any]]
OnCommit = Callable[["Commit"], object]


def select_at_random(candidates: Sequence[str], draw: Draw) -> list[str]:
    return draw.rng.sample(candidates, min(draw.count, len(candidates)))


def fixed_plan(settings: Settings) -> Planner:
    return lambda iteration: settings.job.plan


def ignore_commit(commit: "Commit") -> None:
    return None


class FakeClock:
    """Seconds that pass only when it is told so."""

    def __init__(self, now: float = 0.0) -> None:
        self.now = now

    def __call__(self) -> float:
        return self.now

    def advance(self, seconds: float) -> None:
        self.now += seconds
