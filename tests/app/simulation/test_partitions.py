import numpy as np
import pytest
from hypothesis import given, strategies as st

import kernelyard as ky

WAYS = [(ky.iid, ()), (ky.dirichlet, (0.5,)), (ky.label_shards, (2,))]
LABELS = np.arange(6000) % 10


@pytest.mark.parametrize(("partition", "options"), WAYS)
@given(labels=st.lists(st.integers(-2, 5), max_size=40), clients=st.integers(1, 9), seed=st.integers(0, 99))
def test_every_example_goes_to_one_client_as_the_seed_decides(partition, options, labels, clients, seed):
    shares, again = (partition(labels, clients, *options, seed) for _ in "ab")
    assert len(shares) == clients
    assert sorted(np.concatenate(shares)) == list(range(len(labels)))
    assert all(map(np.array_equal, shares, again))


def test_each_way_has_its_skew():
    def counts(shares):
        return np.array([np.bincount(LABELS[share], minlength=10) for share in shares])

    assert counts(ky.iid(LABELS, 10, 0)).std() == pytest.approx(7, rel=0.25)
    assert (counts(ky.label_shards(LABELS, 10, 2, 0)) > 0).sum(axis=1).max() == 2
    shares = np.array([counts(ky.dirichlet(LABELS, 10, 0.5, seed)) for seed in range(30)]) / 600
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.1)


@pytest.mark.parametrize("arguments", [(LABELS, 0, 1), (LABELS, 2, -1), (np.eye(3), 2, 1), ([np.nan], 2, 1)])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ky.KernelyardError, match="should be"):
        ky.dirichlet(*arguments, seed=0)
