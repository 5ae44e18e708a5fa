from collections.abc import Sequence

from ...tensors.model import Array
from .kernel import CollectingKernel


class Median(CollectingKernel):
    """The median of each coordinate (Yin et al., 2018)."""

    elementwise = True

    def reduce(self, updates: Sequence[Array], weights: Array) -> Array:
        from .loops import mean_of_middle

        return mean_of_middle(updates, cut=(len(updates) - 1) // 2)
