import json
import shutil
import sys
import threading

import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app.errors import StateError
from kernelyard.app.state.folder import FolderStore
from kernelyard.app.testing import Federation

MODEL = {"w": np.zeros(2)}
UPDATE = ky.Update({"w": np.ones(2)})


@pytest.fixture
def start(build, tmp_path):
    """Runs some iterations in the test's folder, and returns its audit log."""

    def start(iterations=0, **sections):
        with Federation(build(**{"rounds": {"clients": 1}} | sections), MODEL, tmp_path) as federation:
            for _ in range(iterations):
                federation.iterate({"a": UPDATE})
        return federation.store.lines("audit")

    return start


def outline(lines):
    return [(line["action"], line.get("iteration")) for line in lines]


@pytest.mark.parametrize("state", ["folder", "memory"])
def test_commits_and_admins_actions_are_logged_in_order(build, tmp_path, state):
    container = build(rounds={"clients": 2, "quorum": 1, "deadline": 5}, state=state)
    with Federation(container, MODEL, tmp_path) as federation:
        federation.job.emit(pause := ky.events.Steered("root", "pause"))
        federation.job.emit(drop := ky.events.Steered("root", "drop", "c"))
        record = federation.iterate({"a": UPDATE, "b": None}).record
        start, *rest = federation.store.lines("audit")
    assert (start["action"], start["iteration"]) == ("start", 0)
    assert rest == [
        {"time": pause.time, "action": "pause", "by": "root"},
        {"time": drop.time, "action": "drop", "by": "root", "client": "c"},
        {"time": record.time, "action": "commit", "iteration": 1, "clients": ["a"], "missed": record.missed},
    ]


def test_the_first_start_records_all_settings_and_later_ones_the_changes(start):
    first = start(job={"plan": {"lr": 1, "gone": 1}})[-1]["changed"]
    assert (first["aggregation.kind"], first["job.plan.lr"]) == ({"new": "fedavg"}, {"new": 1})
    for changed in (
        {"job.plan.lr": {"old": 1, "new": 2}, "job.plan.added": {"new": None}, "job.plan.gone": {"old": 1}},
        {},
    ):
        assert start(job={"plan": {"lr": 2, "added": None}})[-1]["changed"] == changed


@pytest.mark.parametrize(("one", "other"), [("top_k", ["top_k"]), ("none", [])])
def test_another_spelling_of_a_setting_is_no_change(start, one, other):
    start(compression=one, cost={"measurements": "bytes"})
    assert start(compression=other, cost={"measurements": ["bytes"]})[-1]["changed"] == {}


def test_secrets_are_masked(start):
    start(job={"plan": {"api_key": "hunter2", "source": "https://me:hunter2@a/"}})
    lines = start(job={"plan": {"api_key": "hunter3", "source": "https://me:hunter3@b/"}})
    assert list(lines[-1]["changed"]) == ["job.plan.source"]
    assert "hunter" not in json.dumps(lines)


def test_a_start_adds_the_commits_that_a_crash_left_out(start, tmp_path):
    whole = start(3)
    kept = "".join((tmp_path / "audit.jsonl").read_text().splitlines(keepends=True)[:2])
    (tmp_path / "audit.jsonl").write_text(kept + '{"time": 1, "act')
    lines = start(1)
    assert lines[:4] == whole
    assert outline(lines[4:]) == [("start", 3), ("commit", 4)]
    assert outline(start()[6:]) == [("start", 4)]


def test_an_iteration_that_is_made_again_is_logged_again(start, tmp_path):
    start(2)
    shutil.rmtree(tmp_path / "commits/000002")
    assert outline(start(1))[2:] == [("commit", 2), ("start", 1), ("commit", 2)]


def test_a_line_that_could_not_be_written_is_written_later(build, tmp_path, monkeypatch):
    def full(store, journal, line):
        raise StateError("the disk is full")

    with Federation(build(rounds={"clients": 1}), MODEL, tmp_path) as federation:
        federation.wait(0)
        with monkeypatch.context() as patch:
            patch.setattr(FolderStore, "append", full)
            federation.iterate({"a": UPDATE})
        federation.iterate({"a": UPDATE})
    assert outline(federation.store.lines("audit")) == [("start", 0), ("commit", 1), ("commit", 2)]


def test_a_slow_log_holds_up_no_iteration_and_misses_no_commit(build, tmp_path, monkeypatch, caplog):
    released, append = threading.Event(), FolderStore.append

    def slow(store, journal, line):
        assert journal != "audit" or released.wait(9)
        append(store, journal, line)

    class Still(ky.Task):
        def first_model(self, rng):
            return {"w": np.zeros(100_000)}

        def train(self, model, plan, share):
            return ky.Update(model)

    monkeypatch.setattr(FolderStore, "append", slow)
    container = build(job={"iterations": 8}, rounds={"clients": 1}, compute={"memory": "1MiB"})
    with container.task.override(Still()):
        container.simulation().run(lambda iteration, _: iteration == 8 and released.set(), tmp_path)
    lines = map(json.loads, (tmp_path / "audit.jsonl").read_text().splitlines())
    assert outline(lines) == [("start", 0), *(("commit", n) for n in range(1, 9))]
    assert "Auditor is too far behind" in caplog.text


FORKED = """
import os, pathlib, time, numpy as np, kernelyard as ky
from kernelyard.app.testing import Federation

container = ky.build_container(ky.Settings(rounds={"clients": 1}))
with Federation(container, {"w": np.zeros(2)}, pathlib.Path("state")) as federation:
    federation.iterate({"a": ky.Update({"w": np.ones(2)})})
    if not os.fork():
        began = time.monotonic()
        federation.iterate({"a": ky.Update({"w": np.ones(2)})})
        os._exit(time.monotonic() - began > 9)
    assert not os.wait()[1]
"""


@pytest.mark.slow
def test_a_forked_child_logs_its_commit_and_waits_for_no_thread(shell, tmp_path):
    shell(sys.executable, "-c", FORKED)
    lines = map(json.loads, (tmp_path / "state/audit.jsonl").read_text().splitlines())
    assert outline(lines) == [("start", 0), ("commit", 1), ("commit", 2)]
