import threading
import time

import numpy as np
import pytest

import kernelyard as ky


def test_shared_work_is_split_with_and_without_the_padding():
    assert ky.split_cost({"wall": 100, "cpu": 0}, sizes=[1, 9], padded=20) == [
        {"wall_with_smear": 10, "wall_no_smear": 5},
        {"wall_with_smear": 90, "wall_no_smear": 45},
    ]


def test_cpu_counts_our_threads_and_nobody_elses(build):
    def spin(_):
        start = time.thread_time()
        while time.thread_time() < start + 0.05:
            pass

    container = build(compute={"threads": 4})
    wall, cpu = (container.cost_measurements(kind, ky.CostContext()) for kind in ("wall", "cpu"))
    stranger = threading.Thread(target=lambda: [spin(n) for n in range(4)])
    stranger.start()
    container.pool().map(spin, range(4))
    stranger.join()
    assert 0.2 <= cpu.total() < 0.35
    assert wall.total() >= 0.2


@pytest.mark.kernelyard(rounds={"clients": 4}, cost={"measurements": ["wall", "bytes", "no_op"]})
def test_requests_and_commits_are_charged_by_kernel_and_client(ky_federation):
    update = ky.Update({"w": np.zeros(1000)})
    federation = ky_federation(update.model)
    federation.iterate({"a": update, "b": update, "c": None, "d": None})
    kernels, clients = federation.ledger.by_kernel(), federation.ledger.by_client()
    assert {name: costs.get("requests") for name, costs in kernels.items()} == {
        "start_job": 4,
        "get_model": 2,
        "update_model": 2,
        "commit": None,
    }
    assert 16000 < kernels["update_model"]["bytes"] < 16500
    assert clients["a"]["wall_with_smear"] == pytest.approx(kernels["commit"]["wall_with_smear"] / 2)
    assert clients["a"]["wall_no_smear"] == pytest.approx(kernels["commit"]["wall_with_smear"] / 4)
    assert clients["c"].keys() == {"requests", "wall", "bytes"}
