"""The job behind a service, and the threads that keep its work off the event loop."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from ..errors import Refusal
from ..rounds.dispatcher import Dispatcher

logger = logging.getLogger("kernelyard")

T = TypeVar("T")

_TICK = 0.05  # the clock may be a host's, so it is looked at and not slept on


class Engine:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher, self.job = dispatcher, dispatcher.job
        self.has_started, self.draining, self.changes = False, False, 0
        # Work under the job's lock gets one thread, so that a commit can't fill all the others with waiters.
        self._serial = ThreadPoolExecutor(1, "kernelyard-job")
        self._parallel = ThreadPoolExecutor(16, "kernelyard-request")
        self._waiters: set[asyncio.Future[None]] = set()
        self._stop, self._lock, self._resources = threading.Event(), threading.Lock(), ExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.job.watchers.append(self._wake)
        self.job.run_coroutine = self._on_the_hosts_loop

    @property
    def is_open(self) -> bool:
        return self.has_started and not self._stop.is_set()

    def start(self) -> None:
        with self._lock, ExitStack() as stack:
            if self._stop.is_set():
                raise Refusal("unavailable", "the service is closed")
            if not self.has_started:
                stack.enter_context(self.job)
                ticker = threading.Thread(target=self._tick, name="kernelyard-deadline", daemon=True)
                ticker.start()
                stack.callback(ticker.join)
                self._resources, self.has_started = stack.pop_all(), True

    def drain(self) -> None:
        """Answer the long polls now, and hold no more."""
        self.draining = True
        self._wake()

    def close(self) -> None:
        """Work that is under way finishes first."""
        self._stop.set()
        self.drain()
        for executor in self._serial, self._parallel:
            executor.shutdown()
        with self._lock:
            self._resources.close()

    async def run(self, work: Callable[..., T], *args: Any, exclusive: bool = False) -> T:
        self._loop = asyncio.get_running_loop()
        try:
            future = (self._serial if exclusive else self._parallel).submit(work, *args)
        except RuntimeError:
            raise Refusal("unavailable", "the service is closed") from None
        return await asyncio.wrap_future(future)

    @contextmanager
    def change_after(self, seen: int) -> Iterator[asyncio.Future[None]]:
        """A future that is done once `changes` is past `seen`: an answer of "not yet" may have changed."""
        self._waiters.add(change := asyncio.get_running_loop().create_future())
        if self.changes != seen:
            change.set_result(None)
        try:
            yield change
        finally:
            self._waiters.discard(change)

    def _on_the_hosts_loop(self, coroutine: Any) -> None:
        async def logged() -> None:
            try:
                await coroutine
            except Exception:
                logger.exception("on_commit failed, and the commit stands")

        if self._loop and self._loop.is_running():
            asyncio.run_coroutine_threadsafe(logged(), self._loop)
        else:
            asyncio.run(logged())

    def _wake(self) -> None:
        def release(waiters: list[asyncio.Future[None]]) -> None:
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

        self.changes += 1
        waiting = self._waiters.copy()
        for loop in {waiter.get_loop() for waiter in waiting}:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(release, [w for w in waiting if w.get_loop() is loop])

    def _tick(self) -> None:
        flushed = dict.fromkeys(self.job.tables.values(), self.job.clock())
        while not self._stop.wait(_TICK):
            try:
                self.job.advance()
                for table, last in flushed.items():
                    if (now := self.job.clock()) - last >= (table.settings.flush_interval or math.inf):
                        flushed[table] = now
                        table.flush()
            except Exception:
                logger.exception("the job failed to advance")
