"""How long each command takes, as a new process each time."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import Row, median_time


def command(*arguments, cold=False):
    def work():
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | ({"NUMBA_CACHE_DIR": folder} if cold else {})
            program = Path(sys.executable).absolute().with_name("kernelyard")
            subprocess.run([program, *arguments], cwd=folder, env=env, check=True, capture_output=True)

    return median_time(work, budget=1)


def tensors(folder, count):
    from safetensors.numpy import save_file

    save_file(
        {f"layer{n}.w": np.zeros((3, n % 7), "float16") for n in range(count)},
        path := folder / "m.safetensors",
    )
    return path


def stored_run(folder, iterations):
    """A history in which 100 of 10,000 clients took part each time."""
    (folder / "commits").mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    with (folder / "history.jsonl").open("w") as file:
        for n in range(1, iterations + 1):
            clients = [f"client-{index}" for index in rng.integers(10_000, size=100)]
            print(
                json.dumps({"iteration": n, "time": 0, "clients": clients, "metrics": {"loss": 1 / n}}),
                file=file,
            )
    return folder


def rows(sides):
    import onnx

    yield Row("`--help`", command("--help"), "the limit", 0.5, 1)
    for words in "check digits", "list", "schema", "graph", "init job":
        yield Row(f"`{words}`", command(*words.split()), "one second", 1)
    run = command("run", "digits")
    yield Row("`run digits`", run, "first run, compiling", command("run", "digits", cold=True))
    yield Row(
        "`run digits` on Dask", command("run", "digits", "--set", "simulation.executor=dask"), "`local`", run
    )
    network = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
    yield Row("`split` of ResNet-50", command("split", network, "-o", "out.onnx"), "ten seconds", 10, 1)
    with tempfile.TemporaryDirectory() as name:
        for words, make, usual, what in [
            ("explain", tensors, 1000, "tensors"),
            ("report", stored_run, 500, "iterations"),
        ]:
            few, many = (command(words, make(Path(name), size)) for size in (usual, 10 * usual))
            yield Row(f"`{words}` of {10 * usual:,} {what}", many, f"{usual:,}", few)
