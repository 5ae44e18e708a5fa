"""Transfers through a poor link: a real fine-tuning step beside Flower, and a link that keeps being cut.

distilgpt2 is fine-tuned once, and each side's one client then replays the trained weights. What is measured
runs from the end of one training to the start of the next: an upload, a commit and a download. Flower's
server takes the update as it is, and stores nothing.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np
from bench_serving import free_port, wait_for
from harness import Row, spawn

sys.path.append(str(Path(__file__).parents[1]))
import links

RATE = 100e6 / 8
QUIET = {"stderr": subprocess.DEVNULL}


def fine_tune(folder):
    """Saves the weights before and after 20 steps of AdamW, with the defaults of transformers' Trainer."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def save(name):
        weights = {key: tensor.detach().numpy() for key, tensor in module.named_parameters()}
        np.savez(Path(folder, name), **weights)

    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    text = subprocess.check_output(["bible", "-l100000", "gen1:1-gen9:29"], text=True)
    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(module.parameters(), lr=5e-5, weight_decay=0)
    save("before")
    for batch in tokens[0, : 20 * 2 * 64].reshape(20, 2, 64):
        module(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    save("after")


def weights(folder, name, dtype):
    """In bfloat16 they are the rounded float32 weights, as after training in mixed precision."""
    with np.load(Path(folder, f"{name}.npz")) as file:
        return {key: file[key].astype(dtype) for key in file}


def for_flower(model):
    """Flower can't serialize bfloat16, so it gets the same bits as integers."""
    return [array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array for array in model.values()]


def tell_of_training():
    print("training", flush=True)
    sys.stdin.readline()


def kernelyard_client(url, token, folder, dtype):
    import kernelyard as ky

    def train(model, plan):
        tell_of_training()
        return ky.Update(trained)

    trained = weights(folder, "after", dtype)
    ky.Client(url, token=token).run(train)


def flower_client(port, folder, dtype):
    import flwr

    class Replay(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            tell_of_training()
            return trained, 1, {}

    trained = for_flower(weights(folder, "after", dtype))
    flwr.client.start_client(server_address=f"127.0.0.1:{port}", client=Replay().to_client(), insecure=True)


def flower_server(port, folder, dtype):
    import flwr

    class AsItIs(flwr.server.strategy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            return results[0][1].parameters, {}

    first = flwr.common.ndarrays_to_parameters(for_flower(weights(folder, "before", dtype)))
    strategy = AsItIs(
        fraction_evaluate=0, min_fit_clients=1, min_available_clients=1, initial_parameters=first
    )
    config = flwr.server.ServerConfig(2)
    flwr.server.start_server(server_address=f"127.0.0.1:{port}", config=config, strategy=strategy)


@contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def served(model):
    """Gives the URL of a job of two iterations, and the token of its one client."""
    from safetensors.numpy import save_file

    import kernelyard as ky

    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        port, job = free_port(), Path(folder, "job.yaml")
        save_file(model, Path(folder, "model.safetensors"))
        sections = {"model": "model.safetensors", "state_dir": "state", "iterations": 2}
        job.write_text(json.dumps({"job": sections, "rounds": {"clients": 1}, "server": {"port": port}}))
        with running(subprocess.Popen([Path(sys.executable).with_name("kernelyard"), "serve", job], **QUIET)):
            wait_for(port)
            yield f"http://127.0.0.1:{port}", ky.build_container(ky.load_settings(job)).tokens().issue("site")


def between_trainings(link, python, function, *args):
    """Starts a client, and returns the seconds and the bytes from its first training to its second."""
    with running(spawn(python, function, *args, stdin=subprocess.PIPE, **QUIET)) as client:
        await_training(client)
        link.rate = RATE
        start, carried = time.perf_counter(), link.total
        print(file=client.stdin, flush=True)
        await_training(client)
        return time.perf_counter() - start, link.total - carried


def await_training(client):
    if "training\n" not in client.stdout:
        raise RuntimeError("a client stopped before it trained")


def kernelyard(folder, dtype):
    """The first download is slow too, since the client learns its link's rate from it."""
    with served(weights(folder, "before", dtype)) as (url, token), links.relay(url, rate=RATE) as link:
        return between_trainings(link, sys.executable, kernelyard_client, link.url, token, folder, dtype)


def flower(python, folder, dtype):
    port = free_port()
    with (
        running(spawn(python, flower_server, port, folder, dtype, **QUIET)),
        links.relay(f"http://127.0.0.1:{port}") as link,
    ):
        wait_for(port)
        return between_trainings(link, python, flower_client, link.port, folder, dtype)


def bytes_of_a_job(cut_every):
    """The values are 50 MB of random bits, so that no difference shortens either run."""
    import kernelyard as ky

    rng = np.random.default_rng(0)

    def noise():
        return {"w": (rng.integers(0, 2**32, 12_500_000, np.uint32) & 0xBFFF_FFFF).view(np.float32)}

    with served(noise()) as (url, token), links.relay(url, rate=4 * RATE, cut_every=cut_every) as link:
        ky.Client(link.url, token=token).run(lambda model, plan: ky.Update(noise()))
        return link.total


def rows(sides):
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as folder:
        sides.ours(fine_tune, folder)
        for dtype, smaller, faster in [("float32", 1.5, 1.4), ("bfloat16", 4, 3)]:
            ours, theirs = kernelyard(folder, dtype), flower(sides.peers_python, folder, dtype)
            work = f"a fine-tuning step of distilgpt2 in {dtype} at 100 Mbit/s, up and down"
            yield Row(f"{work}: bytes", ours[1] / 1e6, "Flower", theirs[1] / 1e6, smaller, "MB")
            yield Row(f"{work}: time", ours[0], "Flower", theirs[0], faster)
    cut, sound = bytes_of_a_job(20_000_000) / 1e6, bytes_of_a_job(None) / 1e6
    yield Row("two iterations of 50 MB, cut every 20 MB: bytes", cut, "a sound link", sound, 1 / 1.2, "MB")
