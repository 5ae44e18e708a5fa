import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app.cache.stores.catalogue import Catalogue
from kernelyard.app.cache.stores.disk import DiskStore

WIDTH, ROWS = 8192, 600  # 32 rows a segment


def opened(folder, **options):
    store = DiskStore(DiskStore.Options(path=folder, **options))
    store.open("t", WIDTH, None)
    return store


def write(store, plain, ids, value):
    store.write(ids, np.full((len(ids), WIDTH), value, np.float32), {})
    plain[ids] = value


def assert_holds(store, plain):
    rows = np.zeros((ROWS, WIDTH), np.float32)
    assert store.read(np.arange(ROWS), rows).tolist() == np.flatnonzero(plain == 0).tolist()
    assert (rows == plain[:, None]).all()


@pytest.mark.parametrize(("max_size", "most"), [("1TiB", 2 * 19 + 16 + 4), ("30MiB", 30)])
def test_cleaning_keeps_every_latest_row_and_bounds_the_file(tmp_path, max_size, most):
    store, plain, rng = opened(tmp_path, max_size=max_size), np.zeros(ROWS), np.random.default_rng(0)
    for step in range(1, 150):
        write(store, plain, rng.permutation(ROWS)[: rng.integers(100)], step)
        if step % 25 == 0:
            store.close()
            assert_holds(store := opened(tmp_path, max_size=max_size), plain)
    assert_holds(store, plain)
    assert (tmp_path / "rows").stat().st_blocks * 512 <= (most + 1) << 20


@pytest.mark.parametrize("committed", [False, True])
def test_a_write_that_is_interrupted_at_its_commit_can_be_done_again(tmp_path, monkeypatch, committed):
    store, plain, rng = opened(tmp_path, max_size="30MiB"), np.zeros(ROWS), np.random.default_rng(0)
    commit = Catalogue.commit

    def interrupted(*arguments):
        if committed:
            commit(*arguments)
        raise KeyboardInterrupt

    for step in range(1, 40):
        ids = rng.permutation(ROWS)[:70]
        with monkeypatch.context() as patch:
            patch.setattr(Catalogue, "commit", interrupted)
            with pytest.raises(KeyboardInterrupt):
                write(store, plain, ids, step)
        write(store, plain, ids, step)
    store.close()
    assert_holds(opened(tmp_path), plain)


def test_a_file_of_rows_that_is_cut_short_is_refused(tmp_path):
    write(store := opened(tmp_path), np.zeros(ROWS), np.arange(100), 1)
    store.close()
    os.truncate(tmp_path / "rows", 3 << 20)
    with pytest.raises(ky.KernelyardError, match="cut short"):
        opened(tmp_path)


def test_rows_can_be_read_while_another_thread_makes_the_file_grow(tmp_path):
    for number in range(4):
        store, plain = opened(tmp_path / str(number)), np.zeros(ROWS)
        write(store, plain, np.arange(32), 1)
        with ThreadPoolExecutor() as pool:
            writes = pool.submit(
                lambda s=store, p=plain: [write(s, p, ids, 2) for ids in np.split(np.arange(40, ROWS), 20)]
            )
            rows = np.zeros((640, WIDTH), np.float32)
            while not writes.done():
                store.read(np.arange(640) % 32, rows)
                assert (rows[:, -1] == 1).all()
        assert_holds(store, plain)
