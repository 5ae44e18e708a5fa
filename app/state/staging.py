"""Where a service keeps uploads, from their first byte until their iteration has ended."""

import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from ..files import as_state_error, mapped

_MAX_AT_ONCE = 1024  # IOV_MAX
_NAME = re.compile(r"[0-9a-f]{32}(\.json)?|[0-9]{20}\.log")  # any other file there is the user's own


class Staging(ABC):
    """Holds named files that only grow. They outlast the process, though a power cut may damage them.

    Only the job's owner uses it, from any thread, with one writer for each name at a time. A method that
    fails raises a `StateError`.
    """

    is_lasting: bool
    """False if the files go when it is closed."""

    @abstractmethod
    def opened(self) -> AbstractContextManager[object]:
        """Makes it ready for the length of a block."""

    @abstractmethod
    def append(self, name: str, pieces: Sequence[bytes | memoryview]) -> None:
        """Adds to a file, which is made if it is new. If that fails, the first bytes may have been added."""

    @abstractmethod
    def size(self, name: str) -> int:
        """Returns a file's length, or 0 if there is no such file."""

    @abstractmethod
    def truncate(self, name: str, size: int) -> None:
        """Takes back the end of a file. Nobody may hold those bytes from `read`."""

    @abstractmethod
    def read(self, name: str) -> memoryview:
        """Returns a file's bytes, which take no memory and stay readable after `delete`."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Removes a file, if it is there."""

    @abstractmethod
    def names(self) -> list[str]:
        """Returns the names of all the files, sorted."""


class FolderStaging(Staging):
    """Files in the folder `uploads` under `parent`, or in a temporary folder if there is no parent."""

    _folder: Path

    def __init__(self, parent: Path | None) -> None:
        self._parent = parent
        self.is_lasting = parent is not None

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            with as_state_error("make a folder for uploads"):
                parent = self._parent or stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="kernelyard-")
                )
                self._folder = Path(parent, "uploads")
                self._folder.mkdir(mode=0o700, exist_ok=True)
            yield

    def append(self, name: str, pieces: Sequence[bytes | memoryview]) -> None:
        """Every update passes through here, so this makes as few system calls as it can."""
        with as_state_error(f"keep an upload in {self._folder}"):
            descriptor = os.open(f"{self._folder}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                written = os.writev(descriptor, pieces[:_MAX_AT_ONCE])
                if written < sum(map(len, pieces)):
                    with open(descriptor, "ab", closefd=False) as file:
                        file.write(b"".join(pieces)[written:])
            finally:
                os.close(descriptor)

    def size(self, name: str) -> int:
        with as_state_error(f"read an upload in {self._folder}"):
            try:
                return (self._folder / name).stat().st_size
            except FileNotFoundError:
                return 0

    def truncate(self, name: str, size: int) -> None:
        with as_state_error(f"take back an upload in {self._folder}"):
            os.truncate(self._folder / name, size)

    def read(self, name: str) -> memoryview:
        with as_state_error(f"read an upload in {self._folder}"):
            return mapped(self._folder / name)

    def delete(self, name: str) -> None:
        with as_state_error(f"delete an upload in {self._folder}"):
            (self._folder / name).unlink(missing_ok=True)

    def names(self) -> list[str]:
        with as_state_error(f"list {self._folder}"):
            return sorted(filter(_NAME.fullmatch, os.listdir(self._folder)))
