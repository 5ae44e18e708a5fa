"""A served job among clients that misbehave, with a server that is killed now and then."""

import itertools
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import kernelyard as ky

pytestmark = pytest.mark.slow

ITERATIONS = 1000


class Vanished(Exception):
    pass


def test_a_thousand_iterations_lose_no_commit_and_leak_nothing(write, spawn, port, tmp_path, until):
    save_file({"w": np.zeros(20_000, "float32")}, tmp_path / "first.safetensors")
    job = {"model": "first.safetensors", "state_dir": "state", "iterations": ITERATIONS}
    rounds = {"clients": 3, "quorum": 1, "deadline": "60ms", "max_failures": 1000}
    write(
        "job.yaml",
        json.dumps({"job": job, "rounds": rounds, "server": {"port": port, "auth": "none", "stall": 0.1}}),
    )
    url, over, seen, faults = f"http://127.0.0.1:{port}", threading.Event(), set(), set()

    def train(model, plan):
        """Each commit adds one, so the model tells how many it holds."""
        assert (model["w"] == plan.iteration - 1).all()
        seen.add(plan.iteration - 1)
        return ky.Update({"w": model["w"] + 1})

    def unreliable(rng):
        def misbehave(model, plan):
            faults.add(fault := rng.choice(["stall", "vanish", "nan", "shape", *[None] * 26]))
            if fault == "vanish":
                raise Vanished
            time.sleep(0.1 * (fault == "stall"))
            rubbish = {"nan": model["w"] * np.nan, "shape": model["w"][:1]}
            return ky.Update({"w": rubbish[fault]}) if fault in rubbish else train(model, plan)

        for life in itertools.count():
            with suppress(Vanished, ky.Refusal):
                return ky.Client(url, f"{rng.random()}-{life}", patience=60).run(misbehave)
        return None

    def babble(rng):
        head = b'POST /v1/update_model HTTP/1.1\r\nHost: a\r\nKernelyard-Message: {"iteration": 1}\r\n'
        while not over.wait(0.01):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1) as line:
                line.sendall(
                    rng.choice([b"", head, head + b"Content-Length: 500\r\n\r\n"])
                    + rng.randbytes(rng.choice([99, 500]))
                )
                time.sleep(rng.choice([0, 0, 0.15]))

    def usage(server, iteration):
        until(lambda: max(seen, default=-1) >= iteration)
        process = psutil.Process(server.pid)
        return process.memory_info().rss, process.num_fds()

    with ThreadPoolExecutor(8) as pool:
        try:
            pool.submit(babble, random.Random(0))
            finals = [pool.submit(ky.Client(url, name, patience=60).run, train) for name in "ab"]
            finals += [pool.submit(unreliable, random.Random(seed)) for seed in range(2)]
            for iteration in 30, 120, 210, 300:
                usage(server := spawn("kernelyard", "serve", "job.yaml"), iteration)
                server.kill()
                server.wait()
                assert max(int(path.name) for path in tmp_path.glob("state/commits/0*")) >= max(seen)
            server = spawn("kernelyard", "serve", "job.yaml")
            early, late = usage(server, 450), usage(server, ITERATIONS - 20)
            assert all((final.result(60)["w"] == ITERATIONS).all() for final in finals)
        finally:
            over.set()
    assert len(faults) == 5
    assert late[0] - early[0] < 5e6
    assert late[1] - early[1] < 8
    history = (tmp_path / "state/history.jsonl").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in history] == list(range(1, ITERATIONS + 1))
