from typing import Any

from pydantic import Field

from ....config.options import Options as BaseOptions
from .rule import NonNegative, RuleKernel, Values


class Ftrl(RuleKernel):
    """FTRL-Proximal (McMahan et al., 2013). Its L1 term drives weights to exactly zero."""

    class Options(BaseOptions):
        lr: float = Field(0.1, gt=0)
        """The paper's alpha."""
        beta: float = Field(1.0, gt=0)
        l1: NonNegative = 0.0
        l2: NonNegative = 0.0

    options: Options
    slots = ("z", "n")
    holds_weight = slots

    @property
    def counts_steps(self) -> bool:
        return False

    def coefficients(self, count: int) -> tuple[float, ...]:
        return self.options.lr, self.options.beta, self.options.l1, self.options.l2

    @staticmethod
    def rule(xp: Any, weight: Any, gradient: Any, state: Values, coefficients: Values) -> tuple[Any, Values]:
        alpha, beta, l1, l2 = coefficients
        z, n = state
        squares = n + gradient * gradient
        z = z + gradient - (xp.sqrt(squares) - xp.sqrt(n)) / alpha * weight
        zero = z - z  # of z's type, since torch.maximum takes no plain number
        excess = xp.maximum(abs(z) - l1, zero)
        return -xp.sign(z) * excess / ((beta + xp.sqrt(squares)) / alpha + l2), (z, squares)
