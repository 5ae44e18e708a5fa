"""Runs each side of a comparison in a process of its own, in that side's environment."""

import json
import os
import re
import resource
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

OFFLINE = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "ORT_DISABLE_TELEMETRY": "1"}


@dataclass
class Row:
    """Lower figures are better, so the ratio is theirs over ours."""

    work: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None
    unit: str = "s"

    @property
    def met(self):
        return self.target is None or self.theirs / self.ours >= self.target

    def __str__(self):
        target = "" if self.target is None else f"{self.target:.3g}x{'' if self.met else ', missed'}"
        figures = self._show(self.ours), self.peer, self._show(self.theirs), f"{self.theirs / self.ours:.3g}x"
        return f"| {' | '.join([self.work, *figures, target])} |"

    def _show(self, value):
        if self.unit != "s":
            return f"{value:,.4g} {self.unit}"
        scale, unit = next((s, u) for s, u in [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (0, "ns")] if value >= s)
        return f"{value / (scale or 1e-9):.3g} {unit}"


class Sides:
    def __init__(self, peers_python):
        self.peers_python = peers_python

    def ours(self, function, *args):
        return _result(sys.executable, function, args)

    def peer(self, function, *args):
        return _result(self.peers_python, function, args)


def in_turns(*measures, rounds=3):
    """The best figure of each. Taking turns spreads the drift of a shared machine over all sides."""
    return [min(figures) for figures in zip(*([m() for m in measures] for _ in range(rounds)), strict=True)]


def spawn(python, function, *args, **options):
    """Start `function(*args)` in a new process, which prints the result as its last line."""
    code = (
        f"import json, sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); "
        f"import {function.__module__} as m; "
        f"print('\\n' + json.dumps(m.{function.__name__}(*json.loads(sys.argv[1]))))"
    )
    command = [python, "-P", "-c", code, json.dumps(args)]
    return subprocess.Popen(command, env=os.environ | OFFLINE, stdout=subprocess.PIPE, text=True, **options)


def finish(process):
    output, _ = process.communicate()
    if process.returncode:
        raise RuntimeError(f"a benchmark process failed: {output}")
    return json.loads(output.splitlines()[-1])


def _result(python, function, args):
    return finish(spawn(python, function, *args))


def median_time(work, prepare=lambda: (), budget=2.0):
    """The median of at least three runs, after one that warms up. `prepare` is not timed."""
    times = []
    while len(times) < 4 or (sum(times[1:]) < budget and len(times) < 16):
        arguments = prepare()
        start = time.perf_counter()
        work(*arguments)
        times.append(time.perf_counter() - start)
        del arguments
    return statistics.median(times[1:])


def peak_megabytes(process="self"):
    """Linux hands `ru_maxrss` down from the parent, so it is read from /proc there."""
    status = Path(f"/proc/{process}/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class Watch:
    """Follows a process's anonymous and shared memory, which the system can't take back, for a block."""

    def __init__(self, process):
        self.megabytes = 0.0
        self._status = Path(f"/proc/{process}/status")
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def _follow(self):
        with suppress(OSError):  # the process has ended
            while not self._done.wait(0.005):
                kibibytes = re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", self._status.read_text(), re.M)
                self.megabytes = max(self.megabytes, sum(map(int, kibibytes)) * 1024 / 1e6)
