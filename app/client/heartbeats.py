"""Tells the server that a client is alive while it works."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import KernelyardError
from ..messages.requests import Assignment, Heartbeat
from .transport import Transport, TryLater

logger = logging.getLogger("kernelyard")

_AFTER_A_FAILURE = 2.0
_PATIENCE = 5.0


class Heartbeats:
    """Sends them from a thread of its own, which starts at the first assignment that asks for them."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._thread = threading.Thread(target=self._beat, name="kernelyard-heartbeat", daemon=True)
        self._closed = threading.Event()
        self._seconds = 0.0
        self._iteration: int | None = None

    @contextmanager
    def during(self, assignment: Assignment) -> Iterator[None]:
        if assignment.heartbeat:
            self._seconds = assignment.heartbeat
            self._iteration = assignment.iteration
            if self._thread.ident is None:
                self._thread.start()
        try:
            yield
        finally:
            self._iteration = None

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident is not None:
            self._thread.join(_PATIENCE)

    def _beat(self) -> None:
        pause = self._seconds
        while not self._closed.wait(pause):
            pause = self._seconds
            iteration = self._iteration
            try:
                if iteration is not None:
                    self._transport.call_once(Heartbeat(iteration=iteration))
            except (OSError, KernelyardError) as error:  # the turn's own requests will meet it too
                logger.debug("a heartbeat failed: %s", error)
                if isinstance(error, OSError):  # a server that has restarted should soon hear of this client
                    pause = min(pause, _AFTER_A_FAILURE)
                if isinstance(error, TryLater):  # a longer silence would cost this client its place
                    pause = min(self._seconds, max(pause, error.seconds))
