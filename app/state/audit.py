"""The audit log, a journal that is only ever added to."""

import time
from typing import Any

from .store import AUDIT, StateStore

__all__ = ["AUDIT", "audit"]


def audit(store: StateStore, action: str, **details: Any) -> None:
    """Appends a line with the time, the action and its details, which are JSON values."""
    store.append(AUDIT, {"time": time.time(), "action": action, **details})
