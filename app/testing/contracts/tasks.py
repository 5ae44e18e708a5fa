"""The contract of a task."""

from collections.abc import Mapping
from typing import Any, ClassVar

from ...messages.task import Share
from ...messages.training import Plan
from ...tensors.encoded import encode
from ...tensors.model import Shapes, as_model, specs_of, writable_copy
from .contract import Contract


class TaskContract(Contract):
    family = "tasks"
    plan: ClassVar[Mapping[str, Any]] = {}

    def test_it_repeats_itself_and_its_updates_fit(self) -> None:
        container = self.container(job={"task": self.choice})
        results = []
        for _ in range(2):
            task = container.task()
            model = as_model(container.first_model())
            update = task.train(writable_copy(model), Plan(self.plan, iteration=1), Share(0, 2, 0, 1))
            Shapes(specs_of(model)).arrays(update.model)
            results.append(
                (encode(as_model(update.model)).checksum, update.weight, dict(task.evaluate(model)))
            )
        assert results[0] == results[1]
