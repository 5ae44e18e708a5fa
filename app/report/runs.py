"""Reads a run from its state folder. It takes no lock, so the job may still be going."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ...config.settings import JobSettings
from ..errors import StateError
from ..messages.commit import Record
from ..state.archive import EVALUATIONS, HISTORY
from ..state.folder import FolderStore
from ..state.summary import Summary

Curve = dict[int, float]
"""Values by iteration."""


class _Evaluation(BaseModel):
    iteration: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class Run:
    name: str
    history: list[Record]
    evaluation: dict[str, Curve]
    training: dict[str, Curve]
    epsilon: Curve
    summary: Summary


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Reads the runs. Each is named by as much of the end of its path as tells it from the others."""
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    depth = next(n for n in range(1, 4096) if len({path.parts[-n:] for path in paths}) == len(paths))
    return [_read(path, str(Path(*path.parts[-depth:]))) for path in paths]


def _read(folder: Path, name: str) -> Run:
    if not (folder / "commits").is_dir():
        raise StateError(f"{folder} holds no run. Give a job's state_dir, such as a folder under runs/")
    store = FolderStore(JobSettings(state_dir=folder))
    try:
        records = {record.iteration: record for record in map(Record.model_validate, store.lines(HISTORY))}
        evaluations = list(map(_Evaluation.model_validate, store.lines(EVALUATIONS)))
    except ValidationError as error:
        raise StateError(f"the history in {folder} is damaged: {error.errors()[0]['msg']}") from None
    history = [records[iteration] for iteration in sorted(records)]
    epsilon = {record.iteration: record.spent["epsilon"] for record in history if record.spent}
    return Run(name, history, _curves(evaluations), _curves(history), epsilon, Summary.read(store))


def _curves(lines: Sequence[Record | _Evaluation]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for line in sorted(lines, key=lambda line: line.iteration):
        for metric, value in line.metrics.items():
            curves.setdefault(metric, {})[line.iteration] = value
    return curves
