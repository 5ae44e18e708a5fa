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
        o = self.options
        inflow = 1 - o.dampening if o.momentum and count > 1 else 1
        direct, carried = (o.lr, o.lr * o.momentum) if o.nesterov else (0, o.lr)
        return -1 if o.maximize else 1, o.weight_decay, o.momentum, inflow, direct, carried

    @staticmethod
    def rule(xp: Any, weight: Any, gradient: Any, state: Values, coefficients: Values) -> tuple[Any, Values]:
        sign, decay, momentum, inflow, direct, carried = coefficients
        gradient = sign * gradient + decay * weight
        velocity = momentum * state[0] + inflow * gradient
        return weight - (direct * gradient + carried * velocity), (velocity,)
