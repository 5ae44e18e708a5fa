"""`kernelyard backup`."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

from ...config.settings import JobSettings
from ...containers.container import Container
from ..errors import StateError
from ..files import only_writer
from ..state.backup import copy_documents, copy_job
from ..state.folder import FolderStore
from ..state.store import AUDIT, BUDGET_GOES_BACK, StateStore
from ..state.summary import Summary
from .output import Report
from .stored import draft_beside, put_in_place

_ENROLMENT = "enrolment"
_ALL = 1 << 30  # commits to keep in the copy


def backup(container: Container, dest: Path, without_tables: bool) -> Report:
    store = container.state_store()
    if os.path.lexists(dest) and (not dest.is_dir() or any(dest.glob("*"))):
        raise StateError(f"{dest} is not empty. Give each backup a new folder")
    if store.folder and dest.resolve().is_relative_to(store.folder.resolve()):
        raise StateError(f"{dest} is inside the job's state folder. Choose a place outside it")
    stored = Summary.read(store).settings
    enrolment = container.checked().server.enrolment or stored.get("server.enrolment")
    tables = [] if without_tables else _tables_in(store)
    notes = []
    with draft_beside(dest) as draft, ExitStack() as locks:
        for table in tables:
            _hold(table, locks)
        iterations = copy_job(store, _store_at(draft))
        for table in tables:
            shutil.copytree(table, draft / "tables" / table.name, ignore=shutil.ignore_patterns("lock*"))
        if enrolment and Path(enrolment).is_dir():
            _copy_enrolment(_store_at(Path(enrolment)), draft / _ENROLMENT)
            notes.append(
                f"The shared enrolment is in {dest / _ENROLMENT}. To use that, set server.enrolment."
            )
        (draft / "lock").unlink(missing_ok=True)
        if store.folder:
            shutil.copymode(store.folder, draft)
        put_in_place(draft, dest, last="commits")
    named = {key.split(".")[1] for key in stored if key.startswith("tables.")} | {*container.checked().tables}
    if left_out := (named | {table.name for table in _tables_in(store)}) - {table.name for table in tables}:
        notes.append(f"These tables are not in the copy: {', '.join(sorted(left_out))}.")
    if container.checked().privacy or stored.get("privacy.kind"):
        notes.append(f"{BUDGET_GOES_BACK}.")
    summary = (
        f"Copied the job at iteration {iterations[-1]} to {dest}. To resume it, set job.state_dir to that"
    )
    data = {"iteration": iterations[-1], "iterations": iterations, "path": dest.absolute(), "notes": notes}
    return Report(data, "\n".join([summary, *notes]))


def _store_at(folder: Path) -> StateStore:
    return FolderStore(JobSettings(state_dir=folder, keep=_ALL))


def _tables_in(store: StateStore) -> list[Path]:
    return sorted(path for path in store.folder.glob("tables/*") if path.is_dir()) if store.folder else []


def _hold(table: Path, locks: ExitStack) -> None:
    """A table changes in place, so it can be copied only while no job has it."""
    try:
        locks.enter_context(only_writer(table, "job"))
    except StateError:
        raise StateError(
            f"the table {table.name} can't be copied while its job runs. Stop it, or add --without-tables"
        ) from None


def _copy_enrolment(source: StateStore, folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    target = _store_at(folder)
    copy_documents(source, target)
    target.extend(AUDIT, source.lines(AUDIT))
