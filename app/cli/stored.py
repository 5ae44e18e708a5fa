"""What `export` and `backup` share: finding a stored job, and writing beside a place before taking it."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...containers.container import Container, build_container, load_settings
from ..errors import StateError
from ..files import as_state_error, sync_folder
from .decorators import model_and_files


def stored_job(job: Sequence[str], assignments: Sequence[str]) -> Container:
    """Builds the container of a job that has commits. A state folder among its settings sets `state_dir`."""
    folders = [name for name in job if os.path.isdir(Path(name, "commits"))]
    models, files = model_and_files([name for name in job if name not in folders])
    state_dirs = [f"job.state_dir={json.dumps(name, ensure_ascii=False)}" for name in folders]
    container = build_container(load_settings(*files, set=[*models, *state_dirs, *assignments]))
    if not files and not folders:
        raise StateError(f"{job[0]} is neither a job's settings nor a state folder with commits")
    store = container.state_store()
    has_no_place = container.checked().state == "folder" and not container.checked().job.state_dir
    if has_no_place or not store.iterations():
        where = "the settings name no job.state_dir" if has_no_place else f"{store} holds no commit"
        raise StateError(f"{where}. Name the job's state folder too, such as one under runs/")
    return container


@contextmanager
def draft_beside(place: Path) -> Iterator[Path]:
    """Yields a folder on the same disk that only this user can enter, and removes what is left of it."""
    with as_state_error(f"write {place}"):
        home = place if place.is_dir() else place.parent
        home.mkdir(parents=True, exist_ok=True)
        private = Path(tempfile.mkdtemp(prefix=".kernelyard-draft-", dir=home))
        try:
            (private / "draft").mkdir()
            yield private / "draft"
        finally:
            shutil.rmtree(private, ignore_errors=True)


def put_in_place(draft: Path, folder: Path, last: str) -> None:
    """Makes a draft the folder, in one step if that is new.

    One that exists may be a mount or a shell's working folder, so it gains the entries one by one. The entry
    named `last`, which makes it usable, comes at the end.
    """
    for path in [*draft.rglob("*"), draft]:
        sync_folder(path)  # it works for a file too
    if folder.exists():
        for path in sorted(draft.iterdir(), key=lambda path: path.name.endswith(last)):
            path.replace(folder / path.name)
        sync_folder(folder)
    else:
        draft.rename(folder)
        sync_folder(folder.parent)
