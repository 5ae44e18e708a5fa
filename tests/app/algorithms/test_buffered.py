from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app.messages.requests import StartJob, UpdateModel


@pytest.mark.kernelyard(protocol={"kind": "buffered", "size": 1, "max_staleness": 3}, rounds={"clients": 3})
def test_a_stale_change_counts_for_less_and_one_too_stale_is_refused(ky_federation):
    federation = ky_federation({"w": np.zeros(1)})

    def report(client, iteration, value):
        federation.call(client, UpdateModel(iteration=iteration, tensors={"w": np.array([float(value)])}))

    assert [federation.call(client, StartJob()).iteration for client in ("slow", "slower")] == [1, 1]
    for value in 1, 2, 3:
        report("quick", federation.call("quick", StartJob()).iteration, value)
    report("slow", 1, 10)
    assert federation.model["w"] == 3 + 10 / (1 + 3) ** 0.5
    for client in "slow", "slower":
        with pytest.raises(ky.Refusal):
            report(client, 1, 10)


@pytest.mark.kernelyard(protocol={"kind": "buffered", "size": 1}, rounds={"clients": 2})
def test_a_stale_update_does_not_roll_buffers_back(ky_federation):
    federation = ky_federation({"n": np.array(0)})
    federation.call("slow", StartJob())
    for iteration in 1, 2, 3:
        federation.call("quick", StartJob())
        federation.call("quick", UpdateModel(iteration=iteration, tensors={"n": np.array(iteration)}))
    federation.call("slow", UpdateModel(iteration=1, tensors={"n": np.array(1)}))
    assert federation.model["n"] == 3


@pytest.mark.slow
def test_it_does_not_wait_for_slow_clients_and_still_hears_them(tmp_path):
    settings = ky.load_settings("digits", set=["protocol=buffered", "simulation={slow: 3, slow_seconds: 5}"])
    container, commits = ky.build_container(settings), []
    container.on_commit.override(commits.append)
    assert container.simulation().run(state_dir=tmp_path).metrics["accuracy"] > 0.93
    heard = [sum(f"client-{number}" in commit.record.clients for commit in commits) for number in (0, 9)]
    assert 0 < 2 * heard[0] < heard[1]


def test_it_works_over_http_with_compression(served):
    sections = {
        "protocol": {"kind": "buffered", "size": 2},
        "compression": "int8",
        "server": {"auth": "none"},
    }
    url = served({"w": np.zeros(300)}, rounds={"clients": 4}, job={"iterations": 20}, **sections).url
    with ThreadPoolExecutor() as pool:
        finals = list(
            pool.map(lambda _: ky.Client(url).run(lambda m, plan: ky.Update({"w": m["w"] + 1})), range(4))
        )
    assert 6 < finals[0]["w"][0] < 20.01
