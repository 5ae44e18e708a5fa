"""A job's stages, in the order in which they meet an update on the server."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from ...config.settings import Settings
from ..messages.requests import UpdateModel
from ..state.commit import Commit, Published
from ..tensors.model import Array, Model
from .stage import Onward, Stage

if TYPE_CHECKING:
    from ..rounds.attempt import Attempt
    from ..rounds.job import Job

Family = Callable[[str], Stage]


def chosen_stages(
    settings: Settings, compressions: Family, corrections: Family, mechanisms: Family
) -> "Pipeline":
    choices = (
        (compressions, settings.compression),
        (corrections, settings.correction),
        (mechanisms, settings.privacy),
    )
    return Pipeline([family(choice.kind) for family, choice in choices if choice])


class Pipeline:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages, self.withholds = stages, any(stage.withholds for stage in stages)
        self._package: tuple[Commit, Published] | None = None

    def open(self, job: "Job", stored: Model, iteration: int) -> None:
        for stage in self.stages:
            prefix = f"{stage.name}:"
            stage.open(
                job, {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}, iteration
            )

    @property
    def state(self) -> dict[str, Array]:
        return {f"{stage.name}:{key}": array for stage in self.stages for key, array in stage.state.items()}

    @property
    def exhausted(self) -> str | None:
        return next((stage.exhausted for stage in self.stages if stage.exhausted), None)

    def checkpoint(self) -> Callable[[], None]:
        saved = [(stage, stage.state) for stage in self.stages]

        def undo() -> None:
            for stage, state in saved:
                stage.state = state

        return undo

    def terms(self) -> dict[str, Any]:
        return {stage.name: terms for stage in self.stages if (terms := stage.terms()) is not None}

    def plan(self) -> dict[str, Any]:
        return {key: value for stage in self.stages for key, value in stage.plan().items()}

    def report(self) -> dict[str, Any]:
        return {key: value for stage in self.stages for key, value in stage.report().items()}

    def package(self, commit: Commit) -> Published:
        """What clients download to train on, made once for each commit."""
        if self._package is None or self._package[0] is not commit:
            tensors: Model = commit.model
            for stage in reversed(self.stages):
                tensors = stage.outgoing(tensors)
            self._package = commit, Published(tensors)
        return self._package[1]

    def count(self, attempt: "Attempt", update: UpdateModel, base: Model, last: Onward) -> UpdateModel:
        for stage in reversed(self.stages):
            last = partial(stage.count, attempt, base=base, onward=last)
        return last(update)

    def commit(self, attempt: "Attempt", last: Callable[[], None]) -> None:
        for stage in reversed(self.stages):
            last = partial(stage.commit, attempt, last)
        last()
