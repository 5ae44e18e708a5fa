import shutil

import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app.simulation.memories import Memories


@pytest.mark.parametrize("feature", ["correction=none", "correction=scaffold", "compression=top_k"])
def test_a_run_that_fails_halfway_resumes_to_the_same_bytes(outcome, tmp_path, feature):
    common = feature, "job.iterations=9", "simulation.population=14", "simulation.dropout=0.2"
    for stop in 2, 5:
        outcome(*common, "job.state_dir=state", f"job.iterations={stop}")
        with pytest.raises(ky.KernelyardError, match="no data"):
            outcome(
                *common,
                "job.state_dir=state",
                "simulation.dropout=0",
                "rounds.clients=14",
                "job.plan.raises=7",
            )
    np.testing.assert_equal(outcome(*common, "job.state_dir=state"), outcome(*common))
    for commit in sorted(tmp_path.glob("state/commits/*"))[-2:]:
        shutil.rmtree(commit)
    np.testing.assert_equal(outcome(*common, "job.state_dir=state"), outcome(*common))
    assert len(list((tmp_path / "state/clients").iterdir())) < 9


def test_state_that_was_written_for_a_commit_that_never_came_is_dropped(tmp_path):
    def opened(iteration):
        memories = Memories(ky.build_container().state_store(state_dir=tmp_path))
        memories.open(iteration)
        return memories

    memories = opened(0)
    memories.lend("a", "t")["x"] = memories.lend("b", "t")["x/y"] = 1
    memories.save(1)
    memories.committed(1, set())
    memories.lend("a", "t").clear()
    memories.save(2)
    assert [[opened(last).lend(owner, "t") for owner in "ab"] for last in (2, 1)] == [
        [{}, {"x/y": 1}],
        [{"x": 1}, {"x/y": 1}],
    ]


def test_state_that_could_not_be_stored_is_refused_at_once(mixed, tmp_path):
    simulation = mixed().simulation()
    simulation.task.train = lambda model, plan, share: share.state.update(x=object())
    with pytest.raises(ky.KernelyardError, match="only arrays and numbers"):
        simulation.run(state_dir=tmp_path / "state")
