import asyncio
import logging
import threading
import time

import httpx
import numpy as np
import pytest
from dependency_injector import providers

import kernelyard as ky
from kernelyard.app.messages.requests import PushMetrics
from kernelyard.app.rounds import announcer
from kernelyard.app.testing import Federation

MODEL = {"w": np.zeros(2)}
ONE = {"rounds": {"clients": 1}, "job": {"iterations": 3}, "server": {"auth": "none"}}


def step(model, plan):
    return ky.Update({"w": model["w"] + 1}, 5, {"loss": 1})


def observed(observer, **sections):
    container = ky.Container(settings=ky.Settings(observers="mine", **sections))
    container.observers.register("mine", providers.Object(observer))
    return container


def test_an_observer_hears_a_whole_job_in_order():
    heard = []
    rounds = {"clients": 2, "quorum": 2, "max_failures": 1}
    with Federation(observed(heard.append, rounds=rounds, job={"iterations": 1}), MODEL) as federation:
        with pytest.raises(ky.KernelyardError):
            federation.iterate(dict.fromkeys("ab", ky.Update(MODEL, weight=0)))
        federation.job.resume()
        commit = federation.iterate({"c": step, "d": step})
        federation.call("c", PushMetrics(iteration=1, metrics={"accuracy": 0.5}))
    names = [f"{type(event).__name__} {getattr(event, 'client', '')}".strip() for event in heard]
    assert sorted(names[:9]) == sorted(
        [
            "Started",
            "Selected a",
            "Selected b",
            "Joined a",
            "Joined b",
            "Reported a",
            "Reported b",
            "AttemptFailed",
            "Paused",
        ]
    )
    assert (names[9], names[-3:]) == ("Resumed", ["Committed", "Finished", "Evaluated"])
    assert (heard[-3].commit, heard[-1].metrics, heard[-4].weight) == (commit, {"accuracy": 0.5}, 5)


def test_under_privacy_no_event_holds_a_clients_weight_or_metrics():
    heard = []
    with Federation(observed(heard.append, privacy={"epsilon": 1}, **ONE), MODEL) as federation:
        federation.iterate({"a": step})
    assert [(e.weight, e.metrics) for e in heard if isinstance(e, ky.events.Reported)] == [(1, {})]


def test_a_stuck_on_commit_holds_up_neither_the_job_nor_other_observers(served, until):
    release, commits = threading.Event(), []
    service = served(
        MODEL, {"on_commit": lambda commit: release.wait(60) and commits.append(commit.iteration)}, **ONE
    )
    assert (ky.Client(service.url).run(step)["w"][0], commits) == (3, [])
    until(lambda: 'events_total{event="Committed"} 3' in httpx.get(f"{service.url}/v1/metrics").text)
    release.set()
    service.close()
    assert commits == [1, 2, 3]


def test_a_quick_on_commit_comes_before_the_next_plan(served):
    calls = []
    fakes = {
        "on_commit": lambda commit: calls.append(f"commit {commit.iteration}"),
        "plan": lambda iteration: calls.append(f"plan {iteration}") or {},
    }
    ky.Client(served(MODEL, fakes, **ONE).url).run(step)
    assert calls[:5] == ["plan 1", "commit 1", "plan 2", "commit 2", "plan 3"]


def test_an_observer_that_falls_too_far_behind_holds_no_more_models(caplog, monkeypatch):
    monkeypatch.setattr(announcer, "_PATIENCE", 0.001)
    release, heard = threading.Event(), []
    sections = {"compute": {"memory": "1MiB"}, "rounds": {"clients": 1}}
    container = observed(lambda event: release.wait(60) and heard.append(event), **sections)
    with Federation(container, model := {"w": np.zeros(20_000)}) as federation:
        for _ in range(20):
            federation.iterate({"a": ky.Update(model)})
        monkeypatch.undo()
        release.set()
    assert sum(isinstance(event, ky.events.Committed) for event in heard) == 6
    assert "too far behind" in caplog.text


def test_an_async_on_commit_runs_inside_a_notebooks_loop(build, tmp_path):
    commits = []

    async def on_commit(commit):
        await asyncio.sleep(0.01)
        commits.append(commit.iteration)

    async def cell():
        container = build(job={"iterations": 2}, rounds={"clients": 1})
        container.on_commit.override(on_commit)
        container.simulation().run(state_dir=tmp_path)

    asyncio.run(cell())
    assert commits == [1, 2]


@pytest.mark.parametrize("ending", ["lifespan", "blocking", "abandoned"])
def test_an_async_on_commit_finishes_at_shutdown_or_that_is_logged(build, caplog, ending):
    container, finished = build(state="memory", **ONE), []

    async def on_commit(commit):
        await asyncio.sleep(0.5)
        finished.append(commit.iteration)

    async def host():
        http = httpx.AsyncClient(transport=httpx.ASGITransport(service), base_url="http://test/v1")
        await http.post("start_job")
        body = (await http.get("model")).content
        await http.post("update_model", content=body, headers={"Kernelyard-Message": '{"iteration": 1}'})
        if ending == "lifespan":
            async with service.lifespan():
                pass
        elif ending == "blocking":
            service.close()

    container.on_commit.override(on_commit)
    service = container.service(MODEL)
    start = time.monotonic()
    asyncio.run(host())
    service.close()
    assert time.monotonic() - start < 9
    logged = "on_commit failed at the commit of iteration 1" in caplog.text
    assert (finished, logged) == (([1], False) if ending == "lifespan" else ([], True))


def test_the_log_has_a_line_for_each_commit_and_warns_of_a_bad_update(ky_federation, caplog):
    caplog.set_level(logging.DEBUG, "kernelyard")
    clients = dict.fromkeys("abcde", step) | {"f": ky.Update({"w": np.zeros(3)})}
    ky_federation(MODEL).iterate(clients)
    assert "iteration 1 is committed, with 5 updates" in caplog.text
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warning.startswith("iteration 1 goes on without f: its update was refused: tensor 'w' has shape")
