"""Runs the task's own evaluation of each commit, away from any request."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import TaskError
from ..messages.commit import Commit
from ..messages.events import Committed, Started
from ..messages.metrics import Metric
from ..messages.task import Task, held_out_metrics
from ..rounds.observer import Observer

logger = logging.getLogger("kernelyard")


class HeldOutEvaluation(Observer):
    """A task whose first evaluation fails, as when its data is only at the sites, is not asked again.

    If it `picks_the_best`, it skips no commit: the job waits if it is far behind, and before it closes.
    """

    events = (Started, Committed)

    def __init__(
        self, task: Task, report: Callable[[Commit, Mapping[str, Metric]], None], picks_the_best: bool
    ) -> None:
        self.misses_nothing = picks_the_best
        self._task = task
        self._report = report
        self._has_worked = False

    def __call__(self, event: Any) -> None:
        if not self.events:
            return
        try:
            metrics = held_out_metrics(self._task, event.commit.model)
        except TaskError as error:
            if self._has_worked:
                raise
            logger.warning("the server goes on with no evaluation of its own, as %s", error)
            self.events = ()  # type: ignore[assignment]
            return
        self._has_worked = True
        self._report(event.commit, metrics)
