"""Picks the clients of a status that an operator should see. It needs no extra."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from .text import natural_order

Status = Mapping[str, Any]
"""What `/v1/status` answers."""

_STATES = ("selected", "downloading", "training", "uploading", "reported", "waiting", "left", "absent")
_BY_URGENCY = ("left", "uploading", "downloading", "training", "selected", "absent", "reported", "waiting")


def most_urgent(status: Status, limit: int) -> list[str]:
    """Returns the ids of up to `limit` clients, in natural order.

    Clients with an error get up to half of the places. The others go to awaited clients, and then by state.
    """
    clients = status.get("clients", {})
    awaited = set(status.get("waiting_for", ()))

    def urgency(client: str) -> tuple[bool, bool, int]:
        entry = clients[client]
        return client not in awaited, not entry["last_error"], _position(entry["state"], _BY_URGENCY)

    ids = sorted(clients, key=natural_order)
    ranked = sorted(ids, key=urgency)
    failed = [client for client in ranked if clients[client]["last_error"]]
    chosen = set(failed[: limit // 2])
    others = [client for client in ranked if client not in chosen]
    chosen.update(others[: limit - len(chosen)])
    return [client for client in ids if client in chosen]


def count_by_state(status: Status) -> dict[str, int]:
    """Maps each state that any client is in to their number, in the order of a turn."""
    counts = Counter(entry["state"] for entry in status.get("clients", {}).values())
    return {state: counts[state] for state in sorted(counts, key=lambda state: _position(state, _STATES))}


def _position(state: str, states: tuple[str, ...]) -> int:
    """A state that only a later server knows comes last."""
    return states.index(state) if state in states else len(states)
