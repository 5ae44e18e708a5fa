"""A progress bar for transfers that turn out to be long."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

Piece = TypeVar("Piece", bound=Sized)


def tracked(pieces: Iterable[Piece], label: str, total: int) -> Iterator[Piece]:
    """Passes the pieces on. After a second, a bar appears if standard error is a terminal."""
    remaining = iter(pieces)
    done = 0
    patience = time.monotonic() + 1
    for piece in remaining:
        yield piece
        done += len(piece)
        if time.monotonic() > patience and sys.stderr and sys.stderr.isatty():
            yield from _with_bar(remaining, label, done, total)


def _with_bar(pieces: Iterator[Piece], label: str, done: int, total: int) -> Iterator[Piece]:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    untouched = {"redirect_stdout": False, "redirect_stderr": False}
    with progress.Progress(label, *columns, console=Console(stderr=True), transient=True, **untouched) as bar:  # type: ignore[arg-type]
        task = bar.add_task(label, total=total, completed=done)
        for piece in pieces:
            yield piece
            bar.advance(task, len(piece))
