"""State that lasts only as long as the process."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ...config.settings import JobSettings
from ..errors import StateError
from .store import Snapshot, StateStore


@dataclass
class Shelf:
    """What a memory store holds. Stores that share one see the same job, as stores on one folder do."""

    snapshot: Snapshot | None = None
    journals: dict[str, list[str]] = field(default_factory=dict)
    documents: dict[str, bytes] = field(default_factory=dict)
    ownership: threading.Lock = field(default_factory=threading.Lock)


class MemoryStateStore(StateStore):
    """Nothing is written. The state lasts as long as its container, and holds only the last commit."""

    def __init__(self, job: JobSettings, shelf: Shelf | None = None) -> None:
        super().__init__(job)
        self._shelf = shelf or Shelf()

    def __str__(self) -> str:
        return "the memory store"

    @contextmanager
    def owned(self) -> Iterator[None]:
        if not self._shelf.ownership.acquire(blocking=False):
            raise StateError(f"{self} is in use by another job, and can have only one writer")
        try:
            yield
        finally:
            self._shelf.ownership.release()

    def commit(self, snapshot: Snapshot, *, expected: int | None) -> None:
        latest = self._shelf.snapshot
        self.check_latest(latest.iteration if latest else None, expected)
        self._shelf.snapshot = snapshot

    def latest(self) -> Snapshot | None:
        return self._shelf.snapshot

    def append(self, journal: str, line: Any) -> None:
        self._shelf.journals.setdefault(journal, []).append(json.dumps(line))

    def lines(self, journal: str) -> list[Any]:
        return [json.loads(line) for line in self._shelf.journals.get(journal, ())]

    def journals(self) -> list[str]:
        return sorted(self._shelf.journals)

    def put(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        self._shelf.documents[name] = b"".join(pieces)

    def get(self, name: str) -> bytes | None:
        return self._shelf.documents.get(name)

    def delete(self, name: str) -> None:
        self._shelf.documents.pop(name, None)

    def names(self, group: str) -> list[str]:
        return sorted(name for name in list(self._shelf.documents) if name.startswith(f"{group}/"))

    def documents(self) -> list[str]:
        return sorted(self._shelf.documents)
