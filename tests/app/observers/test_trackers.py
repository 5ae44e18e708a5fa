import json
import os
import socket
import sys
import time
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
from dependency_injector.providers import Factory

import kernelyard as ky
from kernelyard.app import testing
from kernelyard.app.messages.requests import PushMetrics
from kernelyard.app.observers import tracker
from kernelyard.app.observers.mlflow import MLflow
from kernelyard.app.observers.tensorboard import TensorBoard
from kernelyard.app.testing import Federation

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

MODEL = {"w": np.zeros(2)}


def needs(*modules):
    return pytest.mark.skipif(not all(map(find_spec, modules)), reason=f"needs {modules}")


needs_tensorboard = needs(*TensorBoard.modules, "tensorboard")
needs_mlflow = needs(*MLflow.modules)


@pytest.fixture(autouse=True)
def _nothing_configured(monkeypatch, tmp_path):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)


def describe():
    return {"settings": {"job.seed": 0}}


@needs_tensorboard
class TestTensorBoard(testing.ObserverContract):
    implementation = Factory(TensorBoard, describe)


@needs_mlflow
@pytest.mark.slow
class TestMLflow(testing.ObserverContract):
    implementation = Factory(MLflow, describe)


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    curves = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return curves, [e.tensor_proto.string_val[0].decode() for e in events.Tensors("settings/text_summary")]


def read_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    [run] = client.search_runs([client.get_experiment_by_name("kernelyard").experiment_id])
    histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {name: sorted((m.step, m.value) for m in history) for name, history in histories.items()}, run


def run_twice(build, folder, observer):
    """Runs one iteration, and then resumes for another with a changed plan."""
    for iteration in 1, 2:
        job = {"iterations": 2, "plan": {"lr": iteration, "api_key": "hunter2"}}
        container = build(job=job, rounds={"clients": 2}, observers=observer)
        with Federation(container, MODEL, folder) as federation:
            a = ky.Update(MODEL, 1, {"loss": 4 * iteration, "recall": [0, 1]})
            commit = federation.iterate({"a": a, "b": ky.Update(MODEL, 3, {"loss": 0})})
            for client, accuracy in ("a", 0), ("b", 1):
                federation.call(client, PushMetrics(iteration=iteration, metrics={"accuracy": accuracy}))
            federation.job.emit(ky.events.Evaluated(iteration, 1, {"accuracy": 0.25}, held_out=True))
            private = {"metrics": {}, "privacy": {"epsilon": iteration}}
            private["client_metrics"] = {} if commit.record.client_metrics else {"a": a.metrics}
            federation.job.emit(
                ky.events.Committed(replace(commit, record=commit.record.model_copy(update=private)))
            )


CURVES = {
    "training/loss": [(1, 1), (2, 2)],
    "training/recall/0": [(1, 0), (2, 0)],
    "training/recall/1": [(1, 1), (2, 1)],
    "clients/a/loss": [(1, 4), (2, 8)],
    "evaluation/accuracy": [(1, 0.5), (2, 0.5)],
    "held_out/accuracy": [(1, 0.25), (2, 0.25)],
    "privacy/epsilon": [(1, 1), (2, 2)],
}


@needs_tensorboard
def test_tensorboard_reads_a_resumed_job_as_one_run(build, tmp_path):
    run_twice(build, tmp_path, "tensorboard")
    curves, settings = read_tensorboard(tmp_path)
    assert {name: curves[name] for name in CURVES} == CURVES
    assert ["job.plan.lr: 1" in text for text in settings] == [True, False]
    assert "hunter2" not in str(settings)


@needs_tensorboard
def test_a_resumed_simulation_adds_no_point_twice(build, tmp_path):
    class Counting(ky.Task):
        def first_model(self, rng):
            return MODEL

        def train(self, model, plan, share):
            return ky.Update({"w": model["w"] + 1}, 1, {"loss": 1})

        def evaluate(self, model):
            return {"w": model["w"][0]}

    for iterations in 1, 3, 3:
        observer = {"kind": "tensorboard", "clients": False, "folder": tmp_path / "own/tensorboard"}
        container = build(job={"iterations": iterations}, observers=observer)
        with container.task.override(Counting()):
            container.simulation().run(state_dir=tmp_path / "state")
    curves, _ = read_tensorboard(tmp_path / "own")
    assert curves.pop("training/loss") == [(1, 1), (2, 1), (3, 1)]
    assert list(curves.values()) == [[(0, 0), (1, 1), (2, 2), (3, 3)]]


@needs_mlflow
@pytest.mark.slow
def test_mlflow_reads_a_resumed_job_as_one_run(build, tmp_path):
    run_twice(build, tmp_path / "state", "mlflow")
    curves, run = read_mlflow(tmp_path / "state")
    assert {name: curves[name] for name in CURVES} == CURVES
    assert (run.info.status, run.info.run_name) == ("FINISHED", "state")
    assert (run.data.params["job.plan.lr"], run.data.tags["changed.job.plan.lr"]) == ("1", "2")
    assert "hunter2" not in str(run.data.params)
    assert os.listdir(tmp_path) == ["state"]


