import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app.messages.requests import GetModel, PushMetrics, StartJob, UpdateModel

pytestmark = pytest.mark.kernelyard(
    rounds={"clients": 3, "quorum": 2, "max_failures": 3, "deadline": 60},
    job={"iterations": 5, "plan": {"epochs": 2}},
)


def w(value):
    return {"w": np.float32([value])}


@pytest.fixture
def federation(ky_federation):
    federation = ky_federation(w(0))
    assert [federation.call(client, StartJob()).state for client in "abcd"] == ["train"] * 3 + ["wait"]
    return federation


def report(federation, client, value, iteration=1, **more):
    return federation.call(client, UpdateModel(iteration=iteration, tensors=w(value), **more))


def refusal(*arguments, **more):
    with pytest.raises(ky.Refusal) as caught:
        report(*arguments, **more)
    return caught.value


def test_it_commits_when_all_have_reported(federation):
    for client, value in zip("abc", (1, 2, 6), strict=True):
        assert federation.call(client, GetModel()).iteration == 0
        report(federation, client, value, metrics={"loss": value})
    reply = federation.call("d", GetModel())
    assert (reply.iteration, reply.tensors["w"], federation.job.commit.record.metrics) == (1, 3, {"loss": 3})


def test_a_quorum_commits_at_the_deadline_and_the_late_are_refused(federation):
    report(federation, "a", 1)
    report(federation, "b", 3)
    federation.wait(59)
    assert federation.model["w"] == 0
    federation.clock.advance(1)
    assert (refusal(federation, "c", 100).code, federation.model["w"]) == ("late", 2)


def test_without_a_quorum_the_places_are_offered_again_and_no_work_is_lost(federation):
    report(federation, "a", 1)
    federation.wait(60)
    assert (federation.job.commit.iteration, federation.call("d", StartJob()).iteration) == (0, 1)
    assert set(federation.job.round.selected) == {"a", "d"}
    report(federation, "d", 3)
    federation.wait(60)
    record = federation.job.commit.record
    assert (federation.model["w"], record.attempts, set(record.missed)) == (2, 1, {"b", "c"})


def test_refused_updates_change_nothing_and_say_when_to_come_back(federation):
    report(federation, "a", 1)
    federation.wait(20)
    refusals = [
        refusal(federation, "a", 50),
        refusal(federation, "d", 50),
        refusal(federation, "b", 50, iteration=2),
        refusal(federation, "b", np.nan),
        refusal(federation, "b", 50, weight=1e10),
    ]
    assert [(r.code, r.retry_after) for r in refusals] == [
        ("repeated", 40),
        ("unselected", 40),
        ("late", 0),
        ("bad_update", None),
        ("bad_update", None),
    ]
    report(federation, "b", 2)
    report(federation, "c", 3)
    assert federation.model["w"] == 2


def test_zero_total_weight_fails_the_attempt_and_not_the_job(federation):
    for client in "abc":
        report(federation, client, 9, weight=0)
    assert (federation.job.commit.iteration, federation.job.trouble.failures) == (0, 1)
    assert federation.iterate(dict.fromkeys("abc", ky.Update(w(4)))).model["w"] == 4


def test_a_simulation_that_can_never_have_its_quorum_stops_with_the_reason(ky_federation):
    with pytest.raises(ky.KernelyardError, match=r"quorum is 2.*not finite"):
        ky_federation(w(0)).iterate({"a": ky.Update(w(1)), "b": None, "c": ky.Update(w(np.inf))})


def test_clients_get_the_plan_and_are_told_of_the_end(ky_federation):
    federation = ky_federation(w(0))

    def train(model, plan):
        return ky.Update({"w": model["w"] + plan.epochs * plan["iteration"]})

    for _ in range(5):
        federation.iterate(dict.fromkeys("abc", train))
    assert (federation.model["w"], federation.call("a", StartJob()).state) == (30, "finished")


def test_every_client_gets_its_turn_in_time(ky_federation):
    federation, clients = ky_federation(w(0)), dict.fromkeys("abcde", ky.Update(w(1)))
    assert {client for _ in range(5) for client in federation.iterate(clients).record.clients} == set(clients)


@pytest.mark.parametrize(("weights", "expected"), [((1, 3), {"loss": 2.75}), ((0, 0), {})])
def test_evaluations_are_combined_by_weight(federation, weights, expected):
    for client, loss, weight in zip("ab", (2, 3), weights, strict=True):
        federation.call(client, PushMetrics(iteration=0, weight=weight, metrics={"loss": loss}))
    assert federation.job.evaluations.current.means == expected


def test_a_host_chooses_clients_and_plans_and_hears_of_commits(ky_override, ky_federation):
    commits = []
    ky_override(
        selection=lambda candidates, draw: [client for client in candidates if client != "a"],
        plan=lambda iteration: {"value": iteration * 10},
        on_commit=lambda commit: commits.append(commit) or 1 / 0,
    )
    commit = ky_federation(w(0)).iterate(dict.fromkeys("abc", lambda model, plan: ky.Update(w(plan.value))))
    assert (commits, commit.record.clients, commit.model["w"]) == ([commit], ["b", "c"], 10)


def test_a_selection_can_wait_for_a_cohort(ky_override, ky_federation):
    ky_override(
        selection=lambda clients, draw: clients if len(clients) > 1 else [],
        plan={"betas": (np.float32(1), 2)},
    )
    federation = ky_federation(w(0))
    assert [federation.call(client, StartJob()).state for client in "aba"] == ["wait", "train", "train"]
    assert federation.call("a", StartJob()).plan == {"betas": [1, 2]}
