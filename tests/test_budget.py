"""`compute.memory` bounds the tensors of a server under every feature, and changes no result."""

import errno
import itertools
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import kernelyard as ky
from kernelyard.app.messages.requests import StartJob, UpdateModel
from kernelyard.app.tensors.model import Owned
from kernelyard.app.testing import Federation

FEATURES = {
    "adam": {"optimizer": "adam"},
    "median": {"aggregation": "median"},
    "krum": {"aggregation": {"kind": "krum", "byzantine": 0}},
    "secure": {"protocol": "secure"},
    "hybrid": {"protocol": "hybrid"},
    "buffered": {"protocol": {"kind": "buffered", "size": 2}},
    "gradients": {"protocol": "parameter_server", "optimizer": {"kind": "sgd", "lr": 1, "momentum": 0.5}},
    "privacy": {"privacy": {"clip": 2, "noise_multiplier": 0}},
    "int8": {"compression": "int8"},
    "top_k": {"compression": "top_k"},
    "scaffold": {"correction": "scaffold"},
}

CLIENTS = """
import sys, kernelyard as ky
from concurrent.futures import ThreadPoolExecutor

def train(model, plan):
    model["w"][::3] += 1
    return ky.Update(model, step_size=1)

def take_part(name):
    client = ky.Client(sys.argv[1], name)
    return (client.refine if name == "worker" else client.run)(train)["w"][0]

with ThreadPoolExecutor(4) as pool:
    assert all(list(pool.map(take_part, sys.argv[2:])))
"""


def moving_by(seed):
    def train(model, plan):
        rng = np.random.default_rng([seed, plan.iteration])
        moved = {name: (array + rng.random(array.shape)).astype(array.dtype) for name, array in model.items()}
        return ky.Update(moved, 1 + seed, step_size=1)

    return train


@pytest.mark.parametrize("feature", FEATURES)
def test_the_result_does_not_depend_on_the_budget(build, feature):
    def result(memory):
        container = build(**FEATURES[feature], rounds={"clients": 5}, compute={"memory": memory})
        with Federation(container, {"w": np.ones(30_000, "float32"), "b": np.ones(3)}) as federation:
            for _ in range(2):
                commit = federation.iterate({f"c{n}": moving_by(n) for n in range(5)}, moving_by(9))
            return commit.model

    on_disk, mixed, in_memory = result(0), result("400kB"), result("1GiB")
    assert on_disk.encoded.checksum == mixed.encoded.checksum == in_memory.encoded.checksum


@pytest.mark.slow
@pytest.mark.parametrize("feature", FEATURES)
def test_a_server_holds_less_than_a_model_that_is_one_tensor(served, shell, write, feature):
    def peak(values):
        common = {
            "job": {"iterations": 2, "keep": 1},
            "rounds": {"clients": 3, "quorum": 3},
            "server": {"auth": "none"},
        }
        model = {"w": np.ones(values, "float32")}
        tracemalloc.start()
        try:
            service = served(model, **common, **FEATURES[feature], compute={"memory": "1MB", "threads": 1})
            shell("python", program, service.url, "a", "b", "c", *["worker"][: feature == "hybrid"])
            service.close()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    program = write("clients.py", CLIENTS)
    with Federation(
        ky.build_container(ky.Settings(**FEATURES[feature])), {"w": np.ones(9, "float32")}
    ) as warm:
        warm.iterate({f"c{n}": moving_by(n) for n in range(10)}, moving_by(9))  # loads all the code
    assert peak(16_000_000) < 64e6  # the work on one shard takes about half of that


@settings(max_examples=20)
@given(st.lists(st.sampled_from(["owned", "lent", "bad"]), max_size=45), st.sampled_from(["0", "1GiB"]))
def test_kept_copied_and_refused_updates_sum_as_numpy_does(build, kinds, memory):
    rng = np.random.default_rng(0)
    aggregator = build(compute={"memory": memory}).aggregator({"w": np.zeros(20_000, "float32")})
    total, weights = np.zeros(20_000), 0
    for weight, kind in enumerate(["owned", *kinds], 1):
        values = rng.random(20_000, "float32")
        if kind == "bad":
            values[-1] = np.nan
            with pytest.raises(ky.KernelyardError, match="'w' holds a value that is not finite"):
                aggregator.add(Owned(w=values), weight)
            continue
        total, weights = total + weight * values.astype("float64"), weights + weight
        aggregator.add(Owned(w=values) if kind == "owned" else {"w": values}, weight)
        if kind == "lent":
            values[:] = -1
    np.testing.assert_array_equal(aggregator.commit()["w"], (total / weights).astype("float32"))


class Disk:
    """Has room for so many more files of a space."""

    def __init__(self, monkeypatch, stays_full=True):
        self.files = np.inf
        allocate = os.posix_fallocate

        def allocate_or_refuse(*arguments):
            if self.files < 1:
                self.files = 0 if stays_full else np.inf
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self.files -= 1
            allocate(*arguments)

        monkeypatch.setattr(os, "posix_fallocate", allocate_or_refuse)


@pytest.mark.parametrize("files", range(6))
@pytest.mark.parametrize("feature", ["adam", "privacy"])
def test_a_disk_that_fills_at_any_point_loses_no_update(build, monkeypatch, feature, files):
    def result(files):
        container = build(
            **FEATURES[feature] | FEATURES["adam"], rounds={"clients": 2}, compute={"memory": 0}
        )
        with Federation(container, {"w": np.zeros(30_000, "float32")}) as federation:
            assert [federation.call(name, StartJob()).state for name in "ab"] == ["train", "train"]
            disk.files = files
            for value, name in enumerate("ab", 1):
                update = UpdateModel(iteration=1, tensors={"w": np.full(30_000, value / 1000, "float32")})
                try:
                    federation.call(name, update)
                except ky.KernelyardError:
                    assert not disk.files
                    disk.files = np.inf
                    federation.call(name, update)
            disk.files = np.inf
            federation.wait(30)
            assert federation.job.commit.record.clients == ["a", "b"]
            return federation.model.encoded.checksum

    disk = Disk(monkeypatch)
    assert result(files) == result(np.inf)


@pytest.mark.slow
@pytest.mark.parametrize(
    "features", [["secure", "privacy"], ["hybrid"], ["scaffold"], ["top_k"]], ids="-".join
)
def test_a_served_job_goes_on_after_any_one_reservation_has_failed(served, monkeypatch, until, features):
    def train(model, plan):
        trained.append(1)
        return ky.Update({"w": model["w"] + np.float32(0.001)}, step_size=1)

    def is_finished():
        service.clock.advance(0.1)
        return service.status()["state"] == "finished"

    disk = Disk(monkeypatch, stays_full=False)
    sections = {key: value for feature in features for key, value in FEATURES[feature].items()}
    sections |= {"job": {"iterations": 1}, "compute": {"memory": 0}, "server": {"auth": "none"}}
    for files in itertools.count():
        trained = []
        service = served(
            {"w": np.zeros(100_000, "float32")}, rounds={"clients": 3, "silence": "1d"}, **sections
        )
        disk.files = files
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(ky.Client(service.url, name, patience=60).run, train) for name in "abc"]
            if "hybrid" in features:
                clients.append(pool.submit(ky.Client(service.url, "k", patience=60).refine, train))
            try:
                until(is_finished)
            finally:
                service.stop()
        assert all(client.result()["w"].any() for client in clients)
        assert len(trained) == len(clients)
        if disk.files != np.inf:
            break
    assert files > 1
