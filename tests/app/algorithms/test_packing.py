"""The formats of compression, against plain NumPy and Python."""

import math

import numpy as np
import pytest

from kernelyard.app.algorithms.compression.codes import Codes
from kernelyard.app.algorithms.compression.download import follow, quantise, restore
from kernelyard.app.algorithms.compression.largest import largest, largest_in_blocks
from kernelyard.app.algorithms.compression.packing import PREFIX, Packing
from kernelyard.app.algorithms.compression.places import decode_places, encode_places
from kernelyard.app.errors import TensorError
from kernelyard.app.tensors.model import dtype_of
from kernelyard.app.tensors.space import PIECE, UNBOUNDED


def vector(rng, size):
    """Smooth, full of ties, mostly zero, or spread over many orders of magnitude."""
    values = rng.normal(size=size)
    kinds = (
        values,
        values.round(),
        values * (rng.random(size) < 0.02),
        values * 10 ** rng.uniform(-9, 9, size),
    )
    return kinds[rng.integers(4)].astype(np.float32)


def by_sorting(values, count):
    places = np.argsort(-np.abs(values), kind="stable")[:count]
    return np.sort(places[values[places] != 0])


def decoded(values, bits):
    codes = Codes(*(np.empty(spec.shape, spec.dtype) for spec in Codes.specs(len(values), bits)), bits)
    codes.write(0, values)
    return codes.read(slice(0, len(values)))


