"""Real processes over mutual TLS, with all that goes wrong in a real federation, and no operator."""

import json
import signal
import time

import pytest
from safetensors.numpy import load_file

SILENCE = 6
STEPS = {"early": 1, "slow": 10, "killed": 100, "revoked": 1000}
TASK = f"""
import os, time
from pathlib import Path
import numpy as np, kernelyard as ky

class Steps(ky.Task):
    def first_model(self, rng):
        return {{"w": np.zeros(1)}}

    def train(self, model, plan, share):
        site = os.environ["SITE"]
        with open(f"{{site}}.turns", "a") as turns:
            print(plan.iteration, file=turns)
        if site == "slow":
            time.sleep({2 * SILENCE})
        if (site, plan.iteration) in [("killed", 2), ("revoked", 3)]:
            while not Path(f"{{site}}.released").exists():
                time.sleep(0.1)
        return ky.Update({{"w": model["w"] + {STEPS}[site]}})
"""


@pytest.mark.slow
def test_sites_that_are_early_slow_killed_and_revoked_end_with_the_right_model(
    write, shell, spawn, until, port, tmp_path
):
    def join(site):
        return spawn("kernelyard", "join", f"sites/{site}/site.yaml", job, "-o", site, SITE=site)

    def turns(site):
        path = tmp_path / f"{site}.turns"
        return path.read_text().split() if path.exists() else []

    write("steps.py", TASK)
    job = write(
        "job.yaml",
        f"""
        job: {{task: steps:Steps, iterations: 3, state_dir: state}}
        rounds: {{clients: all, silence: {SILENCE}}}
        server: {{port: {port}, enrolment: federation, tls: {{enrolled: true}}}}
        """,
    )
    shell("kernelyard", "enrol", job, *STEPS)
    sites = {"early": join("early")}
    spawn("kernelyard", "serve", job)
    until(lambda: turns("early"))
    time.sleep(3 * SILENCE)
    sites |= {site: join(site) for site in ("slow", "killed", "revoked")}
    until(lambda: "2" in turns("killed"))
    sites["killed"].kill()
    until(lambda: "3" in turns("revoked"))
    shell("kernelyard", "token", "revoke", job, "--client-id", "revoked")
    write("revoked.released", "")

    assert [process.wait(90) for process in sites.values()] == [0, 0, -signal.SIGKILL, 2]
    expected = 1111 / 4 + 1011 / 3 + 11 / 2
    assert [load_file(tmp_path / site)["w"][0] for site in ("early", "slow")] == [expected] * 2
    assert turns("early") == turns("slow") == ["1", "2", "3"]
    history = [json.loads(line) for line in (tmp_path / "state/history.jsonl").read_text().splitlines()]
    assert "silent" in history[-2]["missed"]["killed"]
    assert "revoked" in history[-1]["missed"]["revoked"]
    log = (tmp_path / "process-1.log").read_text()
    assert "iteration 2 goes on without killed" in log
    assert "iteration 3 goes on without revoked" in log
