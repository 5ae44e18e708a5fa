"""Served iterations with clients that only scale the model, beside Flower's gRPC server.

Each side has a server process, and one process with a thread for each client.
"""

import json
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

from harness import Row, Watch, finish, spawn
from models import model, nudge


def pace(times):
    """The median time between commits. The first iteration, in which clients connect, is not in it."""
    return statistics.median(later - earlier for earlier, later in pairwise(times))


def scale(arrays):
    """Changes every value as cheaply as can be, so that the whole model has to travel."""
    for array in arrays:
        array *= 0.99
    return arrays


def kernelyard_clients(url, tokens, plain=True):
    import logging

    import kernelyard as ky

    def scaled(model, plan):
        scale(model.values())
        return ky.Update(model)

    retries = []
    logging.getLogger("kernelyard").addFilter(retries.append)
    logging.getLogger("kernelyard").setLevel(logging.INFO)
    with ThreadPoolExecutor(len(tokens)) as pool:
        train = scaled if plain else nudge
        list(pool.map(lambda token: len(ky.Client(url, token=token).run(train)), tokens))
    return sum(record.module == "transport" for record in retries)


def kernelyard(size, clients, iterations, features=None):
    """Seconds an iteration, the server's peak megabytes, and the requests that failed."""
    import httpx
    from safetensors.numpy import save_file

    import kernelyard as ky

    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        port, job = free_port(), Path(folder, "job.yaml")
        save_file(model(size), Path(folder, "model.safetensors"))
        sections = {"model": "model.safetensors", "state_dir": "state", "iterations": iterations}
        job.write_text(
            json.dumps(
                {"job": sections, "rounds": {"clients": clients}, "server": {"port": port}} | (features or {})
            )
        )
        tokens, url = ky.build_container(ky.load_settings(job)).tokens(), f"http://127.0.0.1:{port}"
        command = [Path(sys.executable).with_name("kernelyard"), "serve", job]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, Watch(server.pid) as watch:
            try:
                wait_for(port)
                issued = [tokens.issue(str(number)) for number in range(clients)]
                failed = finish(spawn(sys.executable, kernelyard_clients, url, issued, features is None))
                admin = {"Authorization": f"Bearer {tokens.issue('admin', 'admin')}"}
                counts = httpx.get(f"{url}/v1/metrics", headers=admin).text.splitlines()
                refused = [c for c in counts if c.startswith("kernelyard_requests_total") and '="20' not in c]
                failed += sum(float(count.split()[-1]) for count in refused)
            finally:
                server.terminate()
        history = Path(folder, "state/history.jsonl").read_text().splitlines()
        return pace([json.loads(line)["time"] for line in history]), watch.megabytes, failed


def flower_server(port, size, clients, iterations):
    import flwr

    times = []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=clients,
        min_available_clients=clients,
        initial_parameters=flwr.common.ndarrays_to_parameters(list(model(size).values())),
        evaluate_fn=lambda *_: times.append(time.perf_counter()),
    )
    config = flwr.server.ServerConfig(iterations)
    flwr.server.start_server(server_address=f"127.0.0.1:{port}", config=config, strategy=strategy)
    return pace(times[1:])


def flower_clients(port, clients):
    import flwr

    class Scale(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return scale(parameters), 1, {}

    def run(_):
        flwr.client.start_client(
            server_address=f"127.0.0.1:{port}", client=Scale().to_client(), insecure=True
        )

    signal.signal = lambda *_: None  # start_client installs handlers, which only the main thread may do
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(run, range(clients)))


def flower(python, size, clients, iterations):
    port, quiet = free_port(), {"stderr": subprocess.DEVNULL}
    server = spawn(python, flower_server, port, size, clients, iterations, **quiet)
    try:
        wait_for(port)
        with Watch(server.pid) as watch:
            finish(spawn(python, flower_clients, port, clients, **quiet))
        return finish(server), watch.megabytes
    finally:
        server.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(port, seconds=60):
    for _ in range(20 * seconds):
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.05)
    raise TimeoutError(f"nothing listens on port {port}")


def rows(sides):
    for name, workload, memory in [
        ("16 clients, 46 MB", ("large", 16, 5), 10),
        ("100 clients, 240 KB", ("small", 100, 12), None),
    ]:
        ours, theirs = kernelyard(*workload), flower(sides.peers_python, *workload)
        yield Row(f"{name}: an iteration", ours[0], "Flower", theirs[0], 5)
        yield Row(f"{name}: the server's peak memory", ours[1], "Flower", theirs[1], memory, "MB")
    seconds, _, failed = kernelyard("small", 1000, 5)
    if failed:
        raise RuntimeError(f"{failed} requests of 1,000 clients failed")
    yield Row(
        "1,000 clients, 240 KB, no failed request: an iteration",
        seconds,
        "ten times 100 clients",
        10 * ours[0],
    )
