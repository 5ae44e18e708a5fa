from typing import Any

from ..messages.events import Committed
from ..rounds.hooks import OnCommit
from ..rounds.observer import Observer


class CommitHook(Observer):
    """Gives each commit to the host's `on_commit`."""

    events = (Committed,)
    in_step = True
    misses_nothing = True

    def __init__(self, on_commit: OnCommit) -> None:
        self._on_commit = on_commit
        self.__name__ = "on_commit"

    def __call__(self, event: Any) -> object:
        return self._on_commit(event.commit)
