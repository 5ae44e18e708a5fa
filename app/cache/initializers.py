"""A new row's first values. They depend on the seed, the table and the id, and on nothing else."""

from abc import ABC, abstractmethod
from functools import cached_property
from statistics import NormalDist

import numpy as np
from pydantic import Field

from ...config.options import Configurable, Options as BaseOptions
from ..tensors.model import Array

_LEVELS = 1 << 16


class Initializer(Configurable, ABC):
    @abstractmethod
    def quantiles(self, chances: Array) -> Array:
        """The distribution's inverse CDF."""

    def fill(self, key: int, ids: Array, rows: Array) -> None:
        from .loops import draw

        draw(self._levels, key, ids, rows)

    @cached_property
    def _levels(self) -> Array:
        return self.quantiles((np.arange(_LEVELS) + 0.5) / _LEVELS).astype(np.float32)


class Zeros(Initializer):
    """All zero."""

    def quantiles(self, chances: Array) -> Array:
        return np.zeros_like(chances)


class Normal(Initializer):
    """Normally distributed."""

    class Options(BaseOptions):
        mean: float = 0.0
        std: float = Field(0.01, gt=0)

    options: Options

    def quantiles(self, chances: Array) -> Array:
        return np.array(list(map(NormalDist(self.options.mean, self.options.std).inv_cdf, chances.tolist())))


class Uniform(Initializer):
    """Evenly spread between two values."""

    class Options(BaseOptions):
        low: float = -0.05
        high: float = 0.05

    options: Options

    def quantiles(self, chances: Array) -> Array:
        return self.options.low + chances * (self.options.high - self.options.low)
