"""Writes that survive a crash."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import StateError


def write_file(path: Path, pieces: Iterable[bytes | memoryview], mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turn a failing disk into a `StateError`."""
    try:
        yield
    except OSError as error:
        raise StateError(f"can't {action}: {error}") from error


class Journal:
    """A file of one JSON value a line. A line that a crash cut short is dropped."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[Any]:
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise StateError(f"{self.path} is damaged: {error}") from error

    def append(self, value: Any) -> None:
        with self.path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
        write_file(self.path, [json.dumps(value).encode() + b"\n"], "ab")
