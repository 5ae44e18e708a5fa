import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app.algorithms.hybrid.messages import PullWeights, PushWeights
from kernelyard.app.messages.requests import StartJob, UpdateModel


def model(w, n=0):
    return {"w": np.float32([w]), "n": np.array(n)}


CLIENTS = {"a": ky.Update(model(1, 10)), "b": ky.Update(model(3, 20))}
hybrid = pytest.mark.kernelyard(protocol="hybrid", rounds={"clients": 2, "max_failures": 1, "deadline": 60})


@pytest.mark.kernelyard(protocol="hybrid", rounds={"clients": 2}, optimizer={"kind": "sgd", "lr": 0.5})
def test_the_workers_weights_take_the_place_of_the_aggregate(ky_federation):
    commit = ky_federation(model(0)).iterate(
        CLIENTS, lambda m, plan: ky.Update(model(m["w"][0] * 10, m["n"] + 1))
    )
    assert dict(commit.model) == model(10, 16)


@hybrid
def test_nothing_commits_without_the_worker(ky_federation):
    with pytest.raises(ky.KernelyardError, match="no worker has pushed"):
        ky_federation(model(0)).iterate(CLIENTS)


@hybrid
def test_the_worker_waits_its_turn_and_the_clients_then_are_late(ky_federation):
    federation = ky_federation(model(0))
    for client in "ab":
        federation.call(client, StartJob())
    federation.call("a", UpdateModel(iteration=1, tensors=model(4)))
    assert federation.call("w", PullWeights(), "worker").pending
    federation.wait(60)
    federation.wait(3600)  # a worker that has yet to come spends no attempts
    aggregate = federation.call("w", PullWeights(), "worker")
    assert aggregate.tensors["w"] == 4
    for client, request, code in [
        ("b", UpdateModel(iteration=1, tensors=model(4)), "late"),
        ("w", PushWeights(attempt="earlier", tensors=model(5)), "late"),
        ("w", PushWeights(attempt=aggregate.attempt, tensors=model(np.nan)), "bad_update"),
    ]:
        with pytest.raises(ky.Refusal) as refusal:
            federation.call(client, request, "worker")
        assert refusal.value.code == code
    federation.call("w", PushWeights(attempt=aggregate.attempt, tensors=model(5)), "worker")
    assert federation.model["w"] == 5


@pytest.mark.kernelyard(
    protocol="parameter_server", rounds={"clients": 2}, optimizer={"kind": "sgd", "lr": 0.5}
)
def test_gradients_are_averaged_and_applied_but_buffers_are_values(ky_federation):
    assert dict(ky_federation(model(10, 1)).iterate(CLIENTS).model) == model(9, 15)


def test_a_parameter_server_needs_an_optimizer(build):
    with pytest.raises(ky.SettingsError, match="needs an optimizer"):
        build(protocol="parameter_server")


@pytest.mark.parametrize(
    "sections",
    [{"protocol": "hybrid"}, {"protocol": "parameter_server", "optimizer": {"kind": "adam", "lr": 0.03}}],
)
@pytest.mark.slow
def test_digits_learns_under_each_protocol(build, tmp_path, sections):
    assert (
        build(job={"iterations": 25}, **sections).simulation().run(state_dir=tmp_path).metrics["accuracy"]
        > 0.85
    )


@hybrid
def test_a_worker_that_has_taken_the_aggregate_has_until_the_deadline(ky_federation):
    federation = ky_federation(model(0))
    for client in "ab":
        federation.call(client, StartJob())
        federation.call(client, UpdateModel(iteration=1, tensors=model(4)))
    federation.call("w", PullWeights(), "worker")
    federation.wait(60)
    assert "no worker pushed its weights by the deadline" in federation.job.trouble.paused
