"""The state folder: the latest commits, each a folder that appears in one rename, and the history."""

import logging
import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from ...config.settings import Settings
from ..errors import StateError, TensorError
from ..files import Journal, as_state_error, only_writer, sync_folder, write_file
from ..tensors.files import read_model
from ..tensors.model import Model, Shapes, specs_of
from ..tensors.wire import encode
from .commit import Commit, Published, Record

logger = logging.getLogger("kernelyard")


class Manifest(BaseModel):
    format: Literal[1] = 1
    job: str
    task: str | None
    protocol: str
    record: Record


class Store:
    """Holds the folder's lock from `__enter__` to `__exit__`."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.job = folder, uuid.uuid4().hex
        self.history = Journal(folder / "history.jsonl")
        self.evaluations = Journal(folder / "evaluations.jsonl")
        self._commits, self._keep = folder / "commits", settings.job.keep
        self._task = settings.job.task.kind if settings.job.task else None
        self._protocol = settings.protocol.kind

    def __enter__(self) -> Self:
        advice = ". Run one process (no --workers), or give each job a state_dir of its own"
        with as_state_error(f"use {self.folder} as the state folder"), ExitStack() as stack:
            stack.enter_context(only_writer(self.folder, "job", advice))
            self._commits.mkdir(exist_ok=True)
            sync_folder(self.folder)
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def model_path(self, iteration: int) -> Path:
        return self._commits / f"{iteration:06}" / "model.safetensors"

    def resume(self, like: Model) -> tuple[Commit, Model] | None:
        """The last commit and its optimizer state, if this folder holds the same job."""
        if not (stored := self._stored()):
            return None
        with as_state_error(f"resume from {stored[-1]}"):
            manifest = self._manifest(stored[-1] / "commit.json")
            if manifest.task and self._task and manifest.task != self._task:
                raise self._another_job(f"its task is {manifest.task}, not {self._task}")
            if manifest.protocol != self._protocol:
                raise self._another_job(f"its protocol is {manifest.protocol}, not {self._protocol}")
            model = read_model(stored[-1] / "model.safetensors")
            try:
                Shapes(specs_of(like)).arrays(model)
            except TensorError as error:
                raise self._another_job(f"its tensors differ: {error}") from None
            optimizer = stored[-1] / "optimizer.safetensors"
            self.job, record = manifest.job, manifest.record
            if record.iteration > max((line["iteration"] for line in self.history.read()), default=0):
                self.history.append(record.model_dump())
            return Commit(Published(model), record), read_model(optimizer)

    def counted(self, until: int) -> dict[str, int]:
        """The last iteration, up to `until`, that each client was counted in."""
        clients = {line["iteration"]: line["clients"] for line in self.history.read()}
        return {client: number for number in sorted(clients) if number <= until for client in clients[number]}

    def save(self, commit: Commit, optimizer_state: Model) -> None:
        """When this returns the commit is on disk. When it raises, the one before is still the last."""
        draft, final = self._commits / "draft", self.model_path(commit.iteration).parent
        manifest = Manifest(job=self.job, task=self._task, protocol=self._protocol, record=commit.record)
        with as_state_error(f"write iteration {commit.iteration} to {self.folder}"), ExitStack() as undo:
            undo.callback(shutil.rmtree, draft, ignore_errors=True)
            draft.mkdir(exist_ok=True)
            write_file(draft / "model.safetensors", commit.model.encoded)
            write_file(draft / "optimizer.safetensors", encode(optimizer_state))
            write_file(draft / "commit.json", [manifest.model_dump_json().encode()])
            sync_folder(draft)
            draft.rename(final)
            undo.callback(final.rename, draft)
            sync_folder(self._commits)
            undo.pop_all()
        if commit.iteration:
            self.note(self.history, commit.record.model_dump())
        for old in self._stored()[: -self._keep]:
            shutil.rmtree(old, ignore_errors=True)

    def note(self, journal: Journal, line: object) -> None:
        """Append to a journal. The commits don't depend on it, so a failure is only logged."""
        try:
            journal.append(line)
        except OSError as error:
            logger.error("can't append to %s: %s", journal.path, error)

    def _stored(self) -> list[Path]:
        return sorted((p for p in self._commits.iterdir() if p.name.isdecimal()), key=lambda p: int(p.name))

    def _manifest(self, path: Path) -> Manifest:
        try:
            return Manifest.model_validate_json(path.read_bytes())
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("format",):
                raise StateError(f"{path} has format {first['input']}: it needs a later Kernelyard") from None
            raise StateError(
                f"{path} is damaged. Move its folder away to resume from the one before"
            ) from None

    def _another_job(self, reason: str) -> StateError:
        return StateError(f"{self.folder} holds another job, as {reason}. Choose another job.state_dir")
