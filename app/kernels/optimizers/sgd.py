from typing import Any, Self

from pydantic import model_validator

from ....config.options import Options as BaseOptions
from .rule import NonNegative, RuleKernel, Values


class Sgd(RuleKernel):
    """Gradient descent with momentum, as torch.optim.SGD."""

    class Options(BaseOptions):
        lr: NonNegative
        """The learning rate. At 1, with no momentum, the aggregate becomes the model."""
        momentum: NonNegative = 0.0
        dampening: float = 0.0
        nesterov: bool = False
        weight_decay: NonNegative = 0.0
        maximize: bool = False

        @model_validator(mode="after")
        def _nesterov_has_momentum(self) -> Self:
            if self.nesterov and (self.dampening or not self.momentum):
                raise ValueError("nesterov needs a momentum above 0, and no dampening")
            return self

    options: Options
    slots = ("momentum_buffer",)

    @property
    def idle_slots(self) -> tuple[str, ...]:
        return () if self.options.momentum else self.slots

    @property
    def counts_steps(self) -> bool:
        return bool(self.options.momentum and self.options.dampening)

    def coefficients(self, count: int) -> tuple[float, ...]:
        options = self.options
        sign = -1 if options.maximize else 1
        inflow = 1 - options.dampening if options.momentum and count > 1 else 1
        gradient_rate = options.lr if options.nesterov else 0
        velocity_rate = options.lr * options.momentum if options.nesterov else options.lr
        return sign, options.weight_decay, options.momentum, inflow, gradient_rate, velocity_rate

    @staticmethod
    def rule(xp: Any, weight: Any, gradient: Any, state: Values, coefficients: Values) -> tuple[Any, Values]:
        sign, decay, momentum, inflow, gradient_rate, velocity_rate = coefficients
        gradient = sign * gradient + decay * weight
        velocity = momentum * state[0] + inflow * gradient
        return weight - (gradient_rate * gradient + velocity_rate * velocity), (velocity,)
