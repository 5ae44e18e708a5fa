from collections.abc import Sequence

from ...tensors.model import Array
from .kernel import CollectingKernel
from .portable import Portable


class Median(Portable, CollectingKernel):
    """The median of each coordinate (Yin et al., 2018)."""

    def reduce(self, updates: Sequence[Array], weights: Array) -> Array:
        return self.loops.mean_of_middle(updates, cut=(len(updates) - 1) // 2)
