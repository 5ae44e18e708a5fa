"""`kernelyard join`."""

from collections.abc import Mapping
from pathlib import Path

from ...containers.container import Container
from ..client.client import Client
from ..client.participant import finite_metrics
from ..files import as_state_error, write_file
from ..messages.task import evaluator, trainer
from ..messages.training import Plan, Update
from ..tensors.model import Array
from ..tensors.wire import encode
from .output import Report, console, figures, interruptible, logged


def join(
    container: Container, client: Client, share: tuple[int, int], worker: bool, output: Path | None
) -> Report:
    task, screen = container.task(), console(stderr=True)
    task.tables = {name: client.table(name) for name in container.checked().tables}
    train, evaluate = trainer(task, *share, container.checked().job.seed, {}, refine=worker), evaluator(task)

    def train_aloud(model: dict[str, Array], plan: Plan) -> Update:
        update = train(model, plan)
        screen.print(f"iteration {plan.iteration}  {figures(finite_metrics(getattr(update, 'metrics', {})))}")
        return update

    with logged(screen), interruptible():
        model = client.refine(train_aloud) if worker else client.run(train_aloud, evaluate)
    if output:
        with as_state_error(f"write {output}"):
            write_file(output, encode(model))
    metrics: Mapping[str, float] = finite_metrics(evaluate(model, Plan()))
    return Report({"metrics": metrics, "model": output}, f"The job has finished.  {figures(metrics)}")
