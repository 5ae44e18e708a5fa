"""Threads for loops that release the GIL.

Numba's own pools can abort under concurrent callers or after a fork.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class _Borrowed(threading.local):
    seconds = 0.0


_borrowed = _Borrowed()


def cpu_seconds() -> float:
    """CPU time of this thread, plus that of all the work it has handed to a pool."""
    return time.thread_time() + _borrowed.seconds


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Shares work between the calling thread and helpers, which start when they are first needed."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self._helpers: dict[int, ThreadPoolExecutor] = {}  # by process, as threads don't survive a fork

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`work` of each item, in order. Nothing is still running when this returns or raises."""
        helpers = min(self.threads, len(items)) - 1
        if helpers < 1:
            return [work(item) for item in items]
        results: list[Any] = [None] * len(items)
        queue = enumerate(items)

        def drain() -> float:
            start = time.thread_time()
            try:
                for index, item in queue:
                    results[index] = work(item)
            finally:
                list(queue)  # after a failure, leaves the others nothing more to take
            return time.thread_time() - start

        futures = [self._executor().submit(drain) for _ in range(helpers)]
        try:
            drain()
        finally:
            started = [future for future in futures if not future.cancel()]
            wait(started)
        _borrowed.seconds += sum(future.result() for future in started)
        return results

    def close(self) -> None:
        if executor := self._helpers.pop(os.getpid(), None):
            executor.shutdown()

    def _executor(self) -> ThreadPoolExecutor:
        if (process := os.getpid()) not in self._helpers:
            self._helpers[process] = ThreadPoolExecutor(self.threads - 1, "kernelyard-kernel")
        return self._helpers[process]
