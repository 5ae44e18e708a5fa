import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes
from safetensors.numpy import load_file, save

import kernelyard as ky
from kernelyard.app.tensors.encoded import encode
from kernelyard.app.tensors.wire import DTYPES, MAX_HEADER_BYTES, decode, size_limit

TENSORS = st.tuples(st.sampled_from(list(DTYPES.values())), array_shapes(min_dims=0, min_side=0))


def same(one, other):
    describe = lambda model: {n: (a.dtype, a.shape, a.tobytes()) for n, a in model.items()}  # noqa: E731
    return describe(one) == describe(other)


@given(st.dictionaries(st.text(), TENSORS, max_size=5), st.booleans())
def test_it_reads_and_writes_what_the_library_does(tmp_path, specs, large):
    rng = np.random.default_rng(0)
    model = {name: np.array(rng.normal(0, 9, shape)).astype(dtype) for name, (dtype, shape) in specs.items()}
    model |= {"large": rng.normal(size=(500, 700)).T} if large else {}
    (tmp_path / "model").write_bytes(data := b"".join(encode(model)))
    assert same(load_file(tmp_path / "model"), model)
    assert same(decode(save({n: a.copy() for n, a in model.items()}, {"format": "pt"})), model)
    assert len(data) < size_limit(model)


def file(body, **tensors):
    header = json.dumps(
        {n: dict(zip(("dtype", "shape", "data_offsets"), t, strict=True)) for n, t in tensors.items()}
    )
    return len(header).to_bytes(8, "little") + header.encode() + body


def test_an_unpadded_header_gives_aligned_arrays():
    array = decode(file(np.float64([1, 2]).tobytes(), w=("F64", [2], [0, 16])))["w"]
    assert (array.tolist(), array.flags.aligned) == ([1, 2], True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (b"\xff" * 16, "too long"),
        (b"\x02" + bytes(7) + b"[]", "not a JSON object"),
        (b"\x00\x10" + bytes(6) + b"[" * 4096, "not JSON"),
        (file(bytes(4), w=("F32", [2], [0, 8])), "cut short in tensor 'w'"),
        (file(bytes(9), w=("F32", [2], [0, 8])), "1 bytes follow"),
        (file(bytes(4), a=("F32", [1], [0, 4]), b=("F32", [1], [0, 4])), "offsets of tensor 'b'"),
        (file(b"", w=("F32", [0, 2**40, 2**40], [0, 0])), "offsets of tensor 'w'"),
        (file(bytes(4), w=("F32", [-1], [0, 4])), "greater than or equal to 0"),
        (file(bytes(8), w=("C64", [1], [0, 8])), "not supported"),
    ],
)
def test_a_malformed_file_is_refused_with_the_reason(data, message):
    with pytest.raises(ky.KernelyardError, match=message):
        decode(data)


def test_a_header_full_of_faults_takes_little_memory_and_a_huge_one_is_not_read():
    header = json.dumps({str(number): {} for number in range(20_000)}).encode()
    tracemalloc.start()
    try:
        with pytest.raises(ky.KernelyardError, match="Field required"):
            decode(len(header).to_bytes(8, "little") + header)
        assert tracemalloc.get_traced_memory()[1] < 30 * len(header)
    finally:
        tracemalloc.stop()
    with pytest.raises(ky.KernelyardError, match="too long"):
        decode((MAX_HEADER_BYTES + 8).to_bytes(8, "little") + b"{}".ljust(MAX_HEADER_BYTES + 8))
