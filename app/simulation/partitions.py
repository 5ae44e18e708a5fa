"""Ways to share a data set among clients. Each gives every client's example indices."""

import numpy as np
from numpy.typing import ArrayLike

from ..errors import TaskError
from ..tensors.model import Array


def iid(labels: ArrayLike, clients: int, seed: int) -> list[Array]:
    """Returns equal shares, drawn at random."""
    return np.array_split(np.random.default_rng(seed).permutation(len(_checked(labels, clients))), clients)


def dirichlet(labels: ArrayLike, clients: int, alpha: float, seed: int) -> list[Array]:
    """Every class is shared out in proportions drawn from Dirichlet(alpha). A share may be empty."""
    labels = _checked(labels, clients, alpha=alpha)
    rng = np.random.default_rng(seed)
    owners = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1] * len(members)
        owners[members] = np.searchsorted(ends, np.arange(len(members)) + 0.5)
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=clients))[:-1])


def label_shards(labels: ArrayLike, clients: int, shards: int, seed: int) -> list[Array]:
    """The examples are sorted by label and cut up, and each client draws `shards` of the pieces."""
    labels = _checked(labels, clients, shards=shards)
    rng = np.random.default_rng(seed)
    pieces = np.array_split(np.lexsort((rng.random(len(labels)), labels)), clients * shards)
    hands = rng.permutation(len(pieces)).reshape(clients, shards)
    return [np.concatenate([pieces[piece] for piece in hand]) for hand in hands]


def _checked(labels: ArrayLike, clients: int, **others: float) -> Array:
    for name, value in {"clients": clients, **others}.items():
        if not 0 < value < np.inf:
            raise TaskError(f"{name} should be above 0, not {value}")
    labels = np.asarray(labels)
    if labels.ndim != 1 or (labels != labels).any():
        raise TaskError(
            f"there should be one label for each example, and no NaN. These have shape {labels.shape}"
        )
    return labels