@pytest.mark.parametrize("seed", range(8))
def test_the_largest_are_those_that_a_stable_sort_finds(seed):
    rng = np.random.default_rng(seed)
    for size in 1, rng.integers(2, 3000), PIECE + rng.integers(1, 9000):
        values = vector(rng, size)
        count = rng.integers(1, size + 1) // rng.choice([1, 30]) or 1
        np.testing.assert_array_equal(np.concatenate([*largest(values, count)]), by_sorting(values, count))

        block = rng.integers(500, 5000)
        count = rng.integers(1, block // 2)
        blocks = {start: values[start : start + block] for start in range(0, size, block)}
        wanted = [at + by_sorting(part, math.ceil(len(part) * count / block)) for at, part in blocks.items()]
        found = largest_in_blocks(values, count, block)
        np.testing.assert_array_equal(np.concatenate([*found]), np.concatenate(wanted))


def test_places_are_a_rice_code_of_their_gaps():
    places = np.array([0, 1, 9, 30, 31])  # the gaps are 0, 0, 7, 20 and 0, and their low two bits go apart
    parts = encode_places(places, 32, UNBOUNDED)
    assert parts["gaps"].tolist() == [[0b00100000], [0b00100000]]
    assert parts["marks"].tolist() == [0b11010000, 0b01100000]


@pytest.mark.parametrize("density", [1e-5, 0.001, 0.03, 0.1, 0.3, 0.5])
def test_places_come_back_and_take_little_more_than_their_entropy(density):
    size = 1_500_000
    places = np.flatnonzero(np.random.default_rng(0).random(size) < density)
    parts = encode_places(places, size, UNBOUNDED)
    np.testing.assert_array_equal(decode_places(*parts.values(), len(places), size, UNBOUNDED), places)
    ways = math.lgamma(size + 1) - math.lgamma(len(places) + 1) - math.lgamma(size - len(places) + 1)
    assert sum(part.nbytes for part in parts.values()) < 1.08 * ways / math.log(256) + 24


@pytest.mark.parametrize("places", [[0], [2**40 - 1], [0, 1, 2, 2**40 - 1], range(2**40 - 300_000, 2**40)])
def test_places_may_be_crowded_at_the_ends_of_a_huge_model(places):
    parts = encode_places(np.array(places), 2**40, UNBOUNDED)
    np.testing.assert_array_equal(decode_places(*parts.values(), len(places), 2**40, UNBOUNDED), places)


@pytest.mark.parametrize(("bits", "limit"), [(4, 7), (8, 127)])
def test_wide_codes_are_the_nearest_multiples_of_their_groups_scale(bits, limit):
    values = np.random.default_rng(0).normal(size=700).astype(np.float32)
    groups = np.split(values, [256, 512])
    scales = [np.abs(group).max() / limit for group in groups]
    wanted = [np.rint(group / scale) * scale for group, scale in zip(groups, scales, strict=True)]
    np.testing.assert_array_equal(decoded(values, bits), np.concatenate(wanted))


def test_one_bit_is_the_sign_times_the_mean_magnitude():
    assert decoded(np.float32([1, -2, 6]), 1).tolist() == [3, -3, 3]


@pytest.mark.parametrize("seed", range(5))
def test_two_bits_come_close_to_the_best_pair_of_magnitudes(seed):
    values = np.random.default_rng(seed).laplace(size=8000).astype(np.float32)
    values = values[by_sorting(values, 240)]
    sizes = np.sort(np.abs(values))
    best = min(sum(part.var() * len(part) for part in np.split(sizes, [cut])) for cut in range(1, 240))
    assert np.square(decoded(values, 2) - values).sum() < 1.1 * best


def any_packing(rng, size):
    if rng.random() < 0.3:
        return Packing(bits=int(rng.choice([4, 8])))
    block = [None, 2, 100, 4096][rng.integers(4)]
    kept = math.ceil(rng.choice([0.001, 0.03, 0.5]) * (block or size)) or 1
    return Packing(bits=int(rng.choice([1, 2, 4, 8])), kept=kept, block=block)


@pytest.mark.parametrize("seed", range(40))
def test_what_is_sent_and_what_is_left_out_make_the_change(seed):
    rng = np.random.default_rng(seed)
    size = [0, 1, 255, 257, 5000, 2 * PIECE + 77][seed % 6]
    packing = any_packing(rng, size)
    change = vector(rng, size)
    left_out = change.copy()
    lazy = packing.unpack(packing.pack(left_out, UNBOUNDED), size, UNBOUNDED)
    sent = lazy[:]
    np.testing.assert_array_equal(change - sent, left_out)
    assert not sent[change == 0].any()
    assert not change.any() or np.linalg.norm(left_out.astype(float)) < np.linalg.norm(change.astype(float))
    for start, stop in rng.integers(0, size + 1, (5, 2)).tolist():
        np.testing.assert_array_equal(lazy.part(slice(start, None))[:stop], sent[start:][:stop])


def test_three_percent_in_two_bits_is_120_times_smaller_than_float32():
    change = np.random.default_rng(0).normal(size=1 << 20).astype(np.float32)
    parts = Packing(bits=2, kept=123, block=4096).pack(change, UNBOUNDED)
    assert change.nbytes > 120 * sum(part.nbytes for part in parts.values())


@pytest.mark.parametrize("seed", range(10))
def test_damaged_parts_are_refused_or_stand_for_a_finite_change_within_the_terms(seed):
    rng = np.random.default_rng(seed)
    packing = Packing(bits=int(rng.choice([1, 2, 4, 8])), kept=90)
    sound = packing.pack(rng.normal(size=3000).astype(np.float32), UNBOUNDED)
    refused = 0
    for _ in range(60):
        name = rng.choice(list(sound))
        flipped = sound[name].copy()
        flipped.reshape(-1).view(np.uint8)[rng.integers(flipped.nbytes)] = rng.integers(256)
        longer = np.concatenate([flipped, flipped])
        damaged = [flipped, flipped, flipped[1:], longer, flipped[None], np.zeros(flipped.shape)]
        try:
            change = packing.unpack(sound | {name: damaged[rng.integers(6)]}, 3000, UNBOUNDED)
        except TensorError:
            refused += 1
            continue
        assert np.isfinite(change[:]).all()
        assert np.count_nonzero(change[:]) <= 90
    assert 0 < refused < 60


def shown_by(coded):
    return restore({PREFIX + key: array for key, array in coded.items()}, UNBOUNDED)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_download_keeps_shapes_and_dtypes_and_is_within_a_step(dtype):
    weights = np.random.default_rng(0).uniform(-65504, 65504, (7, 111)).astype(dtype_of(dtype))
    weights[0, 0] = 65504
    model = {"a:b": weights.T}
    for coded in quantise(model, ["a:b"], UNBOUNDED), follow({}, model, ["a:b"], 0.1, UNBOUNDED):
        shown = shown_by(coded)["a:b"]
        assert shown.dtype == weights.dtype
        np.testing.assert_allclose(shown.astype(float), weights.T.astype(float), atol=65504 / 100)


@pytest.mark.parametrize("fraction", [0.05, 0.3])
def test_a_download_changes_a_fraction_at_a_time_and_catches_up(fraction):
    rng = np.random.default_rng(0)
    model = {"w": rng.uniform(-1, 1, PIECE // 8 + 5).astype(np.float32)}
    coded = follow({}, model, ["w"], fraction, UNBOUNDED)
    model["w"][:-5] += rng.uniform(-0.1, 0.1, PIECE // 8)
    for _ in range(math.ceil(1 / fraction)):
        lag = np.abs(shown_by(coded)["w"] - model["w"])
        before, coded = coded, follow(coded, model, ["w"], fraction, UNBOUNDED)
        moved = before["float32:w"] != coded["float32:w"]
        assert moved.sum() <= math.ceil(fraction * len(moved))
        assert lag[moved].min(initial=1) >= lag[~moved & (lag > 0.01)].max(initial=0)
        np.testing.assert_array_equal(before["scales:w"], coded["scales:w"])
    np.testing.assert_allclose(shown_by(coded)["w"], model["w"], atol=0.005)


@pytest.mark.parametrize("factor", [0, 0.01, 100])
def test_a_download_follows_at_once_where_a_scale_no_longer_suits(factor):
    weights = np.random.default_rng(0).uniform(-1, 1, 1000)
    coded = follow({}, {"w": weights}, ["w"], 0.01, UNBOUNDED)
    coded = follow(coded, {"w": factor * weights}, ["w"], 0.01, UNBOUNDED)
    np.testing.assert_allclose(shown_by(coded)["w"], factor * weights, atol=0.005 * factor)


def test_a_download_whose_scales_misfit_is_refused():
    with pytest.raises(TensorError, match="doesn't fit its scales"):
        shown_by({"float32:w": np.zeros(300, np.int8), "scales:w": np.zeros(1, np.float32)})
