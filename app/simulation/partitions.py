"""Ways to share a data set among clients."""

import numpy as np

from ..tensors.model import Array


def dirichlet(labels: Array, clients: int, alpha: float, seed: int) -> list[Array]:
    """Each client's example indices. Every class is shared out in proportions drawn from Dirichlet(alpha)."""
    rng, owners = np.random.default_rng(seed), np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1] * len(members)
        owners[members] = np.searchsorted(ends, np.arange(len(members)) + 0.5)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=clients))[:-1])
