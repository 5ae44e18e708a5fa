"""What it costs a server to hear from 1,000 real clients while they all train, at the default settings."""

import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from bench_serving import free_port, wait_for
from harness import Row, spawn

CLIENTS = 1000
SECONDS = 72
"""Three of each client's heartbeats, whenever it began."""


def train_for_ever(sites):
    import kernelyard as ky

    everyone = threading.Barrier(len(sites), lambda: print("training", flush=True))

    def train(model, plan):
        everyone.wait()
        threading.Event().wait()

    for url, token in sites:
        threading.Thread(target=ky.Client(url, token=token).run, args=[train]).start()


def heartbeats_heard(url, admin):
    import httpx

    lines = httpx.get(f"{url}/v1/metrics", headers={"Authorization": f"Bearer {admin}"}).text.splitlines()
    counts = (line for line in lines if line.startswith("kernelyard_requests_total") and "heartbeat" in line)
    return sum(float(line.split()[-1]) for line in counts if '"200"' in line)


def share_of_a_core():
    import psutil

    import kernelyard as ky

    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        port, job = free_port(), Path(folder, "job.yaml")
        job.write_text(f"job: {{state_dir: state}}\nrounds: {{clients: all}}\nserver: {{port: {port}}}")
        tokens, url = ky.build_container(ky.load_settings(job)).tokens(), f"http://127.0.0.1:{port}"
        sites = [(url, tokens.issue(str(number))) for number in range(CLIENTS)]
        admin = tokens.issue("admin", "admin")
        command = [Path(sys.executable).with_name("kernelyard"), "serve", job]
        processes = [server := subprocess.Popen(command, stderr=subprocess.DEVNULL)]
        try:
            wait_for(port)
            processes.append(clients := spawn(sys.executable, train_for_ever, sites))
            while clients.stdout.readline() != "training\n":
                assert clients.poll() is None, "the clients have stopped"
            before = heartbeats_heard(url, admin)
            percent = psutil.Process(server.pid).cpu_percent(SECONDS)
            assert heartbeats_heard(url, admin) - before >= 2.9 * CLIENTS, "the clients were silent"
            return percent
        finally:
            for process in processes:
                process.kill()
                process.wait()


def rows(sides):
    work = "1,000 clients that send heartbeats: the server's CPU"
    yield Row(work, share_of_a_core(), "the limit", 5, 1, "% of a core")
