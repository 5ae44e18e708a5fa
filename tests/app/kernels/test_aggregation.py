"""Each rule against NumPy, or against its paper written out in the plainest way."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy.stats import trim_mean

from kernelyard.app.kernels.compiled import convert

SEEDS = st.integers(0, 2**32)
TOLERANCE = {"float64": 1e-12, "float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3, "int32": 0}


@pytest.fixture(scope="module")
def aggregate(build):
    def aggregate(rule, stack, weights=None):
        """Each row is an update, cut into three tensors."""
        updates = [dict(zip("abc", np.array_split(row, 3), strict=True)) for row in stack]
        rounds = {"clients": len(stack), "quorum": len(stack)}
        aggregator = build(aggregation=rule, rounds=rounds).aggregator(updates[0])
        aggregator.add_all(zip(updates, np.arange(len(stack)) if weights is None else weights, strict=True))
        return np.concatenate(list(aggregator.commit().values())).astype("float64")

    return aggregate


def krum_order(stack, byzantine):
    distances = [
        sorted(((a - b) ** 2).sum() for j, b in enumerate(stack) if i != j) for i, a in enumerate(stack)
    ]
    return np.argsort([sum(row[: max(1, len(stack) - byzantine - 2)]) for row in distances], kind="stable")


@given(SEEDS, st.integers(1, 70), st.integers(1, 700), st.sampled_from(list(TOLERANCE)), st.floats(0, 0.49))
def test_coordinate_rules_agree_with_numpy(aggregate, seed, count, size, dtype, trim):
    rng = np.random.default_rng(seed)
    stack, weights = rng.normal(0, 100, (count, size)).astype(dtype), rng.random(count) + 0.01
    exact = stack.astype("float64")
    for rule, expected in [
        ("fedavg", np.average(exact, axis=0, weights=weights)),
        ("mean", exact.mean(axis=0)),
        ("median", np.median(exact, axis=0)),
        ({"kind": "trimmed_mean", "trim": trim}, trim_mean(exact, trim)),
    ]:
        expected = np.rint(expected) if dtype == "int32" else expected
        np.testing.assert_allclose(aggregate(rule, stack, weights), expected, TOLERANCE[dtype], atol=1e-7)


@given(SEEDS, st.integers(0, 4), st.integers(0, 9), st.integers(1, 3), st.integers(3, 2500))
def test_krum_follows_its_paper(aggregate, seed, byzantine, spare, keep, size):
    stack = np.random.default_rng(seed).normal(size=(2 * byzantine + 3 + spare, size))
    result = aggregate({"kind": "krum", "byzantine": byzantine, "keep": keep}, stack)
    np.testing.assert_allclose(result, stack[krum_order(stack, byzantine)[:keep]].mean(axis=0), atol=1e-12)


@given(SEEDS, st.integers(0, 3), st.integers(0, 6), st.integers(3, 300))
def test_bulyan_follows_its_paper(aggregate, seed, byzantine, spare, size):
    stack = np.random.default_rng(seed).normal(size=(4 * byzantine + 3 + spare, size))
    left, picked = list(stack), []
    while len(picked) < len(stack) - 2 * byzantine:
        picked.append(left.pop(krum_order(left, byzantine)[0]))
    nearest = np.argsort(np.abs(picked - np.median(picked, axis=0)), axis=0)[: len(picked) - 2 * byzantine]
    expected = np.take_along_axis(np.array(picked), nearest, axis=0).mean(axis=0)
    np.testing.assert_allclose(
        aggregate({"kind": "bulyan", "byzantine": byzantine}, stack), expected, atol=1e-12
    )


@pytest.mark.parametrize(("centre", "spread"), [(1e4, 1e-2), (0, 1e25)])
def test_krum_is_right_when_values_are_close_together_or_huge(aggregate, centre, spread):
    stack = np.random.default_rng(1).normal(centre, spread, (9, 5000)).astype("float32")
    best = krum_order(stack.astype("float64"), 1)[0]
    assert best != 0
    np.testing.assert_array_equal(aggregate("krum", stack), stack[best])


def test_krum_gives_one_verdict_over_all_dtypes(build):
    updates = [
        {"w": np.float32([w]), "n": np.array(n)} for w, n in [(0, 900), (0, 1), (1, 2), (2, 3), (90, 2)]
    ]
    aggregator = build(aggregation="krum").aggregator(updates[0])
    aggregator.add_all([(update, 1) for update in updates])
    assert aggregator.commit() == updates[2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_floats_convert_as_numpy_converts_them(dtype):
    halves = np.arange(1 << 16, dtype="uint16").view(dtype)
    with np.errstate(all="ignore"):
        wide = convert(halves, np.empty(len(halves), "float32"))
        np.testing.assert_array_equal(wide, halves.astype("float32"))
        finite = np.sort(wide[np.isfinite(wide)])
        ties = finite[1:] / 2 + finite[:-1] / 2
        values = np.concatenate(
            [finite, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), finite * 1.5]
        )
        narrowed = convert(values, np.empty(len(values), dtype))
        np.testing.assert_array_equal(narrowed.view("uint16"), values.astype(dtype).view("uint16"))


CHECKS = """
import numpy as np
from kernelyard.app.kernels.compiled import _all_finite, all_finite
print(*(all_finite(np.array([1, np.inf], dtype)) for dtype in ("float32", "float64")))
print(_all_finite.stats.cache_hits.total())
"""


@pytest.mark.slow
def test_compiled_code_is_cached_and_mixed_up_files_are_not_believed(shell, tmp_path):
    def check():
        return shell("python", "-c", CHECKS, NUMBA_CACHE_DIR="cache").stdout.split()

    assert [check(), check()] == [["False", "False", "0"], ["False", "False", "2"]]
    first, second = tmp_path.rglob("*_all_finite*.nbc")
    first.write_bytes(second.read_bytes())
    assert check() == ["False", "False", "1"]
