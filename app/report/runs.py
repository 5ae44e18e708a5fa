"""Reads a run from its store. It takes no lock, so the job may still be going."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ...config.settings import JobSettings
from ..errors import StateError
from ..messages.commit import Record
from ..messages.metrics import Metric
from ..state.archive import EVALUATIONS, HISTORY
from ..state.folder import FolderStore
from ..state.store import StateStore
from ..state.summary import Summary

Curve = dict[int, float]
"""Values by iteration."""


class _Evaluation(BaseModel):
    iteration: int
    metrics: dict[str, Metric]


@dataclass(frozen=True)
class Run:
    name: str
    history: list[Record]
    evaluation: dict[str, Curve]
    training: dict[str, Curve]
    epsilon: Curve
    summary: Summary
    lists: dict[str, list[float]]
    """The last value of each metric that is a list, by its title. Such a metric has no curve."""


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Reads the runs. Each is named by as much of the end of its path as tells it from the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    depth = next(n for n in range(1, 4096) if len({path.parts[-n:] for path in paths}) == len(paths))
    return [read_run(_store_in(path), str(Path(*path.parts[-depth:]))) for path in paths]


def read_run(store: StateStore, name: str, evaluation: dict[str, Any] | None = None) -> Run:
    """Returns the run that a store holds, or raises a `StateError` if its history is damaged.

    `evaluation` is a line that the store's journal may not have gained yet.
    """
    unrecorded = [evaluation] if evaluation else []
    try:
        records = {record.iteration: record for record in map(_record, store.lines(HISTORY))}
        evaluations = list(map(_Evaluation.model_validate, [*store.lines(EVALUATIONS), *unrecorded]))
    except ValidationError as error:
        raise StateError(f"the history in {store} is damaged: {error.errors()[0]['msg']}") from None
    history = [records[iteration] for iteration in sorted(records)]
    evaluations.sort(key=lambda line: line.iteration)
    return Run(
        name=name,
        history=history,
        evaluation=_curves(evaluations),
        training=_curves(history),
        epsilon={record.iteration: record.spent["epsilon"] for record in history if record.spent},
        summary=Summary.read(store),
        lists=_last_lists(evaluations, "evaluation") | _last_lists(history, "training"),
    )


def _store_in(folder: Path) -> StateStore:
    if not (folder / "commits").is_dir():
        raise StateError(f"{folder} holds no run. Give a job's state_dir, such as a folder under runs/")
    return FolderStore(JobSettings(state_dir=folder))


def _record(line: Any) -> Record:
    """Leaves out each client's own metrics. They are most of a history, and no page shows them."""
    return Record.model_validate(line | {"client_metrics": {}} if isinstance(line, dict) else line)


def _curves(lines: Sequence[Record | _Evaluation]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for line in lines:
        for metric, value in line.metrics.items():
            if not isinstance(value, list):
                curves.setdefault(metric, {})[line.iteration] = value
    return curves


def _last_lists(lines: Sequence[Record | _Evaluation], kind: str) -> dict[str, list[float]]:
    lists: dict[str, list[float]] = {}
    for line in lines:
        for metric, value in line.metrics.items():
            if isinstance(value, list):
                lists[f"{metric} ({kind})"] = value
    return lists
