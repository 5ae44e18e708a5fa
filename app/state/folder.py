"""State in a folder, where each commit is a subfolder that appears in one rename."""

import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import Problem, SettingsError, StateError
from ..files import as_state_error, mapped, only_writer, sync_folder, write_file
from ..tensors.encoded import encode
from ..tensors.files import read_model
from .store import Manifest, Snapshot, StateStore

_DRAFT = ".draft"


class FolderStore(StateStore):
    """Files under `job.state_dir`."""

    @cached_property
    def folder(self) -> Path:
        if self.job.state_dir is None:
            raise SettingsError(
                [Problem(("job", "state_dir"), "is required: the job keeps its commits there")]
            )
        return self.job.state_dir.absolute()

    def __str__(self) -> str:
        return str(self.folder)

    @contextmanager
    def owned(self) -> Iterator[None]:
        advice = ". Run one process (no --workers), or give each job a state_dir of its own"
        with ExitStack() as stack:
            with as_state_error(f"use {self} as the state folder"):
                stack.enter_context(only_writer(self.folder, "job", advice))
                self._commits.mkdir(exist_ok=True)
                sync_folder(self.folder)
            yield

    def commit(self, snapshot: Snapshot, *, expected: int | None) -> None:
        draft = self._commits / "draft"
        final = self._place_of(snapshot.iteration)
        with as_state_error(f"write iteration {snapshot.iteration} to {self}"), ExitStack() as undo:
            earlier = self._iterations()
            self.check_latest(max(earlier, default=None), expected)
            undo.callback(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir(exist_ok=True)
            write_file(draft / "model.safetensors", encode(snapshot.model))
            write_file(draft / "optimizer.safetensors", encode(snapshot.state))
            write_file(draft / "commit.json", [snapshot.manifest.model_dump_json().encode()])
            sync_folder(draft)
            if snapshot.iteration in earlier:  # a first model, so a crash here loses nothing
                earlier.remove(snapshot.iteration)
                shutil.rmtree(final.rename(self._commits / f"replaced-{uuid.uuid4().hex}"))
            draft.rename(final)
            undo.callback(final.rename, draft)
            sync_folder(self._commits)
            undo.pop_all()
        for old in [*earlier, snapshot.iteration][: -self.job.keep]:
            shutil.rmtree(self._place_of(old), ignore_errors=True)

    def latest(self) -> Snapshot | None:
        with as_state_error(f"resume from {self}"):
            iterations = self._iterations()
            if not iterations:
                return None
            place = self._place_of(iterations[-1])
            manifest = _read_manifest(place / "commit.json")
            model = read_model(place / "model.safetensors")
            return Snapshot(manifest, model, read_model(place / "optimizer.safetensors"))

    def model_path(self, iteration: int) -> Path:
        return self._place_of(iteration) / "model.safetensors"

    def document_path(self, name: str) -> Path:
        return self.folder / name

    def append(self, journal: str, line: Any) -> None:
        """A last line that a crash cut short is dropped first."""
        path = self.folder / f"{journal}.jsonl"
        with as_state_error(f"append to {path}"):
            with path.open("a+b") as file:
                file.seek(max(0, file.tell() - 1))
                last = file.read(1)
                if last not in (b"", b"\n"):
                    file.truncate(path.read_bytes().rfind(b"\n") + 1)
            write_file(path, [json.dumps(line).encode() + b"\n"], "ab")
            if not last:
                sync_folder(self.folder)

    def lines(self, journal: str) -> list[Any]:
        """A line that is cut short or damaged is passed over."""
        text = self.get(f"{journal}.jsonl") or b""
        values = []
        for line in text.split(b"\n")[:-1]:
            with suppress(ValueError):
                values.append(json.loads(line))
        return values

    def put(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        path = self.folder / name
        draft = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_ident()}{_DRAFT}")
        with as_state_error(f"write {path}"):
            if not path.parent.exists():
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                sync_folder(self.folder)
            try:
                write_file(draft, pieces)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            sync_folder(path.parent)

    def get(self, name: str) -> bytes | None:
        try:  # every request's token is read here, so this avoids `Path` and buffers
            with open(f"{self.folder}/{name}", "rb", buffering=0) as file:
                return file.readall()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StateError(f"can't read {name} in {self}: {error}") from error

    def view(self, name: str) -> memoryview | None:
        with as_state_error(f"read {name} in {self}"), suppress(FileNotFoundError):
            return mapped(self.folder / name)
        return None

    def delete(self, name: str) -> None:
        path = self.folder / name
        with as_state_error(f"delete {path}"), suppress(FileNotFoundError):
            path.unlink()
            sync_folder(path.parent)

    def names(self, group: str) -> list[str]:
        paths = (self.folder / group).glob("*")
        return sorted(f"{group}/{path.name}" for path in paths if path.suffix != _DRAFT)

    @property
    def _commits(self) -> Path:
        return self.folder / "commits"

    def _place_of(self, iteration: int) -> Path:
        return self._commits / f"{iteration:06}"

    def _iterations(self) -> list[int]:
        paths = self._commits.iterdir() if self._commits.exists() else ()
        return sorted(int(path.name) for path in paths if path.name.isdecimal())


def _read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("format",):
            raise StateError(f"{path} has format {first['input']}: it needs a later Kernelyard") from None
        raise StateError(f"{path} is damaged. Move its folder away to resume from the one before") from None
