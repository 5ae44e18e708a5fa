"""The built-in tasks."""

from collections.abc import Callable

from ..app.errors import Problem, SettingsError
from ..app.messages.task import Task, as_task_error
from ..app.simulation.digits import Digits
from ..config.settings import Settings

TASKS = {
    "digits": Digits,
}


def chosen_task(settings: Settings, tasks: Callable[[str], Task]) -> Task:
    if settings.job.task is None and settings.job.model:
        raise SettingsError([Problem(("job", "task"), "is needed to train the model in job.model here")])
    kind = settings.job.task_kind
    with as_task_error(f"building the task {kind}"):
        return tasks(kind)
