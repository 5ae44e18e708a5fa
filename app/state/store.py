"""The interface to all that a job stores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ...config.options import Configurable
from ...config.settings import JobSettings
from ..errors import StateError
from ..messages.commit import Record
from ..tensors.model import Model


class Manifest(BaseModel, frozen=True):
    """Says which job a commit belongs to, and how it came about. A store keeps it as JSON."""

    format: Literal[1] = 1
    job: str
    task: str | None
    protocol: str
    record: Record


@dataclass(frozen=True)
class Snapshot:
    """All that a job needs to go on from one commit. Its arrays never change."""

    manifest: Manifest
    model: Model
    state: Model
    """The optimizer's state, and the stages'."""

    @property
    def iteration(self) -> int:
        return self.manifest.record.iteration


class StateStore(Configurable, ABC):
    """Holds a job's commits, its journals, and its documents, such as tokens.

    Only the owner commits. Any process may use the other methods, from any thread. What a method has
    written survives a crash once it returns. A method that fails raises a `StateError`.
    """

    def __init__(self, job: JobSettings, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self.job = job

    @property
    def folder(self) -> Path | None:
        """A lasting folder on this machine, for tables and scratch files, if the store has one."""
        return None

    @abstractmethod
    def owned(self) -> AbstractContextManager[object]:
        """Makes the caller the only owner for the length of a block, or raises a `StateError`."""

    @abstractmethod
    def commit(self, snapshot: Snapshot, *, expected: int | None) -> None:
        """Stores a snapshot whole, or not at all. The last `job.keep` are kept.

        `expected` is the iteration of the latest commit, or None if there should be none yet. Iteration 0
        may follow itself, and then replaces the first model.
        """

    @abstractmethod
    def latest(self) -> Snapshot | None:
        """Returns the last snapshot that was stored."""

    def model_path(self, iteration: int) -> Path | None:
        """Returns the file that holds a commit's model, if it is in one."""
        return None

    def document_path(self, name: str) -> Path | None:
        """Returns the file that holds a document, if it is in one."""
        return None

    @abstractmethod
    def append(self, journal: str, line: Any) -> None:
        """Adds a JSON value to the end of a journal."""

    @abstractmethod
    def lines(self, journal: str) -> list[Any]:
        """Returns a journal's values in order. One that was never written has none."""

    @abstractmethod
    def put(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Stores or replaces a document, whole or not at all. Its name is `file` or `group/file`."""

    @abstractmethod
    def get(self, name: str) -> bytes | None:
        """Returns a document, or None if there is none of that name."""

    def view(self, name: str) -> memoryview | None:
        """Returns a document that may be large. A store that can map it takes no memory for it."""
        data = self.get(name)
        return None if data is None else memoryview(data)

    @abstractmethod
    def delete(self, name: str) -> None:
        """Removes a document, if it is there."""

    @abstractmethod
    def names(self, group: str) -> list[str]:
        """Returns the whole names of a group's documents, sorted."""

    def check_latest(self, latest: int | None, expected: int | None) -> None:
        """Raises a `StateError` if a commit would not follow the one that its job knows of."""
        if latest != expected:
            raise StateError(f"the last commit in {self} is {latest}, and this job expected {expected}")
