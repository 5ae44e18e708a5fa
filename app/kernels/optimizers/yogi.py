from typing import Any

from pydantic import Field

from ....config.options import Options as BaseOptions
from .rule import Decay, NonNegative, RuleKernel, Values


class Yogi(RuleKernel):
    """FedYogi (Reddi et al., 2021): no bias correction, and both moments start at zero."""

    class Options(BaseOptions):
        lr: NonNegative = 1e-2
        betas: tuple[Decay, Decay] = (0.9, 0.99)
        eps: float = Field(1e-3, gt=0)
        """The paper's tau."""

    options: Options
    slots = ("exp_avg", "exp_avg_sq")

    @property
    def counts_steps(self) -> bool:
        return False

    def coefficients(self, count: int) -> tuple[float, ...]:
        beta1, beta2 = self.options.betas
        return 1 - beta1, 1 - beta2, self.options.lr, self.options.eps

    @staticmethod
    def rule(xp: Any, weight: Any, gradient: Any, state: Values, coefficients: Values) -> tuple[Any, Values]:
        inflow1, inflow2, rate, eps = coefficients
        mean, square = state
        mean = mean + inflow1 * (gradient - mean)
        square = square - inflow2 * gradient * gradient * xp.sign(square - gradient * gradient)
        return weight - rate * mean / (xp.sqrt(square) + eps), (mean, square)
