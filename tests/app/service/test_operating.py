"""What an operator sees and does, and what clients are told, over real sockets."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save

import kernelyard as ky


def w(value):
    return {"w": np.full(100_000, value, "float32")}


def step(model, plan):
    return ky.Update({"w": model["w"] + 1})


def client_of(service, name):
    return ky.Client(service.url, token=service.tokens.issue(name))


@pytest.fixture
def service(served):
    return served(w(0), rounds={"clients": 2}, job={"iterations": 3})


@pytest.fixture
def admin(service):
    return service.caller("root", "admin")


def test_only_admins_see_other_clients_names(service, admin):
    north, south, _ = (service.caller(name) for name in ("north", "south", "west"))
    north.start(), south.start(), north.upload(w(1))
    status = admin.get("status").json()
    states = {name: client["state"] for name, client in status["clients"].items()}
    assert states == {"north": "reported", "south": "selected", "west": "absent"}
    assert status["waiting_for"] == ["south"]
    assert status["clients"]["north"]["last_seen"] == pytest.approx(time.time(), abs=60)
    admin.post("pause")
    seen = north.get("status").text + json.dumps(north.start())
    assert [name for name in ("north", "south", "west", "root") if name in seen] == ["north"]
    for method, route in ("POST", "stop"), ("POST", "drop"), ("GET", "page"):
        assert north.request(method, route).status_code == 403


@pytest.mark.parametrize("deadline", [None, 60])
def test_an_upload_that_moves_is_shown_and_waited_for(served, until, deadline):
    service = served(w(0), rounds={"clients": 2, "deadline": deadline, "silence": 100})
    quick, slow = service.caller("quick"), service.caller("slow")
    quick.start(), slow.start(), quick.upload(w(1))
    body = save(w(3))
    with slow.begin(len(body)) as connection:
        for end in range(100_000, len(body), 100_000):
            connection.sendall(body[end - 100_000 : end])
            progress = {"direction": "upload", "bytes": end, "total": len(body)}
            until(lambda progress=progress: service.status()["clients"]["slow"]["transfer"] == progress)
            service.clock.advance(90)
            assert quick.start()["state"] == "wait"
        connection.sendall(body[end:])
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert service.model["w"][0] == 2


def test_stop_gives_clients_the_last_commit_and_resume_undoes_it(service, admin, until):
    def train(model, plan):
        if plan.iteration == 2:
            until(lambda: service.status()["state"] == "finished")
        return step(model, plan)

    with ThreadPoolExecutor() as pool:
        finals = [pool.submit(client_of(service, name).run, train) for name in "ab"]
        until(lambda: service.status()["iteration"] == 1)
        assert admin.post("stop").json()["reason"] == "stopped by root"
        assert [final.result(60)["w"][0] for final in finals] == [1, 1]
    assert admin.post("resume").json()["state"] == "running"


def test_a_drop_frees_a_place_and_a_wrong_name_gets_a_hint(service, admin):
    north, south, west = (service.caller(name) for name in ("north", "south", "west"))
    assert [caller.start()["state"] for caller in (north, south, west)] == ["train", "train", "wait"]
    assert "south" in admin.post("drop", json={"client": "suoth"}).text
    assert admin.post("drop", json=[]).json()["code"] == "malformed"
    assert admin.post("drop", json={"client": "south"}).status_code == 200
    assert (south.start()["state"], west.start()["state"]) == ("wait", "train")


def test_a_revoked_clients_place_goes_to_one_that_is_waiting(service, caplog):
    north, south, west = (service.caller(name) for name in ("north", "south", "west"))
    north.start(), south.start()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(west.start, 30)
        service.tokens.revoke("south")
        assert waiting.result()["state"] == "train"
    assert "revoked" in service.status()["clients"]["south"]["last_error"]


def test_a_client_whose_train_raises_says_so_without_its_data(service, until, caplog):
    def train(model, plan):
        raise KeyError("patient 4711")

    with pytest.raises((KeyError, ky.KernelyardError)):
        client_of(service, "a").run(train)
    assert "KeyError" in service.status()["clients"]["a"]["last_error"]
    until(lambda: "goes on without a" in caplog.text)
    assert "4711" not in caplog.text + json.dumps(service.status()["clients"]["a"]["last_error"])


def test_a_client_sends_heartbeats_while_it_trains(served, until):
    service = served(w(0), rounds={"clients": 1, "silence": 0.4}, job={"iterations": 1})

    def train(model, plan):
        for _ in range(4):
            service.clock.advance(0.3)
            until(lambda: time.time() - service.status()["clients"]["a"]["last_seen"] < 0.1)
        assert service.status()["waiting_for"] == ["a"]
        return step(model, plan)

    assert client_of(service, "a").run(train)["w"][0] == 1


def test_a_waiting_client_logs_why(service, until, caplog, monkeypatch):
    monkeypatch.setattr("kernelyard.app.client.connection._WAIT", 1)
    caplog.set_level(logging.INFO, "kernelyard")
    service.pause()
    with ThreadPoolExecutor() as pool:
        final = pool.submit(client_of(service, "a").run, step)
        until(lambda: "waiting: the job is paused" in caplog.text)
        service.stop()
        assert final.result(60)["w"][0] == 0


def test_evaluate_can_tell_the_commits_apart(served):
    service = served(w(0), rounds={"clients": 1}, job={"iterations": 3})
    seen = []

    def evaluate(model, plan):
        seen.append((plan.iteration, model["w"][0]))
        return ky.Evaluation({"loss": np.float32(1)})

    client_of(service, "a").run(step, evaluate)
    assert seen == [(0, 0), (1, 1), (2, 2), (3, 3)]


def test_two_processes_with_one_token_are_both_warned_of(served, until, caplog):
    service = served(w(0), rounds={"clients": 1}, job={"iterations": 2})
    token, both = service.tokens.issue("a"), threading.Barrier(2)

    def train(model, plan):
        if plan.iteration == 1:
            both.wait(60)
        return step(model, plan)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: ky.Client(service.url, token=token).run(train), range(2)))
    until(lambda: "two processes are taking part as a" in caplog.text)
    assert any("process" in r.message for r in caplog.records if r.module == "session")


def test_an_admins_pause_outlasts_a_restart(served, service, admin):
    admin.post("pause")
    for state in "paused", "running":
        service.close()
        service = served(w(0), job={"state_dir": service.folder})
        assert service.status()["state"] == state
        service.resume()
