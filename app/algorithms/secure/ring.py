"""Updates as integers modulo 2**64, in which masks cancel exactly."""

import numpy as np

from ...errors import TensorError
from ...tensors.changes import Flat
from ...tensors.model import Array, Model
from ...tensors.space import UNBOUNDED, Space, pieces


def layout_of(base: Model, space: Space) -> Flat:
    """A vector holds the change to every tensor, and then the weight."""
    return Flat(base, base, space)


def to_ring(change: Array, weight: float, precision: int, clients: int, space: Space = UNBOUNDED) -> Array:
    """Returns the weighted change and the weight in fixed point, unless a sum of `clients` could wrap."""
    largest = np.max([change.max(initial=1.0), -change.min(initial=0.0)]) * weight
    limit = 2.0 ** (62 - precision) / clients
    if not largest <= limit:
        raise TensorError(
            f"the update's weight times its change reaches {largest:g}, and {clients} clients can sum only "
            f"{limit:g} each. Lower the weights, or protocol.precision"
        )
    fixed = space.empty(len(change) + 1, np.int64)
    for span in pieces(len(change)):
        fixed[span] = np.rint(np.ldexp(change[span] * weight, precision))
    fixed[-1] = np.rint(np.ldexp(weight, precision))
    return fixed.view(np.uint64)


def from_ring(total: Array, precision: int) -> tuple[Array, float]:
    """Returns the sum of the weighted changes, in the memory of `total`, and the sum of the weights."""
    values = total.view(np.float64)
    for span in pieces(len(total)):
        values[span] = np.ldexp(total[span].view(np.int64).astype(np.float64), -precision)
    return values[:-1], float(values[-1])
