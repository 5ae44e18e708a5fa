"""Tells a request that fails but gets further each time from one that gets nowhere."""

from contextvars import ContextVar
from typing import Self

_MAX_RESTARTS = 2

_current: ContextVar["Headway | None"] = ContextVar("headway", default=None)


def reached(measure: str, position: float) -> None:
    """Says how far the request that this thread is sending has come by one measure, such as bytes stored."""
    if headway := _current.get():
        headway.latest[measure] = position


class Headway:
    """Hears what is `reached` within its block, which holds all the tries of one request.

    Only a new furthest position counts. Bytes moved would not do: a server that takes an upload and then
    fails would be tried for ever. A transfer that has to start over counts afresh, but only a few times.
    """

    def __init__(self) -> None:
        self.latest: dict[str, float] = {}
        self._furthest: dict[str, float] = {}
        self._restarts: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def was_made(self) -> bool:
        """Tells whether the request has come further since this was last asked."""
        is_further = False
        for measure, position in self.latest.items():
            furthest = self._furthest.get(measure, 0)
            restarts = self._restarts.get(measure, 0)
            if position > furthest:
                is_further = True
                self._furthest[measure] = position
            elif position < furthest and restarts < _MAX_RESTARTS:
                self._restarts[measure] = restarts + 1
                self._furthest[measure] = position
        self.latest.clear()
        return is_further
