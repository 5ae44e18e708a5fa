"""FedNova and SignSGD, which use only public names, in each way that a job can run."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kernelyard as ky
from kernelyard.app.testing import Federation

EXAMPLES = Path(__file__).parents[1] / "docs/examples"
NAMES = ["fednova", "signsgd"]


@pytest.fixture
def example(build, monkeypatch):
    for name in NAMES:
        monkeypatch.syspath_prepend(EXAMPLES / name)
    return lambda **sections: build(plugins=[f"kernelyard_{name}" for name in NAMES], **sections)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_it_is_short_uses_only_public_names_and_passes_its_contract(name, shell):
    source = (EXAMPLES / name / f"kernelyard_{name}.py").read_text()
    assert len(source.splitlines()) < 60
    assert "kernelyard." not in source
    assert set(re.findall(r"\bky\.(\w+)", source)) <= set(ky.__all__)
    flags = "-q", "-p", "no:cacheprovider", "--confcutdir=.", "-c", "pyproject.toml"
    assert "5 passed" in shell("python", "-m", "pytest", *flags, cwd=EXAMPLES / name).stdout


@pytest.mark.parametrize("correction", ["fednova", ["fednova", "fedprox"], ["scaffold", "fednova"]])
def test_fednova_follows_the_papers_formula(example, correction):
    rng = np.random.default_rng(0)
    base, changes, steps, weights = (
        rng.normal(size=4),
        rng.normal(size=(3, 4)),
        np.array([1, 4, 9]),
        [5, 1, 2],
    )
    clients = {
        str(n): ky.Update(
            {"w": base + changes[n], "running_mean": changes[n]}, weights[n], step_size=steps[n]
        )
        for n in range(3)
    }
    container = example(correction=correction, rounds={"clients": 3})
    with Federation(container, {"w": base, "running_mean": np.zeros(4)}) as federation:
        model = federation.iterate(clients).model
    normalised = np.average(changes / steps[:, None], axis=0, weights=weights)
    np.testing.assert_allclose(model["w"], base + np.average(steps, weights=weights) * normalised)
    np.testing.assert_allclose(model["running_mean"], np.average(changes, axis=0, weights=weights))


def test_signsgd_uploads_a_bit_a_value_over_http_and_loses_nothing(example, listen):
    goal = np.random.default_rng(0).uniform(-1, 1, 8000).astype("float32")
    sections = {
        "state": "memory",
        "server": {"auth": "none"},
        "rounds": {"clients": 2},
        "job": {"iterations": 60},
    }
    with example(compression="sign", **sections).service({"w": np.zeros_like(goal)}) as service:
        url = listen(service, lifespan="off")

        def take_part(name):
            client = ky.Client(url, name, plugins=["kernelyard_signsgd"])
            return client.run(lambda model, plan: ky.Update({"w": model["w"] + goal * (plan.iteration == 1)}))

        with ThreadPoolExecutor() as pool:
            final, _ = pool.map(take_part, "ab")
    np.testing.assert_allclose(final["w"], goal, atol=0.01)
    assert service.ledger.by_kernel()["update_model"]["bytes"] / 120 < 8000 / 8 + 100


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_installed_it_trains_digits_under_run_dask_and_serve(name, tmp_path, shell, spawn, port):
    shutil.copytree(EXAMPLES / name, tmp_path / "plugin")
    flags = "--no-deps", "--no-index", "--no-build-isolation", "--target", "site"
    shell("python", "-m", "pip", "install", *flags, "./plugin")
    job = shutil.move(tmp_path / "plugin/job.yaml", tmp_path)
    site = {"PYTHONPATH": ":".join([str(tmp_path / "site"), *filter(None, sys.path)])}

    def accuracy(output):
        return json.loads(output)["metrics"]["accuracy"]

    local, dask = (
        accuracy(
            shell(
                "kernelyard", "run", job, "--set", f"simulation.executor={executor}", "--json", **site
            ).stdout
        )
        for executor in ("local", "dask")
    )
    assert local == dask > 0.9

    served = "state=memory", "server.auth=none", "rounds.clients=2", f"server.port={port}"
    spawn("kernelyard", "serve", job, *(f"--set={setting}" for setting in served), **site)
    url = f"http://127.0.0.1:{port}"
    joins = [
        spawn("kernelyard", "join", url, "digits", "--share", f"{n}/2", "--json", **site) for n in range(2)
    ]
    assert all(accuracy(join.communicate(timeout=200)[0]) > 0.9 for join in joins)
