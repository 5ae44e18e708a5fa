"""A plugin package. Once it is installed, `aggregation: midrange` works in any job."""

import numpy as np
from pydantic import Field

import kernelyard as ky


class Midrange(ky.CollectingKernel):
    """Halfway between a low and a high quantile of each coordinate."""

    class Options(ky.Options):
        quantile: float = Field(0.25, ge=0, le=0.5)

    elementwise = True

    def reduce(self, updates, weights):
        quantiles = [self.options.quantile, 1 - self.options.quantile]
        return np.quantile(np.array(updates, np.float64), quantiles, axis=0).mean(axis=0)


def register(container):
    container.aggregation_kernels.register("midrange", Midrange)
