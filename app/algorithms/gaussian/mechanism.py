"""The clipping and the noise, which either half may apply."""

import math

import numpy as np

from ...errors import TensorError
from ...tensors.model import Array
from ...tensors.space import pieces


def clip(change: Array, bound: float) -> bool:
    """Scales a change, in place, to an L2 norm of at most `bound`. Returns True if it was within that."""
    norm = math.sqrt(np.einsum("i,i", change, change))  # with no BLAS threads
    if not math.isfinite(norm):
        raise TensorError("the update holds a value that is not finite, or is too large to measure")
    if norm > bound:
        change *= bound / norm
    return norm <= bound


def noise(deviation: float, size: int | None = None) -> Array:
    """Returns Gaussian noise from a generator that the operating system has just seeded."""
    return np.asarray(np.random.default_rng().normal(0, deviation, size))


def add_noise(vector: Array, deviation: float) -> None:
    for span in pieces(len(vector)):
        vector[span] += noise(deviation, span.stop - span.start)
