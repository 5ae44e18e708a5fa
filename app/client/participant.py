"""A client's turn in an iteration, with no I/O: it yields requests and is sent their replies."""

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

from ...config.options import validate
from ..errors import Refusal, SettingsError, TaskError
from ..rounds.messages import Aggregate, Assignment, GetModel, PushMetrics, PushWeights, Request, UpdateModel
from ..tensors.model import Model, as_model, writable_copy
from .training import Evaluate, Evaluation, Plan, Train, Update

T = TypeVar("T")
R = TypeVar("R", bound=Request)
Steps = Generator[Request, Any, T]
"""Whoever drives these repeats a request while its reply is pending, and throws refusals in."""


class Participant:
    """Keeps its last update, so that an iteration that is tried again costs no more training."""

    def __init__(self, train: Train, evaluate: Evaluate | None = None) -> None:
        self._train, self.evaluate = train, evaluate
        self._trained: dict[tuple[str, int], UpdateModel] = {}

    def turn(self, assignment: Assignment) -> Steps[None]:
        """Train and report. If the job has moved on meanwhile, the turn just ends."""
        with _unless_moved_on():
            if update := (yield from self._update(assignment)):
                yield update

    def _update(self, assignment: Assignment) -> Steps[UpdateModel | None]:
        if (key := (assignment.job, assignment.iteration)) in self._trained:
            return self._trained[key]
        self._trained, plan = {}, plan_of(assignment)
        committed = yield GetModel()
        if committed.iteration + 1 != assignment.iteration:
            return None
        yield from evaluation(self.evaluate, committed.tensors, committed.iteration, plan)
        result = _trained(self._train, committed.tensors, plan)
        update = _request(UpdateModel, result, iteration=assignment.iteration, tensors=as_model(result.model))
        self._trained = {key: update}
        return update


def refinement(train: Train, aggregate: Aggregate) -> Steps[None]:
    """A worker's turn under the hybrid protocol."""
    result = _trained(train, aggregate.tensors, plan_of(aggregate))
    with _unless_moved_on():
        yield PushWeights(attempt=aggregate.attempt, tensors=as_model(result.model))


def _trained(train: Train, model: Model, plan: Plan) -> Update:
    """Arrays that came over the network are ours to give away. A commit's are read-only, and are copied."""
    result = train({name: a if a.flags.writeable else a.copy() for name, a in model.items()}, plan)
    if not isinstance(result, Update):
        raise TaskError(f"train should return kernelyard.Update(model, weight), not {type(result).__name__}")
    return result


def evaluation(evaluate: Evaluate | None, model: Model, iteration: int, plan: Plan) -> Steps[None]:
    """Evaluate a commit and report it."""
    if evaluate:
        result = evaluate(writable_copy(model), plan)
        result = Evaluation(result) if isinstance(result, Mapping) else result
        if not isinstance(result, Evaluation):
            raise TaskError(f"evaluate should return metrics by name, not {type(result).__name__}")
        with _unless_moved_on():
            if result.metrics:
                yield _request(PushMetrics, result, iteration=iteration)


@contextmanager
def _unless_moved_on() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.code not in ("late", "unselected", "repeated", "finished"):
            raise


def plan_of(assignment: Assignment) -> Plan:
    plan = Plan(deepcopy(assignment.plan), iteration=assignment.iteration)
    plan.gradients = assignment.gradients
    return plan


def finite_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Metrics as plain floats. JSON has no NaN or infinity, so those are left out."""
    try:
        return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}
    except (AttributeError, TypeError, ValueError) as error:
        raise TaskError(f"metrics should map names to numbers, not {metrics!r:.200}") from error


def _request(kind: type[R], result: Update | Evaluation, **fields: Any) -> R:
    try:
        return validate(kind, {"weight": result.weight, "metrics": finite_metrics(result.metrics), **fields})
    except SettingsError as error:
        raise TaskError(f"this {type(result).__name__} can't be sent: {error.problems[0]}") from None
