"""A pull and an Adagrad push on 4M rows of 64, beside peers that hold the whole table in memory."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from bench_serving import free_port, wait_for
from harness import Row

ROWS, DIM = 4_000_000, 64


def batches(trace, size, count):
    rng = np.random.default_rng(0)
    if trace == "text":
        text = subprocess.run(
            ["bible", "-l100000", "gen1:1-rev22:21"], capture_output=True, check=True
        ).stdout
        return np.resize(np.unique_inverse(re.findall(rb"[a-z]+", text.lower()))[1], (count, size))
    if trace == "uniform":
        return rng.integers(ROWS, size=(count, size))
    chances = np.cumsum(np.arange(1, ROWS + 1) ** -1.05)
    return rng.permutation(ROWS)[np.searchsorted(chances, rng.random((count, size)) * chances[-1])]


def per_id(step, trace, size, count):
    """The mean over the later half of the batches, so that rare, large writes count."""
    ids, gradients = batches(trace, size, count), np.full((size, DIM), 0.01, np.float32)
    for number, batch in enumerate(ids):
        if number == count // 2:
            start = time.perf_counter()
        step(batch, gradients)
    return (time.perf_counter() - start) / ids[count // 2 :].size


def kernelyard(store, capacity, *workload):
    """Seconds an id, the hit rate, and megabytes that the system can't take back."""
    import kernelyard as ky

    with ExitStack() as stack:
        folder, port = stack.enter_context(tempfile.TemporaryDirectory(dir=Path.cwd())), free_port()
        stores = {"redis": {"kind": "redis", "url": f"redis://127.0.0.1:{port}"}, "http": "memory"}
        table = {"dim": DIM, "capacity": capacity, "store": stores.get(store, store)}
        job = {"state_dir": folder, "task": "digits"}
        settings = ky.Settings(tables={"t": table}, job=job, server={"port": port})
        container = ky.build_container(settings)
        if store in stores:
            Path(folder, "job.yaml").write_text(settings.model_dump_json(exclude_unset=True))
            redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
            command = (
                redis
                if store == "redis"
                else [Path(sys.executable).with_name("kernelyard"), "serve", "job.yaml"]
            )
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder, **quiet)).kill)
            wait_for(port)
        remote = store == "http" and ky.Client(
            f"http://127.0.0.1:{port}", token=container.tokens().issue("a")
        )
        table = stack.enter_context(remote.table("t") if remote else container.embedding_table("t"))
        # Every row is in the store, as theirs are in memory, and the cache is full of changed ones.
        for ids in np.arange(ROWS + capacity if store not in stores else 0).reshape(-1, 1250) % ROWS:
            table.push(ids, np.zeros((len(ids), DIM), np.float32))
        seconds = per_id(lambda ids, gradients: (table.pull(ids), table.push(ids, gradients)), *workload)
        held = int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024 / 1e6
        return seconds, None if remote else table.statistics.hit_rate, held


def lru_hit_rate(capacity, *workload):
    rows, hits, total = OrderedDict.fromkeys(range(ROWS - capacity, ROWS)), 0, 0
    for batch in batches(*workload):
        distinct = dict.fromkeys(batch.tolist())
        hits, total = hits + sum(map(rows.__contains__, distinct)), total + len(distinct)
        for key in distinct:
            rows[key] = rows.pop(key, None)
        while len(rows) > capacity:
            rows.popitem(last=False)
    return hits / total


def sparse_embedding(*workload):
    import torch

    torch.sparse.check_sparse_tensor_invariants.disable()
    table = torch.nn.Embedding(ROWS, DIM, sparse=True)
    optimizer = torch.optim.Adagrad(table.parameters())

    def step(ids, gradients):
        optimizer.zero_grad()
        table(torch.from_numpy(ids)).backward(torch.from_numpy(gradients))
        optimizer.step()

    return per_id(step, *workload)


def fbgemm(*workload):
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    specs = [(ROWS, DIM, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)]
    table = ops.SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=ops.OptimType.EXACT_ADAGRAD)
    offsets = torch.arange(workload[1] + 1)
    return per_id(
        lambda ids, g: table(torch.from_numpy(ids), offsets).backward(torch.from_numpy(g)), *workload
    )


def rows(sides):
    zipf, peers = ("zipf", 16384, 600), {}
    for name, store, capacity, workload, target in [
        ("Zipf", "memory", 1_000_000, zipf, 3),
        ("Zipf", "disk", 200_000, ("zipf", 16384, 240), 0.7),
        ("Zipf, once old segments are cleaned", "disk", 200_000, ("zipf", 16384, 3600), 0.7),
        ("uniform", "memory", 1_000_000, ("uniform", 16384, 200), None),
        ("Zipf in batches of 64", "memory", 1_000_000, ("zipf", 64, 10_000), None),
        ("the King James Bible", "memory", 1250, ("text", 1024, 770), None),
        ("Zipf", "redis", 200_000, ("zipf", 16384, 200), None),
        ("Zipf", "http", 1_000_000, ("zipf", 16384, 200), None),
    ]:
        if not (shutil.which("bible") and shutil.which("redis-server")):
            raise RuntimeError("this suite needs Debian's bible-kjv and redis-server")
        if (key := workload[:2]) not in peers:
            shorter = *key, min(workload[2], 200 if key[1] > 1024 else 2000)
            peers[key] = min(
                (sides.peer(peer, *shorter), peer.__name__) for peer in (fbgemm, sparse_embedding)
            )
        seconds, hit_rate, held = sides.ours(kernelyard, store, capacity, *workload)
        work = f"{name}, capacity {capacity:,}, `{store}`"
        yield Row(f"{work}: an id", seconds, peers[key][1], peers[key][0], target)
        if store == "disk" and workload[2] < 1000:
            yield Row(f"{work}: memory", held, "the whole table", ROWS * DIM * 8 / 1e6, None, "MB")
        if store in ("memory", "disk") and key[1] > 64 and workload[2] < 1000:
            exact = 100 - 100 * sides.ours(lru_hit_rate, capacity, *workload)
            yield Row(f"{work}: misses", 100 - 100 * hit_rate, "exact LRU", exact, 0.995, "%")
