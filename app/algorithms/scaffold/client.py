import math
from dataclasses import replace
from numbers import Real

import numpy as np

from ...client.halves import ClientStage, Terms
from ...errors import TaskError
from ...messages.training import Plan, Update
from ...tensors.model import Array, Model, as_model
from . import CONTROL, LOST


class ControlVariate(ClientStage):
    """Follows the paper's option II. The client's own variate moves only once its update is in a commit."""

    part = "stages"

    def receive(self, tensors: dict[str, Array], plan: Plan, terms: Terms) -> dict[str, Array]:
        memory = self.memory
        counted = terms["counted"] or 0
        if memory.get("shift_at") == counted and "shift" in memory:
            memory["variate"] = memory.get("variate", 0) + memory["shift"]
            memory["variate_at"] = np.array(counted)
        memory.pop("shift", None)
        memory["shift_at"] = np.array(plan.iteration)
        if memory.get("variate_at", 0) <= terms["since"]:
            memory.pop("variate", None)
        self._lost = counted > max(terms["since"], memory.get("variate_at", 0))
        self._servers = tensors.pop(CONTROL)
        correction = self._servers - memory.get("variate", 0)
        plan["correction"] = self.parameters(tensors, terms).split(correction)
        return tensors

    def send(self, update: Update, base: Model, terms: Terms) -> Update:
        if not (isinstance(update.step_size, Real) and 0 <= float(update.step_size) < math.inf):
            raise TaskError(
                "SCAFFOLD needs Update(step_size=...): the sum of the learning rates of the local steps"
            )
        model = as_model(update.model)
        parameters = self.parameters(base, terms)
        change = parameters.change(model)
        shift = np.zeros_like(change)
        for span in parameters.spans.values():
            if update.step_size and change[span].any():  # a tensor that it has frozen tells of no gradient
                shift[span] = -change[span] / update.step_size - self._servers[span]
        self.memory["shift"] = shift.astype(np.float32)
        return replace(update, model=model | {CONTROL: self.memory["shift"], LOST: np.array(self._lost)})
