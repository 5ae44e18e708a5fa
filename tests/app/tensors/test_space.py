import errno
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

import kernelyard as ky
from kernelyard.app.tensors.encoded import encode
from kernelyard.app.tensors.source import reader_of
from kernelyard.app.tensors.space import ClientSpace, Space, writable

MEGABYTE = 1_000_000


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse)


def test_arrays_past_the_budget_take_no_memory_and_no_descriptor(tmp_path):
    space, descriptors = Space(2 * MEGABYTE, tmp_path), len(os.listdir("/proc/self/fd"))
    tracemalloc.start()
    arrays = [space.zeros(MEGABYTE, "uint8") for _ in range(50)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    for number, array in enumerate(arrays):
        array += number
    assert 2 * MEGABYTE < held < 3 * MEGABYTE
    assert [set(array[::1000]) for array in arrays] == [{number} for number in range(50)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("memory", [0, MEGABYTE])
def test_an_array_gives_its_room_back_with_its_last_view(tmp_path, memory):
    def is_held():
        is_mapped = str(tmp_path) in Path("/proc/self/maps").read_text()
        return is_mapped or space.in_memory(memory, "uint8") is None

    space = Space(memory, tmp_path)
    view = space.zeros(MEGABYTE, "uint8")[5:].reshape(-1, 5)
    assert is_held()
    assert not view.any()
    del view
    assert not is_held()


def test_a_full_disk_is_an_error_on_a_server_and_costs_a_client_only_memory(tmp_path, full_disk):
    with pytest.raises(ky.KernelyardError, match=r"past compute.memory in .* No space left"):
        Space(0, tmp_path).empty(MEGABYTE)
    assert not ClientSpace(tmp_path).zeros(1 << 28, "uint8")[-1]


@given(st.permutations([0, 1, 2]), st.integers(0, 60), st.integers(0, 60))
def test_any_span_of_a_transposed_array_can_be_read(axes, start, length):
    array, span = np.arange(60).reshape(3, 4, 5).transpose(axes), slice(start, start + length)
    assert reader_of({"a": array})("a", span).tolist() == array.ravel()[span].tolist()


@given(st.integers(0, 4_000_000), st.integers(0, 2_000_000))
def test_any_range_of_a_file_can_be_read(start, length):
    assert b"".join(FILE.pieces(start, start + length)) == WHOLE[start : start + length]


FILE = encode({"a": np.arange(300_001.0), "b": np.arange(333_333).astype("int16"), "c": np.zeros((0, 2))})
WHOLE = b"".join(FILE)


def test_a_user_is_given_arrays_in_memory(tmp_path):
    on_disk, in_memory = Space(0, tmp_path).zeros(MEGABYTE), np.zeros(3)
    given = writable({"a": np.frombuffer(on_disk.data)[1:], "b": in_memory})
    assert (np.shares_memory(given["a"], on_disk), given["b"] is in_memory) == (False, True)
