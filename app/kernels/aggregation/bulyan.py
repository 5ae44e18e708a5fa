from collections.abc import Sequence

import numpy as np

from ...tensors.model import Array
from .krum import ByDistance


class Bulyan(ByDistance):
    """Picks n - 2f updates by Krum, then averages values near their median (El Mhamdi et al., 2018)."""

    @property
    def fewest_updates(self) -> int:
        return 4 * self.options.byzantine + 3

    def choose(self, evidence: Array) -> Sequence[int]:
        left = list(range(len(evidence)))
        chosen = []
        while len(left) > 2 * self.options.byzantine:
            scores = self.scores(evidence[np.ix_(left, left)])
            chosen.append(left.pop(np.argmin(scores)))
        return chosen

    def reduce(self, updates: Sequence[Array], weights: Array) -> Array:
        return self.loops.mean_near_median(updates, count=len(updates) - 2 * self.options.byzantine)
