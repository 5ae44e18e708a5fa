"""What the commands print with."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

from rich.console import Console, RenderableType
from rich.logging import RichHandler
from rich.table import Column, Table


@dataclass(frozen=True)
class Report:
    """A command's result, as JSON values and as people see it."""

    data: Any
    view: RenderableType


def console(stderr: bool = False) -> Console:
    """Names from users stay text, and a path is never broken over lines."""
    probe = Console(stderr=stderr)
    if isinstance(probe.file, io.TextIOWrapper):
        probe.file.reconfigure(errors="backslashreplace")
    width = None if probe.is_terminal else 200
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True, width=width)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]], title: str | None = None) -> Table:
    columns = [Column(heading, overflow="fold", no_wrap=False) for heading in headings]
    grid = Table(*columns, title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*map(str, row))
    return grid


@contextmanager
def only_stderr() -> Iterator[None]:
    """Send whatever a task prints, from Python or from C, to standard error."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def figures(metrics: Mapping[str, float]) -> str:
    """Clients name their metrics, so a name that could steer a terminal is escaped."""
    return "  ".join(f"{n if n.isprintable() else ascii(n)} {value:.4g}" for n, value in metrics.items())


@contextmanager
def logged(screen: Console) -> Iterator[None]:
    logger = logging.getLogger("kernelyard")
    logger.addHandler(handler := RichHandler(console=screen, show_time=False, show_path=False))
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Interrupted(BaseException):
    pass


@contextmanager
def interruptible() -> Iterator[None]:
    """Carries Ctrl-C past scikit-learn's training loops, which swallow a `KeyboardInterrupt`."""

    def interrupt(*_: object) -> None:
        raise _Interrupted

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except _Interrupted:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGINT, previous)
