"""A client's turn in an iteration, with no I/O: it yields requests and is sent their replies."""

import json
import math
from collections.abc import Generator, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ...config.options import validate
from ..errors import ProtocolError, SettingsError, TaskError, ignoring
from ..messages.requests import (
    Aggregate,
    Assignment,
    GetModel,
    GetPackage,
    PushMetrics,
    PushWeights,
    Request,
    UpdateModel,
)
from ..messages.training import Evaluate, Evaluation, Plan, Train, Training, Update
from ..privacy.gaussian import Privatiser
from ..stages.compression import Compressor
from ..stages.corrections import ControlVariate
from ..stages.stage import ClientStage
from ..tensors.model import Array, Model, Shapes, Summed, as_model, read_only, specs_of, writable_copy

if TYPE_CHECKING:
    from ..privacy.primitives import Identities

T = TypeVar("T")
R = TypeVar("R", bound=Request)
Steps = Generator[Request | Training, Any, T]
"""Whoever drives these runs each training, repeats a request while it is pending, and throws refusals in."""

STAGES: dict[str, type[ClientStage]] = {
    "compression": Compressor,
    "scaffold": ControlVariate,
    "privacy": Privatiser,
}
"""The client's half of each stage, in the order in which they meet a download."""


class Trained(NamedTuple):
    key: tuple[str, int]
    terms: Mapping[str, Any]
    """The stages' terms. Under others, as after a restart with more privacy, it must not be sent."""
    update: Update
    base: Model


class Participant:
    """Keeps its last update, so that an iteration that is tried again costs no more training.

    With a `protocol`, it takes part under no other. `memory` holds all that it needs in later iterations.
    """

    def __init__(
        self,
        train: Train,
        evaluate: Evaluate | None = None,
        protocol: str | None = None,
        identities: "Identities | None" = None,
        memory: dict[str, Array] | None = None,
    ) -> None:
        self._train, self._evaluate, self._identities = train, evaluate, identities
        self._protocol = protocol or (identities and "secure")
        self._memory = memory = {} if memory is None else memory
        self._stages = {name: stage(memory) for name, stage in STAGES.items()}
        self._trained: Trained | None = None
        self._unmasked: tuple[str, int] | None = None

    def turn(self, assignment: Assignment) -> Steps[None]:
        """Train and report. If the job has moved on meanwhile, the turn just ends."""
        key, terms = (assignment.job, assignment.iteration), assignment.terms
        agreed = "secure" in terms if self._protocol == "secure" else self._protocol == assignment.protocol
        if self._protocol and not agreed:
            raise ProtocolError(
                f"this client insists on protocol {self._protocol}, and the server asks for another"
            )
        if unknown := terms.keys() - {"secure", *STAGES}:
            raise ProtocolError(f"the server asks for {', '.join(unknown)}, which this client doesn't know")
        if key == self._unmasked:
            return
        with ignoring("late", "unselected", "finished"):
            if not (self._trained and self._trained[:2] == (key, _stage_terms(assignment))):
                self._trained = None  # so that two updates are never held at once
                self._trained = yield from self._update(assignment)
            if self._trained:
                yield from self._report(self._trained, assignment)

    def evaluation(self, model: Model, iteration: int, assignment: Assignment) -> Steps[None]:
        """Under differential privacy, metrics of the client's own data are withheld."""
        if "privacy" not in assignment.terms:
            yield from evaluation(self._evaluate, model, iteration, plan_of(assignment))

    def _update(self, assignment: Assignment) -> Steps[Trained | None]:
        stages = [(self._stages[name], assignment.terms[name]) for name in STAGES if name in assignment.terms]
        committed, plan = (yield GetPackage() if stages else GetModel()), plan_of(assignment)
        if committed.iteration + 1 != assignment.iteration:
            return None
        base = dict(committed.tensors)
        self._forget_unconcealed([terms for stage, terms in stages if stage.conceals(terms)])
        for stage, terms in stages:
            base = stage.receive(base, plan, terms | {"counted": assignment.counted})
        yield from self.evaluation(base, committed.iteration, assignment)
        if assignment.terms:  # they need the base afterwards
            base = {name: read_only(array.view()) for name, array in base.items()}
        update = yield Training(self._train, base, plan)
        _request(UpdateModel, update, iteration=0, tensors=None)  # checks its weight and metrics
        if assignment.terms:  # the server won't see these tensors, so they are checked here
            Shapes(specs_of(base)).checked(update.model)
        for stage, terms in reversed(stages):
            update = stage.send(update, base, terms)
        return Trained(
            (assignment.job, assignment.iteration),
            _stage_terms(assignment),
            update,
            base if assignment.terms else {},
        )

    def _forget_unconcealed(self, concealment: list[Any]) -> None:
        """What the stages remember from under other terms would be added to an update after its noise."""
        mark = np.frombuffer(json.dumps(concealment, sort_keys=True).encode(), np.uint8)
        if not concealment:
            self._memory.pop("concealed_by", None)
        elif not np.array_equal(self._memory.get("concealed_by", ()), mark):
            self._memory.clear()
            self._memory["concealed_by"] = mark

    def _report(self, trained: Trained, assignment: Assignment) -> Steps[None]:
        if terms := assignment.terms.get("secure"):
            from ..privacy.masking import masked_turn

            def sit_out() -> None:
                self._unmasked = trained.key

            yield from masked_turn(
                trained.update, trained.base, *trained.key, terms, self._identities, sit_out
            )
        else:
            tensors = trained.update.model
            tensors = tensors if isinstance(tensors, Summed) else as_model(tensors)
            with ignoring("repeated"):  # the first try got through, and only its reply was lost
                yield _request(UpdateModel, trained.update, iteration=assignment.iteration, tensors=tensors)


def _stage_terms(assignment: Assignment) -> dict[str, Any]:
    """A secure attempt's own terms change at each try, and leave the update as it is."""
    return {name: terms if name in STAGES else None for name, terms in assignment.terms.items()}


def refinement(train: Train, aggregate: Aggregate) -> Steps[None]:
    """A worker's turn under the hybrid protocol."""
    result = Training(train, aggregate.tensors, plan_of(aggregate)).run()
    with ignoring("late"):
        yield PushWeights(attempt=aggregate.attempt, tensors=as_model(result.model))


def evaluation(evaluate: Evaluate | None, model: Model, iteration: int, plan: Plan) -> Steps[None]:
    """Evaluate a commit and report it."""
    if evaluate:
        result = evaluate(writable_copy(model), plan)
        result = Evaluation(result) if isinstance(result, Mapping) else result
        if not isinstance(result, Evaluation):
            raise TaskError(f"evaluate should return metrics by name, not {type(result).__name__}")
        with ignoring("late", "repeated"):
            if result.metrics:
                yield _request(PushMetrics, result, iteration=iteration)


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
