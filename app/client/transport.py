"""How a client's requests reach its job."""

import logging
import random
import time
from abc import ABC, abstractmethod
from typing import Any

from ..errors import ConnectionFailed
from ..messages.requests import Request

logger = logging.getLogger("kernelyard")

_FIRST_PAUSE = 0.05
_MAX_PAUSE = 5.0


class Transport(ABC):
    """Carries one client's requests, one at a time, except that a `Heartbeat` comes from another thread."""

    @abstractmethod
    def call(self, request: Request) -> Any:
        """Returns the reply, which may be `pending`.

        It raises the server's `Refusal`, or an `OSError` for trouble that may pass.
        """

    def call_once(self, request: Request) -> Any:
        """Does what `call` does, with no second try."""
        return self.call(request)

    def close(self) -> None:  # noqa: B027
        """Releases what it holds."""


class Retrying(Transport):
    """Sends a request again after an `OSError`, with backoff, for up to `patience` seconds."""

    def __init__(self, transport: Transport, patience: float) -> None:
        self.transport = transport
        self._patience = patience

    def call(self, request: Request) -> Any:
        pause = _FIRST_PAUSE
        give_up = None
        while True:
            try:
                return self.transport.call(request)
            except OSError as error:
                if give_up is None:
                    give_up = time.monotonic() + self._patience
                    logger.info(
                        "%s did not answer %s, trying again: %s", self.transport, request.kernel, error
                    )
                left = give_up - time.monotonic()
                if left <= 0:
                    message = f"gave up on {self.transport} after {self._patience:g}s: {error}"
                    raise ConnectionFailed(message) from error
            time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))
            pause = min(2 * pause, _MAX_PAUSE)

    def call_once(self, request: Request) -> Any:
        return self.transport.call_once(request)

    def close(self) -> None:
        self.transport.close()
