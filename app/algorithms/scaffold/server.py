import numpy as np
from pydantic import Field

from ....config.options import Options as BaseOptions
from ...aggregator.accumulator import Accumulator
from ...errors import TensorError
from ...messages.commit import Record
from ...rounds.stage import Stage, Terms
from ...tensors.model import Model
from . import CONTROL, LOST


class Shifts(Accumulator):
    """Sums the shifts of the clients' variates, and passes the rest of each update on."""

    def __init__(self, inner: Accumulator, size: int) -> None:
        self._inner = inner
        self.total = np.zeros(size)
        self.any_lost = False

    def add(self, update: Model, weight: float) -> None:
        tensors = dict(update)
        shift = tensors.pop(CONTROL, np.empty(()))
        lost = tensors.pop(LOST, None)
        if lost is None or lost.shape:
            raise TensorError(f"tensor {LOST!r} should be one bool: upgrade the client")
        if shift.shape != self.total.shape or shift.dtype != np.float32 or not (np.abs(shift) < 1e30).all():
            raise TensorError(f"tensor {CONTROL!r} should hold {len(self.total)} finite float32 values")
        self._inner.add(tensors, weight)
        self.total += shift
        self.any_lost |= bool(lost)

    def result(self) -> Model:
        return self._inner.result()


class Scaffold(Stage):
    """Control variates (Karimireddy et al., 2020). Training adds `plan.correction` to its gradients."""

    class Options(BaseOptions):
        population: int | None = Field(None, ge=1)
        """How many clients there are in all. By default `simulation.population`, or else `rounds.clients`."""

    options: Options
    name = "scaffold"
    works_with = ("refined",)
    reasons = {  # noqa: RUF012
        "masked": "control variates are sent unmasked, and would give each update away",
        "gradients": "there is no local training to correct",
        "stale": "a stale client's control variate no longer fits the server's",
        "noised": "control variates are not noised",
    }

    def open(self, stored: Model) -> Model:
        zeros = np.zeros(self.context.parameters().size, np.float32)
        if np.shape(stored.get("control", ())) == zeros.shape:
            return {"since": np.array(0), **stored}
        return {"control": zeros, "since": np.array(self.context.commit.iteration)}

    def terms(self) -> Terms:
        return {"since": int(self.state["since"])}

    def outgoing(self, tensors: Model) -> Model:
        return {**tensors, CONTROL: self.state["control"]}

    def accumulator(self, inner: Accumulator) -> Shifts:
        return Shifts(inner, len(self.state["control"]))

    def next_state(self, accumulator: Shifts, record: Record) -> Model:
        """The server's variate must stay the mean of the clients'. If one has lost its own, all start again.

        So they do when there are more clients than it knew of, since one may be back under a new name.
        """
        known = self.context.counted
        population = max(self.options.population or self.context.settings.population, len(known))
        newcomers = [client for client in record.clients if client not in known]
        control = self.state["control"]
        if accumulator.any_lost or len(known) + len(newcomers) > population:
            return {"control": np.zeros_like(control), "since": np.array(record.iteration)}
        return {**self.state, "control": (control + accumulator.total / population).astype(np.float32)}
