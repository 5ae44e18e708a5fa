"""Updates as integers modulo 2**64, in which masks cancel exactly."""

import numpy as np

from ...errors import TensorError
from ...tensors.changes import Flat
from ...tensors.model import Array, Model


def layout_of(base: Model) -> Flat:
    """A vector holds the change to every tensor, and then the weight."""
    return Flat(base, base)


def to_ring(change: Array, weight: float, precision: int, clients: int) -> Array:
    """Returns the weighted change and the weight in fixed point, unless a sum of `clients` could wrap."""
    values = np.append(change, 1.0) * weight
    largest = np.abs(values).max()
    limit = 2.0 ** (62 - precision) / clients
    if not largest <= limit:
        raise TensorError(
            f"the update's weight times its change reaches {largest:g}, and {clients} clients can sum only "
            f"{limit:g} each. Lower the weights, or protocol.precision"
        )
    fixed: Array = np.rint(np.ldexp(values, precision)).astype(np.int64)
    return fixed.view(np.uint64)


def from_ring(total: Array, precision: int) -> tuple[Array, float]:
    """Returns the sum of the weighted changes, and the sum of the weights."""
    values = np.ldexp(total.view(np.int64).astype(np.float64), -precision)
    return values[:-1], float(values[-1])
