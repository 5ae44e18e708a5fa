from pydantic import Field

from ....config.options import Options as BaseOptions
from ...rounds.stage import Stage, Terms


class FedProx(Stage):
    """Puts `proximal_mu` in the plan: how hard training is to pull back to the model (Li et al., 2020)."""

    class Options(BaseOptions):
        mu: float = Field(0.01, ge=0)

    options: Options
    works_with = ("*",)  # it touches no update
    extra_bytes = 0

    def plan(self) -> Terms:
        return {"proximal_mu": self.options.mu}
