"""`kernelyard check`."""

from rich.console import Group

from ...containers.container import Container
from ..tensors.files import read_specs
from .output import Report
from .run import wiring


def verdict(container: Container) -> Report:
    """Building the container found no mistake, so only the model's file is left to look at."""
    if path := container.checked().job.model:
        read_specs(path)
    return Report({"ok": True}, Group(wiring(container), "\nThe settings are valid."))
