"""Ways to keep clients with unlike data from drifting apart."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from ...config.options import Options as BaseOptions
from ..errors import TaskError, TensorError
from ..messages.requests import UpdateModel
from ..messages.training import Plan, Update
from ..tensors.changes import Flat
from ..tensors.model import Array, Model, as_model
from .stage import ClientStage, Onward, Stage, Terms, unusual_roles

if TYPE_CHECKING:
    from ...config.settings import Settings
    from ..rounds.attempt import Attempt
    from ..rounds.job import Job

_CONTROL, _LOST = "scaffold:control", "scaffold:lost"


class FedProx(Stage):
    """Puts `proximal_mu` in the plan: how hard training is to pull back to the model (Li et al., 2020)."""

    class Options(BaseOptions):
        mu: float = Field(0.01, ge=0)

    options: Options
    name = "fedprox"

    def plan(self) -> Terms:
        return {"proximal_mu": self.options.mu}


class Scaffold(Stage):
    """Control variates (Karimireddy et al., 2020). Training adds `plan.correction` to its gradients."""

    class Options(BaseOptions):
        population: int | None = Field(None, ge=1)
        """How many clients there are in all. By default `simulation.population`, or else `rounds.clients`."""

    options: Options
    name = "scaffold"
    protocols = {  # noqa: RUF012
        "secure": "control variates are sent unmasked, and would give each update away",
        "parameter_server": "there is no local training to correct",
        "buffered": "a stale client's control variate no longer fits the server's",
    }

    def problems(self, settings: "Settings") -> Iterator[str]:
        yield from super().problems(settings)
        if settings.privacy:
            yield "can't work with privacy: control variates are not noised"

    def open(self, job: "Job", stored: Model, iteration: int) -> None:
        self._roles = unusual_roles(job)
        self._population = self.options.population or job.settings.population
        zeros = np.zeros(Flat.of_parameters(job.aggregator.model, self._roles).size, np.float32)
        fits = np.shape(stored.get("control", ())) == zeros.shape
        state = {"since": np.array(0), **stored} if fits else {"control": zeros, "since": np.array(iteration)}
        super().open(job, state, iteration)

    def terms(self) -> Terms:
        return {"roles": self._roles, "since": int(self.state["since"])}

    def outgoing(self, tensors: Model) -> Model:
        return {**tensors, _CONTROL: self.state["control"]}

    def count(self, attempt: "Attempt", update: UpdateModel, base: Model, onward: Onward) -> UpdateModel:
        tensors = dict(update.tensors)
        shift, control = tensors.pop(_CONTROL, np.empty(())), self.state["control"]
        if (lost := tensors.pop(_LOST, None)) is None or lost.shape:
            raise TensorError(f"tensor {_LOST!r} should be one bool: upgrade the client")
        if (shift.shape, shift.dtype) != (control.shape, control.dtype) or not (np.abs(shift) < 1e30).all():
            raise TensorError(f"tensor {_CONTROL!r} should hold {len(control)} finite float32 values")
        counted = onward(update.model_copy(update={"tensors": tensors}))
        attempt.sums[self.name] = attempt.sums.get(self.name, 0.0) + shift.astype(np.float64)
        attempt.sums[_LOST] = attempt.sums.get(_LOST, 0) + bool(lost)
        return counted

    def commit(self, attempt: "Attempt", onward: Callable[[], None]) -> None:
        """Our variate must stay the mean of the clients'. If one has lost its own, all start again from zero.

        So they do when there are more clients than we knew of, since one may be back under a new name.
        """
        onward()
        known = self.job.counted.keys()
        population = max(self._population, len(known))
        newcomers = [client for client in attempt.reports.clients if client not in known]
        control = (self.state["control"] + attempt.sums[self.name] / population).astype(np.float32)
        if attempt.sums[_LOST] or len(known) + len(newcomers) > population:
            self.state = {"control": np.zeros_like(control), "since": np.array(attempt.iteration)}
        else:
            self.state = {**self.state, "control": control}


class ControlVariate(ClientStage):
    """The paper's option II. The client's own variate moves only once the update is in a commit."""

    def receive(self, tensors: dict[str, Array], plan: Plan, terms: Terms) -> dict[str, Array]:
        memory, counted, since = self.memory, terms["counted"] or 0, terms["since"]
        if memory.get("shift_at") == counted and "shift" in memory:
            memory["variate"] = memory.get("variate", 0) + memory["shift"]
            memory["variate_at"] = np.array(counted)
        memory.pop("shift", None)
        if memory.get("variate_at", 0) <= since:
            memory.pop("variate", None)
        self._lost = counted > max(since, memory.get("variate_at", 0))
        self._servers, memory["shift_at"] = tensors.pop(_CONTROL), np.array(plan.iteration)
        correction = self._servers - memory.get("variate", 0)
        plan["correction"] = Flat.of_parameters(tensors, terms["roles"]).split(correction)
        return tensors

    def send(self, update: Update, base: Model, terms: Terms) -> Update:
        if not (isinstance(update.step_size, Real) and 0 <= float(update.step_size) < math.inf):
            raise TaskError(
                "SCAFFOLD needs Update(step_size=...): the sum of the learning rates of the local steps"
            )
        change = Flat.of_parameters(base, terms["roles"]).change(model := as_model(update.model))
        shift = -change / update.step_size - self._servers if update.step_size else change * 0
        self.memory["shift"] = shift.astype(np.float32)
        return replace(update, model=model | {_CONTROL: self.memory["shift"], _LOST: np.array(self._lost)})
