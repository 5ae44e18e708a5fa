"""`kernelyard run`."""

import logging
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from rich.console import Console, Group
from rich.logging import RichHandler
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from ...containers.container import Container
from ..cost.ledger import Costs
from ..errors import CommitError
from .output import Report, console, table


class _Interrupted(BaseException):
    """Ctrl-C, in a form that scikit-learn's training loops don't swallow."""


def simulate(container: Container) -> Report:
    settings, simulation, screen = container.checked(), container.simulation(), console(stderr=True)
    screen.print(wiring(container), "")
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    total = settings.job.iterations
    with _attended(screen), Progress(*columns, console=screen, disable=not screen.is_terminal) as progress:
        bar = progress.add_task("", total=total)

        def show(iteration: int, metrics: Mapping[str, float]) -> None:
            progress.update(bar, completed=iteration, description=_figures(metrics))
            if not screen.is_terminal and (iteration % max(1, total // 10) == 0 or iteration == total):
                screen.print(f"iteration {iteration}/{total}  {_figures(metrics)}")

        try:
            result = simulation.run(show)
        except (_Interrupted, CommitError) as error:
            screen.print(f"Stopped. To resume, run it again with --set job.state_dir={simulation.state_dir}")
            raise KeyboardInterrupt if isinstance(error, _Interrupted) else error from None
    resumed = f", resumed from {result.resumed_from}" if result.resumed_from else ""
    summary = (
        f"\n{result.iterations} iterations{resumed}  {_figures(result.metrics)}\nmodel: {result.model}\n"
    )
    return Report(asdict(result), Group(summary, _cost_table(result.costs)))


def wiring(container: Container) -> Table:
    settings = container.checked()
    rounds = settings.rounds
    rows = {
        "task": settings.job.task or settings.job.model or "digits",
        "protocol": f"{settings.protocol}: {', '.join(container.protocol().kernels)}",
        "rounds": f"{rounds.clients} clients, quorum {rounds.quorum}, deadline {rounds.deadline:g}s",
        "aggregation": settings.aggregation,
        "optimizer": settings.optimizer or "none",
        "device": settings.device,
        "costs": ", ".join(map(str, settings.cost.measurements)) or "none",
    }
    grid = table(["", ""], rows.items())
    grid.show_header, grid.columns[0].style = False, "bold"
    return grid


@contextmanager
def _attended(screen: Console) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Interrupted

    logger, handler = (
        logging.getLogger("kernelyard"),
        RichHandler(console=screen, show_time=False, show_path=False),
    )
    logger.addHandler(handler)
    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        logger.removeHandler(handler)


def _figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _cost_table(costs: Mapping[str, Costs]) -> Table:
    """A commit's row shows its whole cost, which is the sum of its shares with smear."""
    rows = {
        kernel: {
            kind.removesuffix("_with_smear"): cost for kind, cost in row.items() if "_no_smear" not in kind
        }
        for kernel, row in costs.items()
    }
    kinds = list(dict.fromkeys(kind for row in rows.values() for kind in row))

    def cell(kind: str, cost: float | None) -> str:
        if cost is None:
            return ""
        return f"{cost * 1000:,.1f} ms" if kind in ("wall", "cpu", "gpu") else f"{cost:,.10g}"

    grid = table(
        ["costs", *kinds], ([name, *(cell(k, row.get(k)) for k in kinds)] for name, row in rows.items())
    )
    for column in grid.columns[1:]:
        column.justify = "right"
    return grid
