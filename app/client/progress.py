"""A progress bar for transfers that turn out to be long."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack

Measured = Callable[[int, float], None]
"""Is told that so many bytes have travelled in so many seconds."""


class Bar(ExitStack):
    """Shows a transfer during a block, once a second has passed, if standard error is a terminal."""

    def __init__(self, label: str, total: int) -> None:
        super().__init__()
        self._label = label
        self._total = total
        self._patience = time.monotonic() + 1
        self._show: Callable[[int], None] | None = None

    def reach(self, count: int) -> None:
        if self._show:
            self._show(count)
        elif time.monotonic() > self._patience and sys.stderr and sys.stderr.isatty():
            self._show = self._appear(count)

    def _appear(self, count: int) -> Callable[[int], None]:
        from rich import progress
        from rich.console import Console

        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
        bar = progress.Progress(
            self._label,
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = bar.add_task(self._label, total=self._total, completed=count)
        self.enter_context(bar)
        return lambda count: bar.update(task, completed=count)
