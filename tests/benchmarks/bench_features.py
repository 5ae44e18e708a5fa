"""Each feature on a model that nothing was tuned to: in Python, at ten times the size, and over HTTP."""

import tempfile
import time
from pathlib import Path

import bench_serving
from harness import Row, peak_megabytes
from models import model, nudge

CLIENTS = 7
FEATURES = {
    "plain": {},
    "`adam`": {"optimizer": "adam"},
    "`trimmed_mean`": {"aggregation": "trimmed_mean"},
    "`bulyan`": {"aggregation": "bulyan", "rounds": {"clients": CLIENTS, "quorum": CLIENTS}},
    "`buffered`": {"protocol": "buffered"},
    "`int8`": {"compression": "int8"},
    "`top_k`": {"compression": "top_k"},
    "`scaffold`": {"correction": "scaffold"},
    "`privacy`": {"privacy": {"noise_multiplier": 1}},
    "`secure`": {"protocol": "secure"},
}


def in_python(size, dtype, features):
    """Seconds an iteration, the clients' halves and the commit included, and the peak megabytes."""
    import kernelyard as ky
    from kernelyard.app.testing import Federation

    container, times = ky.build_container(ky.Settings(**{"rounds": {"clients": CLIENTS}} | features)), []
    with (
        tempfile.TemporaryDirectory(dir=Path.cwd()) as folder,
        Federation(container, model(size, dtype), Path(folder)) as federation,
    ):
        for _ in range(5):
            federation.iterate(dict.fromkeys(map(str, range(CLIENTS)), nudge))
            times.append(time.perf_counter())
    return bench_serving.pace(times[1:]), peak_megabytes()


def rows(sides):
    for name, features in FEATURES.items():
        (usual, _), (large, peak) = (
            sides.ours(in_python, size, "float32", features) for size in ("odd", "odd x10")
        )
        if not features:
            plain, plain_peak = usual, peak
            halves = sides.ours(in_python, "odd", "float16", features)[0]
            yield Row("plain, float16", halves, "float32", usual)
        else:
            yield Row(name, usual, "plain", plain)
            yield Row(f"{name}, ten times the model: peak memory", peak, "plain", plain_peak, None, "MB")
        yield Row(f"{name}, ten times the model", large, "ten times the usual", 10 * usual)
        yield Row(
            f"{name}, over HTTP", bench_serving.kernelyard("odd", CLIENTS, 8, features)[0], "in Python", usual
        )
