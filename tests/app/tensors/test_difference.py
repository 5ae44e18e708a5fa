import json

import numpy as np
import pytest
import zstandard
from hypothesis import given, strategies as st
from safetensors.numpy import save

from kernelyard.app.errors import TensorError
from kernelyard.app.tensors.difference import (
    ABOUT,
    INDEX,
    PLANES,
    difference,
    estimate,
    is_within_limits,
    restore,
)
from kernelyard.app.tensors.encoded import encode
from kernelyard.app.tensors.source import bytes_in
from kernelyard.app.tensors.space import Space
from kernelyard.app.tensors.wire import DTYPES, decode

PIECE = 131_072


def sent(tensors):
    return decode(b"".join(encode(tensors)))


def bits(model):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in model.items()}


def trained(dtype="float32", sizes=(300_000, 1000, 7), step=1e-4):
    rng = np.random.default_rng(0)
    base = {f"t{number}": rng.normal(0, 0.1, size) for number, size in enumerate(sizes)}
    model = {name: array + rng.normal(0, step, array.shape) for name, array in base.items()}
    return [{name: array.astype(dtype) for name, array in side.items()} for side in (model, base)]


@st.composite
def pairs(draw):
    """Two models of any bits. Some tensors are the same in both, and some have no like in the other."""
    model, base = {}, {}
    for name in draw(st.sets(st.sampled_from(["", "a", "b.weight", "Z", "权重"]), max_size=5)):
        dtype = np.dtype(draw(st.sampled_from(sorted(DTYPES.values()))))
        shape = draw(st.sampled_from([(), (0,), (3, 0), (5,), (4, 6)]))
        size = int(np.prod(shape)) * dtype.itemsize
        old, new = (draw(st.binary(min_size=size, max_size=size)) for _ in range(2))
        old, new = (np.frombuffer(data, dtype).reshape(shape) for data in (old, new))
        base[name] = old
        model[name] = draw(st.sampled_from([new, old, new.T, new.reshape(-1)]))
        if lacking := draw(st.sampled_from([None, None, None, base, model])):
            del lacking[name]
    return model, base


@given(pairs())
def test_any_bits_of_any_dtype_come_back(pair):
    model, base = pair
    assert bits(restore(sent(difference(model, base)), base)) == bits(model)
    alone = difference(model, None)
    if is_within_limits(alone):
        assert bits(restore(sent(alone), None)) == bits(model)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_nan_infinity_and_minus_zero_come_back(dtype):
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1], dtype)
    model, base = {"w": np.repeat(values, 8)}, {"w": np.tile(values, 8)}
    assert bits(restore(sent(difference(model, base)), base)) == bits(model)


def test_the_format_is_the_one_in_the_manual():
    model, base = trained(sizes=(PIECE + 10, 20))
    coded = difference(model, base)
    old = np.concatenate([base["t0"], base["t1"]]).view(np.uint32)
    codes = np.zeros(len(old), np.int64)
    data = coded[PLANES].tobytes()
    for piece, place, size in coded[INDEX].tolist():
        part = codes[piece * PIECE : (piece + 1) * PIECE]
        plane, data = data[:size], data[size:]
        plane = plane if size == len(part) else zstandard.decompress(plane)
        part += np.frombuffer(plane, np.uint8).astype(np.int64) * 256**place
    steps = np.where(codes % 2, -(codes + 1) // 2, codes // 2)
    assert ((old + steps) % 2**32).astype(np.uint32).tobytes() == model["t0"].tobytes() + model[
        "t1"
    ].tobytes()


def test_the_bytes_depend_on_neither_order_nor_threads_nor_space(tmp_path):
    model, base = trained()
    backwards = dict(reversed(model.items()))
    on_disk = difference(backwards, base, Space(0, tmp_path), threads=3)
    assert save(on_disk) == save(difference(model, base, threads=1))
    assert bits(restore(on_disk, base, Space(0, tmp_path), threads=3)) == bits(model)


@pytest.mark.parametrize(
    ("dtype", "has_base", "ratio"),
    [("float32", True, 1.5), ("bfloat16", True, 4), ("float32", False, 1.15), ("bfloat16", False, 1.4)],
)
def test_a_small_step_is_short_and_a_sample_says_so(dtype, has_base, ratio):
    model, base = trained(dtype)
    base = base if has_base else None
    share = bytes_in(difference(model, base)) / bytes_in(model)
    assert share < 1 / ratio
    assert estimate(model, base).saved == pytest.approx(1 - share, abs=0.03)


def test_unchanged_tensors_and_pieces_cost_nothing():
    model, base = trained(sizes=(3 * PIECE, 2 * PIECE))
    assert bytes_in(difference(base, base)) < 200
    model = base | {"t1": np.concatenate([base["t1"][:PIECE], model["t1"][PIECE:]])}
    coded = difference(model, base)
    assert set(coded[INDEX][:, 0]) == {4}
    assert estimate(model, base).coded == pytest.approx(0.2, abs=0.05)
    shared = restore(coded, base)
    assert np.shares_memory(shared["t0"], base["t0"])
    assert not shared["t0"].flags.writeable
    own = restore(coded, base, shares=False)
    assert not np.shares_memory(own["t0"], base["t0"])
    assert bits(own) == bits(shared) == bits(model)


def test_a_sample_finds_no_saving_in_masked_or_packed_tensors():
    _, base = trained("uint32")
    rng = np.random.default_rng(0)
    masked = {name: rng.integers(0, 2**32, array.shape, np.uint32) for name, array in base.items()}
    assert estimate(masked, base).saved == 0
    assert estimate({name: np.zeros(array.shape, np.int8) for name, array in base.items()}, base).saved == 0


def stating(**fields):
    about = {"base": None, "result": "0" * 32} | fields
    return {ABOUT: np.frombuffer(json.dumps(about).encode(), np.uint8)}


def one_plane(data, piece=0, place=0):
    return {INDEX: np.array([[piece, place, len(data)]], np.uint32), PLANES: np.frombuffer(data, np.uint8)}


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (stating(), "checksum"),
        (stating(format=2), "format"),
        ({ABOUT: np.frombuffer(b"{", np.uint8)}, "JSON"),
        ({ABOUT: np.zeros(5_000_000, np.uint8)}, "longer than"),
        ({INDEX: np.zeros(3, np.uint32)}, "wrong shape"),
        ({PLANES: np.zeros(3, np.uint8)}, "index doesn't fit"),
        (one_plane(b"x", piece=1), "the model has none"),
        (one_plane(b"x", place=4), "the model has none"),
        (one_plane(b"not a frame"), "damaged"),
        (one_plane(zstandard.compress(bytes(1 << 22))), "doesn't hold 1000 bytes"),
        (one_plane(zstandard.compress(bytes(1000)) + b"more"), "damaged"),
        ({"t0": np.zeros(1)}, "twice"),
    ],
)
def test_a_malformed_difference_is_refused_with_its_fault(damage, reason):
    model, base = trained(sizes=(1000,))
    with pytest.raises(TensorError, match=reason):
        restore(difference(model, base) | damage, base)


def test_another_base_is_noticed():
    model, base = trained()
    with pytest.raises(TensorError, match="checksum"):
        restore(difference(model, base), model)


def test_with_no_base_a_few_bytes_cannot_stand_for_many():
    with pytest.raises(TensorError, match="16 times"):
        restore(stating(tensors=[["w", "float32", [2**40]]]) | one_plane(b"x"), None)
    assert not is_within_limits(difference({"w": np.zeros(1000)}, None))
