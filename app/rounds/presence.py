"""Which clients are around to be selected."""

from collections.abc import Callable

from ...config.settings import MAX_CLIENTS
from ..errors import Refusal
from ..messages.events import Event, Joined, Left

_GRACE = 60.0  # longer than a long poll, so that a waiting client is never forgotten


class Presence:
    """A client is present from when it checks in until it leaves, misses a deadline or goes quiet."""

    def __init__(self, deadline: float, emit: Callable[[Event], None]) -> None:
        self._patience = deadline + _GRACE
        self._emit = emit
        self._seen: dict[str, float] = {}

    def see(self, client: str, now: float) -> None:
        if client not in self._seen:
            if len(self._seen) >= MAX_CLIENTS:
                raise Refusal("busy", f"{MAX_CLIENTS:,} clients are already checked in", _GRACE)
            self._emit(Joined(client))
        self._seen[client] = now

    def forget(self, client: str, reason: str) -> None:
        if self._seen.pop(client, None) is not None:
            self._emit(Left(client, reason))

    def clients(self, now: float) -> list[str]:
        """Returns those who are present, sorted."""
        for client in [client for client, seen in self._seen.items() if now - seen > self._patience]:
            self.forget(client, f"it has been silent for {self._patience:g}s")
        return sorted(self._seen)
