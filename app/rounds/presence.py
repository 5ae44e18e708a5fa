"""Which clients are around to be selected."""

from collections.abc import Collection, Iterable

from ...config.settings import MAX_CLIENTS
from ..errors import Refusal
from .hooks import Clock

_GRACE = 60.0  # longer than a long poll, so that a waiting client is never forgotten


class Presence:
    """A client is present from when it checks in until it misses a deadline or goes quiet."""

    def __init__(self, clock: Clock, deadline: float) -> None:
        self._clock, self._patience = clock, deadline + _GRACE
        self._seen: dict[str, float] = {}

    def see(self, client: str) -> None:
        if len(self._seen) >= MAX_CLIENTS and client not in self._seen:
            raise Refusal("busy", f"{MAX_CLIENTS:,} clients are already checked in", _GRACE)
        self._seen[client] = self._clock()

    def settle(self, selected: Iterable[str], reported: Collection[str]) -> None:
        for client in selected:
            if client in reported:
                self._seen[client] = self._clock()
            else:
                self._seen.pop(client, None)

    def clients(self) -> list[str]:
        since = self._clock() - self._patience
        self._seen = {client: seen for client, seen in self._seen.items() if seen >= since}
        return sorted(self._seen)
