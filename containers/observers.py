"""Chooses a job's observers."""

from collections.abc import Callable

from ..app.observers.on_commit import CommitHook
from ..app.rounds.hooks import OnCommit
from ..app.rounds.observer import Observe
from ..config.settings import Settings

_ALWAYS = ("log", "summary")


def chosen_observers(
    settings: Settings, observers: Callable[[str], Observe], on_commit: OnCommit | None
) -> list[Observe]:
    """Builds the observers that every job has, then those that the settings list, then the host's hook."""
    kinds = dict.fromkeys([*_ALWAYS, *(choice.kind for choice in settings.observers)])
    return [*map(observers, kinds), *([CommitHook(on_commit)] if on_commit else [])]
