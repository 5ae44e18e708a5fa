import math
from collections.abc import Sequence

from pydantic import Field

from ....config.options import Options as BaseOptions
from ...tensors.model import Array
from .kernel import CollectingKernel
from .portable import Portable


class TrimmedMean(Portable, CollectingKernel):
    """The mean of each coordinate, without its extremes (Yin et al., 2018)."""

    class Options(BaseOptions):
        trim: float = Field(0.2, ge=0, lt=0.5)
        """Of n values, floor(trim * n) are cut from each end."""

    options: Options

    def reduce(self, updates: Sequence[Array], weights: Array) -> Array:
        return self.loops.mean_of_middle(updates, cut=math.floor(self.options.trim * len(updates)))
