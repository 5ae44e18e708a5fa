"""The observers, and which of them a job has."""

from collections.abc import Callable
from typing import Any

from dependency_injector.providers import Factory, Provider

from ..app.observers.audit import Auditor
from ..app.observers.log import Log
from ..app.observers.mlflow import MLflow
from ..app.observers.on_commit import CommitHook
from ..app.observers.summary import SummaryWriter
from ..app.observers.tensorboard import TensorBoard
from ..app.rounds.hooks import OnCommit
from ..app.rounds.observer import Observe
from ..config.settings import Settings

_ALWAYS = ("log", "summary", "audit")


def observers_with(describe: Provider[Any]) -> dict[str, Any]:
    """Returns the kinds. `describe` provides a function that gives the container's settings and wiring."""
    return {
        "log": Log,
        "summary": Factory(SummaryWriter, describe),
        "audit": Factory(Auditor, describe),
        "tensorboard": Factory(TensorBoard, describe),
        "mlflow": Factory(MLflow, describe),
    }


def chosen_observers(
    settings: Settings, observers: Callable[[str], Observe], on_commit: OnCommit | None
) -> list[Observe]:
    """Builds the observers that every job has, then those that the settings list, then the host's hook."""
    kinds = dict.fromkeys([*_ALWAYS, *(choice.kind for choice in settings.observers)])
    return [*map(observers, kinds), *([CommitHook(on_commit)] if on_commit else [])]