@needs_mlflow
@pytest.mark.slow
def test_mlflow_takes_any_name_and_large_batches_and_replaces_a_run_that_it_lacks(build, tmp_path):
    (tmp_path / "mlflow-run").write_text("0" * 32)
    names = ["top@1", "top#1", "../up", "a//b", "end/", "é:\n"]
    metrics = dict.fromkeys(names, 1) | {"long": [0] * 1000}
    plan = {f"key{n}": n for n in range(120)} | {"long": "x" * 7000}
    container = build(
        job={"plan": plan}, rounds={"clients": 1}, observers={"kind": "mlflow", "clients": False}
    )
    with Federation(container, MODEL, tmp_path) as federation:
        federation.iterate({"a": ky.Update(MODEL, 1, metrics)})
    curves, run = read_mlflow(tmp_path)
    assert (len(curves), run.data.params["job.plan.key119"], run.info.status) == (1006, "119", "KILLED")
    assert (tmp_path / "mlflow-run").read_text() == run.info.run_id


@needs_mlflow
@pytest.mark.slow
@pytest.mark.parametrize("listens", [False, True], ids=["down", "silent"])
def test_a_tracking_server_that_never_answers_holds_up_no_job(shell, listens):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        observer = (
            f"observers={{kind: mlflow, uri: 'http://127.0.0.1:{server.getsockname()[1]}', patience: 1}}"
        )
        began = time.monotonic()
        done = shell("kernelyard", "run", "digits", "--json", "--set", observer, "--set", "job.iterations=2")
    assert time.monotonic() - began < 100  # MLflow's own timeout and retries take minutes
    assert json.loads(done.stdout)["iterations"] == 2
    assert "the mlflow observer could not send" in done.stderr


OFFLINE = """
import os, sys
for name in "PYTEST_CURRENT_TEST", "MLFLOW_DISABLE_TELEMETRY":
    del os.environ[name]

def forbid(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        os._exit(9)

sys.addaudithook(forbid)
import kernelyard as ky
settings = ky.Settings(job={"iterations": 1}, observers=["mlflow", "tensorboard"])
container = ky.build_container(settings)
assert not {"mlflow", "tensorboardX"} & set(sys.modules)
container.simulation().run(state_dir="state")
import mlflow.telemetry
assert mlflow.telemetry.get_telemetry_client() is None
"""


@needs_mlflow
@needs_tensorboard
@pytest.mark.slow
def test_by_default_nothing_connects_and_checking_loads_no_library(shell, tmp_path):
    assert shell(sys.executable, "-c", OFFLINE).stdout == ""
    assert {"mlflow.db", "tensorboard"} <= set(os.listdir(tmp_path / "state"))


@pytest.fixture
def flaky(build, monkeypatch):
    """A federation whose tracker fails while `down` is true."""
    monkeypatch.setattr(tracker, "_SECONDS_APART", 0.01)
    monkeypatch.setattr(tracker, "_MAX_SECONDS_APART", 0.05)

    class Flaky(tracker.Tracker):
        extra, modules, down = "flaky", (), False
        options = tracker.TrackerOptions(clients=False)

        def connect(self):
            self.tries += 1

        def send(self, points):
            if self.down:
                raise OSError("no answer from https://me:hunter2@tracker/")
            self.sent += [point[:3] for point in points]

        def finish(self):
            pass

    observer = Flaky(describe)
    observer.sent, observer.tries = [], 0
    container = build(rounds={"clients": 1})
    container.coordinator.add_kwargs(more_observers=[observer])
    with Federation(container, MODEL) as federation:
        yield federation, observer


def test_what_a_tracker_missed_is_sent_when_it_is_back(flaky, until, caplog, monkeypatch):
    federation, observer = flaky
    monkeypatch.setattr(tracker, "_MAX_WAITING", 2)
    observer.down = True
    for loss in 1, 2, 3:
        federation.iterate({"a": ky.Update(MODEL, 1, {"loss": loss})})
    until(lambda: observer.tries > 3)
    observer.down = False
    assert until(lambda: observer.sent) == [("training/loss", 1, 1), ("training/loss", 2, 2)]
    assert [caplog.text.count(text) for text in ("no answer", "drops new values", "hunter2")] == [1, 1, 0]


def test_evaluations_are_sent_once_they_stop_coming(flaky, until, monkeypatch):
    federation, observer = flaky
    monkeypatch.setattr(tracker, "_SETTLING_SECONDS", 0.05)
    federation.call("a", PushMetrics(iteration=0, metrics={"accuracy": 0.5}))
    assert until(lambda: observer.sent) == [("evaluation/accuracy", 0.5, 0)]


@pytest.mark.parametrize(("kind", "module"), [("mlflow", "mlflow"), ("tensorboard", "tensorboardX")])
def test_a_missing_library_is_a_mistake_in_the_settings(build, monkeypatch, kind, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ky.KernelyardError, match=f"observers: .*needs {module}.*`{kind}` extra"):
        build(observers=kind)


def test_any_observer_can_report_problems_and_others_are_not_built_for_it(build):
    class Picky(ky.Observer):
        def problems(self, settings):
            yield f"can't follow {settings.job.iterations} iterations"

    class Plain(ky.Observer):
        def __init__(self):
            raise AssertionError

    container = ky.Container(settings=ky.Settings(job={"iterations": 7}, observers=["plain", "picky"]))
    container.observers.register("picky", Picky)
    container.observers.register("plain", Plain)
    with pytest.raises(ky.KernelyardError, match=r"observers.*1.*can't follow 7"):
        container.checked()
