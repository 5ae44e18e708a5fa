"""Slow work holds up nobody else, and a commit that fails leaves everything as it was."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from safetensors.numpy import save

import kernelyard as ky
from kernelyard.app.state.memory import MemoryStateStore
from kernelyard.app.testing import Federation

MODEL = {"w": np.zeros(2)}


class Gate:
    """Once it is `shut`, whoever passes waits until it is opened."""

    def __init__(self):
        self.shut, self.reached, self.opened = False, threading.Event(), threading.Event()

    def __call__(self, result=None):
        if self.shut:
            self.reached.set()
            assert self.opened.wait(60)
        return result


class GatedStore(MemoryStateStore):
    def __init__(self, gate):
        super().__init__(ky.Settings().job)
        self.gate = gate

    def commit(self, snapshot, *, expected):
        self.gate()
        super().commit(snapshot, expected=expected)


def caller(service, name):
    http = httpx.Client(base_url=f"{service.url}/v1", headers={"Kernelyard-Client": name}, timeout=20)
    http.start = lambda: http.post("start_job").json()["state"]
    http.upload = lambda value, iteration=1: (
        http.post(
            "update_model",
            content=save({"w": np.full(2, float(value))}),
            headers={"Kernelyard-Message": f'{{"iteration": {iteration}}}'},
        ).status_code
    )
    return http


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.opened.set()


def test_requests_are_answered_while_a_commit_is_written(served, gate):
    service = served(MODEL, {"state_store": GatedStore(gate)}, rounds={"clients": 1}, server={"auth": "none"})
    a, b = caller(service, "a"), caller(service, "b")
    gate.shut = a.start() == "train"
    with ThreadPoolExecutor() as pool:
        upload = pool.submit(a.upload, 1)
        assert gate.reached.wait(20)
        assert (b.start(), b.upload(5), b.get("status").json()["iteration"]) == ("wait", 409, 0)
        assert b.get("model").headers["Kernelyard-Message"] == '{"iteration": 0}'
        assert b.post("push_metrics", json={"iteration": 0, "metrics": {"loss": 1}}).status_code == 200
        assert not upload.done()
        gate.opened.set()
        assert (upload.result(), service.model["w"][0]) == (200, 1)


def test_a_buffered_update_that_comes_during_a_commit_is_kept(served, gate):
    sections = {
        "protocol": {"kind": "buffered", "size": 1},
        "rounds": {"clients": 2},
        "server": {"auth": "none"},
    }
    service = served(MODEL, {"state_store": GatedStore(gate)}, **sections)
    a, b = caller(service, "a"), caller(service, "b")
    gate.shut = a.start() == b.start() == "train"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(a.upload, 1)
        assert gate.reached.wait(20)
        second = pool.submit(b.upload, 2)
        with pytest.raises(TimeoutError):
            second.result(0.2)
        gate.opened.set()
        assert (first.result(), second.result()) == (200, 200)
    assert service.model["w"][0] == pytest.approx(1 + 2 / 2**0.5)


def test_updates_are_taken_while_the_selection_thinks(served, gate):
    fakes = {"selection": lambda candidates, draw: gate(candidates)}
    service = served(MODEL, fakes, rounds={"clients": 3}, server={"auth": "none"})
    a, b = caller(service, "a"), caller(service, "b")
    gate.shut = a.start() == "train"
    with ThreadPoolExecutor() as pool:
        late = pool.submit(b.start)
        assert gate.reached.wait(20)
        assert (a.start(), a.upload(1), a.get("status").json()["reported"]) == ("train", 200, 1)
        gate.opened.set()
        assert late.result() == "train"


def test_the_model_is_served_while_the_plan_is_made(served, gate):
    service = served(MODEL, {"plan": lambda iteration: gate({})}, server={"auth": "none"})
    a, b = caller(service, "a"), caller(service, "b")
    gate.shut = True
    with ThreadPoolExecutor() as pool:
        first = pool.submit(a.start)
        assert gate.reached.wait(20)
        assert b.post("push_metrics", json={"iteration": 0, "metrics": {"loss": 1}}).status_code == 200
        assert b.get("model").status_code == 200
        gate.opened.set()
        assert first.result() == "train"


@pytest.mark.parametrize(
    "sections", [{"correction": "scaffold"}, {"privacy": {"noise_multiplier": 0, "quantile": 0.5}}]
)
def test_a_commit_that_is_not_stored_changes_neither_the_optimizer_nor_the_stages(build, sections):
    def history(failures):
        def write():
            if failures and failures.pop():
                raise ky.StateError("the disk is full")

        container = build(optimizer="adam", rounds={"clients": 1}, **sections)
        container.state_store.override(store := GatedStore(write))
        with Federation(container, MODEL) as federation:
            for _ in range(3):
                federation.iterate({"a": lambda model, plan: ky.Update({"w": model["w"] + 1}, step_size=1)})
        return dict(store.latest().model), store.latest().state

    np.testing.assert_equal(history([False, True, False, True, True, False, False]), history([]))


class Secret(ky.RoundKernel):
    roles = ("admin",)
    max_bytes = 100

    class request(ky.Request):
        reply = ky.Reply
        text: str = ""
        tensors: ky.Tensors = None

    def handle(self, job, client, request):
        return ky.Reply()


@pytest.mark.kernelyard(rounds={"extra": f"{__name__}:Secret"})
@pytest.mark.parametrize(
    ("client", "role", "fields", "code"),
    [
        ("a", "client", {}, "forbidden"),
        ("a\n", "admin", {}, "malformed"),
        ("a", "admin", {"text": "x" * 2**20}, "too_large"),
        ("a", "admin", {"tensors": {"x": np.zeros(13)}}, "too_large"),
    ],
)
def test_the_test_kit_has_the_roles_and_limits_of_http(ky_federation, client, role, fields, code):
    federation = ky_federation(MODEL)
    assert federation.call("a", Secret.request(), role="admin") == ky.Reply()
    with pytest.raises(ky.Refusal) as refusal:
        federation.call(client, Secret.request(**fields), role)
    assert refusal.value.code == code
