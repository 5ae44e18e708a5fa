"""`kernelyard join`."""

from pathlib import Path
from typing import Any

from ...config.client import ClientSettings
from ...config.origins import Origins
from ...containers.client_face import Client
from ...containers.container import Container
from ..files import as_state_error, write_file
from ..messages.task import evaluator, trainer
from ..messages.training import Plan, Update, finite_metrics
from ..tensors.model import Array
from ..tensors.wire import encode
from .output import Report, console, figures, interruptible, logged


def client_for(container: Container, flags: dict[str, Any]) -> Client:
    """Returns a client with the job's plugins. It insists on the job's protocol, if that has a half."""
    settings = container.checked()
    protocol = container.protocol().name
    if protocol in container.protocol_halves:
        flags["protocol"] = flags["protocol"] or protocol
    own = ClientSettings(**flags, plugins=settings.plugins)
    return Client.from_settings(own.read_from(Origins(folders=settings.origins.folders)))


def join(
    container: Container, client: Client, share: tuple[int, int], worker: bool, output: Path | None
) -> Report:
    settings = container.checked()
    screen = console(stderr=True)
    task = container.task()
    task.tables = {name: client.table(name) for name in settings.tables}
    memory = client.container.memory()
    train = trainer(task, *share, settings.job.seed, memory.part("task"), refine=worker)
    evaluate = evaluator(task)

    def train_aloud(model: dict[str, Array], plan: Plan) -> Update:
        update = train(model, plan)
        screen.print(f"iteration {plan.iteration}  {figures(finite_metrics(getattr(update, 'metrics', {})))}")
        return update

    with logged(screen), interruptible(), client.container.memory.override(memory):
        model = client.refine(train_aloud) if worker else client.run(train_aloud, evaluate)
    if output:
        with as_state_error(f"write {output}"):
            write_file(output, encode(model))
    metrics = finite_metrics(evaluate(model, Plan()))
    return Report({"metrics": metrics, "model": output}, f"The job has finished.  {figures(metrics)}")
