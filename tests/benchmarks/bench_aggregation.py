"""The aggregator, from the first add to the end of the commit, beside Flower, NVFlare and torch.optim."""

from functools import partial

import numpy as np
from harness import Row, in_turns, median_time, peak_megabytes
from models import model, updates

RULES = {
    "fedavg": "fedavg",
    "median": "median",
    "trimmed_mean": {"kind": "trimmed_mean", "trim": 0.2},
    "krum": {"kind": "krum", "byzantine": 2},
}
OPTIMIZERS = {"sgd": {"lr": 0.1, "momentum": 0.9}, "adam": {}, "adamw": {}, "adagrad": {}}


def kernelyard(rule, how, *workload):
    import kernelyard as ky
    from kernelyard.app.tensors.model import Owned

    batch = updates(*workload)
    container = ky.build_container(ky.Settings(aggregation=RULES[rule], rounds={"clients": len(batch)}))
    reused = container.aggregator(batch[0][0])

    def work(aggregator):
        if how == "add":
            for update in batch:
                aggregator.add(*update)
        elif how == "served":
            for update, weight in batch:
                aggregator.accumulator.add(Owned(update), weight)
        else:
            aggregator.add_all(batch)
        aggregator.commit()

    return median_time(work, lambda: [reused if how == "later" else container.aggregator(batch[0][0])])


def kernelyard_memory(count):
    import kernelyard as ky

    update = model("large")
    aggregator = ky.build_container().aggregator(update)
    for _ in range(count):
        aggregator.add(update, 1)
    aggregator.commit()
    return peak_megabytes()


def read_input(*workload):
    from concurrent.futures import ThreadPoolExecutor

    batch = updates(*workload)
    with ThreadPoolExecutor() as pool:
        return median_time(lambda: list(pool.map(lambda pair: [a.max() for a in pair[0].values()], batch)))


def nvflare(size, count, dtype):
    """The faster of its torch and NumPy paths."""
    import torch
    from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper

    def work(batch):
        helper = WeightedAggregationHelper()
        for client, (update, weight) in enumerate(batch):
            helper.add(update, weight, str(client), 0)
        helper.get_result()

    arrays = updates(size, count)
    tensors = [
        ({n: torch.from_numpy(a).to(getattr(torch, dtype)) for n, a in u.items()}, w) for u, w in arrays
    ]
    return min(
        median_time(work, lambda b=b: [b]) for b in ([tensors, arrays] if dtype == "float32" else [tensors])
    )


def flower(rule, *workload):
    """For Krum, the faster of its two implementations."""
    from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
    from flwr.server.strategy import aggregate
    from flwr.serverapp.strategy.multikrum import select_multikrum
    from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords

    results = [(list(update.values()), weight) for update, weight in updates(*workload)]
    if rule == "median":
        return median_time(lambda: aggregate.aggregate_median(results))
    if rule == "trimmed_mean":
        return median_time(lambda: aggregate.aggregate_trimmed_avg(results, 0.2))
    records = [
        RecordDict(
            {"a": ArrayRecord({str(n): Array(a) for n, a in enumerate(u)}), "m": MetricRecord({"w": w})}
        )
        for u, w in results
    ]
    if rule == "fedavg":
        return median_time(lambda: aggregate_arrayrecords(records, "w"))
    times = [median_time(lambda: aggregate_arrayrecords(select_multikrum(records, 2, 1), "w"))]
    return min(
        times + ([median_time(lambda: aggregate.aggregate_krum(results, 2, 0))] if len(results) < 100 else [])
    )


def kernelyard_step(kind):
    import kernelyard as ky

    weights = np.concatenate(list(model("large").values()), axis=None)
    container = ky.build_container(ky.Settings(optimizer={"kind": kind, **OPTIMIZERS[kind]}))
    kernel, pool = (
        container.optimizer_kernels(kind, ky.TensorSpec("float32", weights.shape)),
        container.pool(),
    )
    gradient, state = weights[::-1].copy(), {name: np.zeros_like(weights) for name in kernel.workspaces}
    shards = [slice(start, start + (1 << 18)) for start in range(0, len(weights), 1 << 18)]

    def step(shard):
        kernel.step(weights[shard], gradient[shard], {name: a[shard] for name, a in state.items()}, 2)

    return median_time(lambda: pool.map(step, shards))


def torch_step(kind):
    import torch

    weights = [torch.from_numpy(array).requires_grad_() for array in model("large").values()]
    for weight in weights:
        weight.grad = torch.rand_like(weight)
    name = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad"}[kind]
    return median_time(getattr(torch.optim, name)(weights, fused=True, **OPTIMIZERS[kind]).step)


def rows(sides):
    large = "large", 32, "float32"
    together, by_nvflare, singly, served, by_flower, reading = in_turns(
        lambda: sides.ours(kernelyard, "fedavg", "add_all", *large),
        lambda: sides.peer(nvflare, *large),
        lambda: sides.ours(kernelyard, "fedavg", "add", *large),
        lambda: sides.ours(kernelyard, "fedavg", "served", *large),
        lambda: sides.peer(flower, "fedavg", *large),
        lambda: sides.ours(read_input, *large),
    )
    yield Row("`fedavg`, as served", served, "NVFlare", by_nvflare, 1)
    yield Row("`fedavg`, as served", served, "reading the input", reading)
    yield Row("`fedavg`, `add_all`", together, "NVFlare", by_nvflare, 1.5)
    yield Row("`fedavg`, `add_all`", together, "Flower", by_flower, 5)
    yield Row("`fedavg`, `add_all`", together, "reading the input", reading)
    yield Row("`fedavg`, `add`", singly, "Flower", by_flower, 1.8)
    many, few = (sides.ours(kernelyard_memory, count) for count in (320, 32))
    yield Row("`fedavg`, `add`: peak memory, 320 updates", many, "32 updates", few, 0.95, "MB")
    for rule, target in ("median", 15), ("trimmed_mean", 15), ("krum", 2):
        theirs = sides.peer(flower, rule, *large)
        yield Row(f"`{rule}`", sides.ours(kernelyard, rule, "add_all", *large), "Flower", theirs, target)
        yield Row(
            f"`{rule}`, later iterations", sides.ours(kernelyard, rule, "later", *large), "Flower", theirs
        )
    for kind in OPTIMIZERS:
        ours, theirs = in_turns(
            partial(sides.ours, kernelyard_step, kind), partial(sides.peer, torch_step, kind)
        )
        yield Row(f"`{kind}` step", ours, "fused torch", theirs, 0.9)

    others = {
        "2,000 tiny tensors": ("tiny", 32, "float32"),
        "1,000 clients, 240 KB": ("small", 1000, "float32"),
        "bfloat16": ("large", 32, "bfloat16"),
        "115M values, 8 updates": ("huge", 8, "float32"),
    }
    for name, workload in others.items():
        peers = {"NVFlare": sides.peer(nvflare, *workload)}
        if name != "bfloat16":  # Flower's arrays can't hold it
            peers["Flower"] = sides.peer(flower, "fedavg", *workload)
        best = min(peers, key=peers.get)
        for how in "served", "add_all", "add":
            ours = sides.ours(kernelyard, "fedavg", how, *workload)
            path = "as served" if how == "served" else f"`{how}`"
            yield Row(f"`fedavg`, {path}: {name}", ours, best, peers[best], 1)
        for rule in ("median", "krum") if workload[0] in ("tiny", "small") else ():
            ours = sides.ours(kernelyard, rule, "add_all", *workload)
            yield Row(f"`{rule}`: {name}", ours, "Flower", sides.peer(flower, rule, *workload), 1)
