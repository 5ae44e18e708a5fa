"""The memory of a server and of a client, as multiples of a large model.

Memory is the peak that the system can't take back: anonymous and shared pages, read every few milliseconds.
"""

import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from bench_serving import free_port, wait_for
from harness import Row, Watch, finish, spawn
from models import nudge

STAGES = {
    "`int8`": {"compression": "int8"},
    "`top_k`": {"compression": "top_k"},
    "`scaffold`": {"correction": "scaffold"},
    "`privacy` at the client": {"privacy": {"noise_multiplier": 1, "noise_at": "client"}},
    "`secure`": {"protocol": "secure"},
}


def write_model(path, megabytes):
    """A quarter of it is one tensor, as an embedding is."""
    from kernelyard.app.tensors.encoded import encode
    from kernelyard.app.tensors.source import TensorSource
    from kernelyard.app.tensors.spec import TensorSpec

    class Random(TensorSource):
        def read(self, name, span):
            return np.random.default_rng(span.start).random(span.stop - span.start, np.float32)

    values = megabytes * 250_000
    sizes = [values // 4, *[values // 100] * 75]
    with path.open("wb") as file:
        file.writelines(encode(Random(TensorSpec("float32", (n,), f"t{i}") for i, n in enumerate(sizes))))


def client(url, name):
    import kernelyard as ky

    ky.Client(url, name).run(nudge)


def job(megabytes, clients, iterations, sections):
    """The server's peak, the largest client's, and the seconds that it all took."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        port, file = free_port(), Path(folder, "job.yaml")
        write_model(Path(folder, "model.safetensors"), megabytes)
        common = {
            "job": {"model": "model.safetensors", "state_dir": "state", "iterations": iterations, "keep": 1},
            "rounds": {"clients": clients, "silence": "10m"},
            "server": {"port": port, "auth": "none"},
            "compute": {"memory": "256MiB"},
        }
        file.write_text(json.dumps(common | sections))

        def take_part(name):
            process = spawn(sys.executable, client, f"http://127.0.0.1:{port}", str(name))
            with Watch(process.pid) as watch:
                finish(process)
            return watch.megabytes

        start = time.monotonic()
        command = [Path(sys.executable).with_name("kernelyard"), "serve", file]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, Watch(server.pid) as watch:
            try:
                wait_for(port, seconds=600)
                with ThreadPoolExecutor(clients) as pool:
                    peaks = list(pool.map(take_part, range(clients)))
            finally:
                server.terminate()
        return watch.megabytes, max(peaks), time.monotonic() - start


def rows(sides):
    def row(work, peak, model, most):
        return Row(f"{work}: {peak / model:.2f}x the model", peak, "the model", model, 1 / most, "MB")

    for clients in 3, 12:
        server, one, _ = job(1000, clients, 2, {"optimizer": "adam"})
        yield row(f"1 GB, Adam, {clients} clients: the server", server, 1000, 0.6)
    yield row("1 GB: a client", one, 1000, 1.5)
    for name, sections in STAGES.items():
        server, one, _ = job(1000, 3 if "protocol" in sections else 1, 2, sections)
        yield row(f"1 GB, {name}: the server", server, 1000, 0.6)
        yield row(f"1 GB, {name}: a client", one, 1000, 3.5)
    server, one, _ = job(8000, 1, 1, {})
    yield row("8 GB, one client: the server", server, 8000, 0.6)
    yield row("8 GB: a client", one, 8000, 1.5)
