"""`kernelyard run`."""

from collections.abc import Mapping
from dataclasses import asdict

from rich.console import Group
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from ...containers.container import Container
from ..cost.ledger import Costs, whole_costs
from ..errors import CommitError
from ..messages.task import as_task_error
from .output import Report, console, figures, interruptible, logged, table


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
    with logged(screen), Progress(*columns, console=screen, disable=not screen.is_terminal) as progress:
        bar = progress.add_task("", total=total)

        def show(iteration: int, metrics: Mapping[str, float]) -> None:
            progress.update(bar, completed=iteration, description=figures(metrics))
            if not screen.is_terminal and (iteration % max(1, total // 10) == 0 or iteration == total):
                screen.print(f"iteration {iteration}/{total}  {figures(metrics)}")

        try:
            with interruptible(), as_task_error("the job"):
                result = simulation.run(show)
        except (KeyboardInterrupt, CommitError):
            screen.print(f"Stopped. To resume, run it again with --set job.state_dir={simulation.state_dir}")
            raise
    resumed = f", resumed from {result.resumed_from}" if result.resumed_from else ""
    summary = f"\n{result.iterations} iterations{resumed}  {figures(result.metrics)}\nmodel: {result.model}\n"
    return Report(asdict(result), Group(summary, _cost_table(result.costs, container.ledger().times)))


def wiring(container: Container) -> Table:
    settings = container.checked()
    rounds = settings.rounds
    rows = {
        "task": settings.job.task or settings.job.model or settings.job.task_kind,
        "protocol": f"{settings.protocol}: {', '.join(container.protocol().kernels)}",
        "rounds": f"{rounds.clients} clients, quorum {rounds.quorum}, deadline {rounds.deadline:g}s",
        "aggregation": settings.aggregation,
        "optimizer": settings.optimizer or "none",
        **{name: c for name in ("privacy", "compression", "correction") if (c := getattr(settings, name))},
        "device": settings.device,
        **({} if (executor := settings.simulation.executor) == "local" else {"executor": executor}),
        "costs": ", ".join(map(str, settings.cost.measurements)) or "none",
    }
    grid = table(["", ""], rows.items())
    grid.show_header, grid.columns[0].style = False, "bold"
    return grid


def _cost_table(costs: Mapping[str, Costs], times: set[str]) -> Table:
    rows = {kernel: whole_costs(row) for kernel, row in costs.items()}
    kinds = list(dict.fromkeys(kind for row in rows.values() for kind in row))

    def cell(kind: str, cost: float | None) -> str:
        if cost is None:
            return ""
        return f"{cost * 1000:,.1f} ms" if kind in times else f"{cost:,.10g}"

    grid = table(
        ["costs", *kinds], ([name, *(cell(k, row.get(k)) for k in kinds)] for name, row in rows.items())
    )
    for column in grid.columns[1:]:
        column.justify = "right"
    return grid
