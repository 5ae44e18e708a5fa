"""FedNova (Wang et al., 2020): a client that takes more local steps doesn't pull the model harder."""

from dataclasses import replace

import numpy as np

import kernelyard as ky

STEPS = "fednova:steps"


class ReportSteps(ky.ClientStage):
    def send(self, update, base, terms):
        if update.step_size is None:
            raise ky.KernelyardError("FedNova needs Update(step_size=...), the sum of the local rates")
        return replace(update, model={**update.model, STEPS: np.array(update.step_size, np.float64)})


class Normalised(ky.Accumulator):
    """Aggregates each change over its own steps, and multiplies the result by the mean of the steps."""

    def __init__(self, inner, parameters):
        self.inner = inner
        self.parameters = parameters
        self.weighted_steps = 0.0
        self.weight = 0.0

    def add(self, update, weight):
        tensors = dict(update)
        steps = tensors.pop(STEPS, np.empty(0))
        if steps.shape or not 0 <= steps < 1e30:
            raise ky.TensorError(f"tensor {STEPS!r} should be one number of at least 0")
        self.inner.add(self.scaled(tensors, 1 / steps if steps else 0), weight)
        self.weighted_steps += weight * float(steps)
        self.weight += weight

    def result(self):
        return self.scaled(self.inner.result(), self.weighted_steps / (self.weight or 1))

    def scaled(self, model, factor):
        return self.parameters.moved(factor * self.parameters.change(model), model)


class FedNova(ky.Stage):
    """Averages each client's change per unit of local progress."""

    works_with = ("refined", "stale")

    def plan(self):
        return {"measure_steps": True}  # the PyTorch adapter then gives each update its step_size

    def accumulator(self, inner):
        return Normalised(inner, self.context.parameters())


def register(container):
    container.corrections.register("fednova", FedNova, client=ReportSteps)
