"""Copies a job from one store to another while it runs."""

import shutil
from collections.abc import Iterable
from typing import Any

from ..errors import StateError
from ..files import as_state_error
from ..tensors.encoded import BLOCK, Published
from ..tensors.space import pieces
from .store import AUDIT, RECORDS, Snapshot, StateStore

_TRIES = 200
_TENSORS = ".safetensors"
_DATABASES = (".db", ".db-journal", ".db-wal", ".db-shm")
"""An observer's database changes in place, so a copy of it might be torn."""


def copy_job(source: StateStore, target: StateStore) -> list[int]:
    """Copies a job into an empty store, as it stood at one commit. Returns the iterations that were copied.

    It takes no lock on the source. Everything is checked as it is read, so damage is never copied.
    """
    snapshots, tensors = _pinned(source)
    latest = None
    with target.owned():
        for snapshot in snapshots:
            target.commit(
                Snapshot(snapshot.manifest, Published(snapshot.model), snapshot.state), expected=latest
            )
            latest = snapshot.iteration
        for name, data in tensors.items():
            _put(source, target, name, data)
        copy_documents(source, target)
        for journal in source.journals():
            lines = source.lines(journal)
            # A protocol's journal stays whole: what clients have revealed can't be taken back.
            target.extend(journal, _up_to(latest or 0, journal, lines) if journal in RECORDS else lines)
    return [snapshot.iteration for snapshot in snapshots]


def copy_documents(source: StateStore, target: StateStore) -> None:
    """Copies the documents that belong to no commit, such as tokens and keys."""
    for name in source.documents():
        if not name.endswith((_TENSORS, *_DATABASES)) and (data := source.view(name)) is not None:
            _put(source, target, name, data)


def _pinned(source: StateStore) -> tuple[list[Snapshot], dict[str, memoryview]]:
    """Takes hold of the kept commits, and of the tensors that go with them, such as clients' memories.

    A job removes such tensors only after the commits that need them. So if a commit is still there once the
    tensors are held, none that it needs was missed.
    """
    for _ in range(_TRIES):
        tensors = _held(source, (name for name in source.documents() if "/" not in name))
        iterations = source.iterations()  # after the best model, so that this is never ahead of them
        if not iterations:
            raise StateError(f"{source} holds no commit")
        tensors |= _held(source, (name for name in source.documents() if "/" in name))
        snapshots = [snapshot for iteration in iterations[::-1] if (snapshot := source.snapshot(iteration))]
        if snapshots:
            return snapshots[::-1], tensors
    raise StateError(
        f"{source} removes its commits faster than they can be read. Raise job.keep, or pause it"
    )


def _held(source: StateStore, names: Iterable[str]) -> dict[str, memoryview]:
    """Small documents are copied, since each one that is mapped keeps a file open."""
    views = ((name, source.view(name)) for name in names if name.endswith(_TENSORS))
    return {name: memoryview(bytes(view)) if len(view) < BLOCK else view for name, view in views if view}


def _put(source: StateStore, target: StateStore, name: str, data: memoryview) -> None:
    target.put(name, (data[span] for span in pieces(len(data), BLOCK)))
    original = source.document_path(name)
    copy = target.document_path(name)
    if original and copy:
        with as_state_error(f"write {copy}"):
            try:
                if name.endswith(".json"):  # it may be a user's own file, which should gain no checksum
                    shutil.copyfile(original, copy)
                shutil.copymode(original, copy)
            except FileNotFoundError:  # the job has removed it since
                copy.chmod(0o600)


def _up_to(latest: int, journal: str, lines: list[Any]) -> list[Any]:
    """Leaves out what is said of later commits. What admins did stays in the audit log."""
    return [
        line
        for line in lines
        if line.get("iteration", 0) <= latest or (journal == AUDIT and line.get("action") != "commit")
    ]
