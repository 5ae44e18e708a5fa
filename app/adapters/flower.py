"""Lets a Flower `NumPyClient` take part in a job."""

from collections.abc import Sequence, Sized
from typing import Any

from ..errors import TensorError
from ..messages.metrics import sifted
from ..messages.training import Evaluation, Plan, Update
from ..tensors.model import Array, Model, as_model


class FlowerClient:
    """This wraps a Flower client, and passes it the plan as its config.

    Its arrays go by `names`, or else by position: `0`, `1` and so on. It raises `TensorError` if the
    names are repeated, or don't match the job's tensors or the client's arrays.
    """

    def __init__(self, client: Any, names: Sequence[str] | None = None) -> None:
        self._client = getattr(client, "numpy_client", client)  # which undoes `to_client()`
        self._names = names and list(names)
        if names and len(set(names)) < len(names):
            raise TensorError("some of the names for the Flower client's arrays are repeated")

    def model(self) -> dict[str, Array]:
        """Returns the client's own parameters, as a first model."""
        return self._named(self._client.get_parameters({}))

    def parameters(self, model: Model) -> list[Array]:
        """Returns a model's arrays as a list, in Flower's order."""
        names = self._names_of(model)
        if set(names) != set(model):
            raise TensorError(
                f"the job's tensors are {list(model)!s:.200}: give FlowerClient their names, in order"
            )
        return [model[name] for name in names]

    def train(self, model: dict[str, Array], plan: Plan) -> Update:
        parameters, examples, metrics = self._client.fit(self.parameters(model), dict(plan))
        return Update(self._named(parameters), examples, metrics)

    def evaluate(self, model: dict[str, Array], plan: Plan) -> Evaluation:
        loss, examples, metrics = self._client.evaluate(self.parameters(model), dict(plan))
        return Evaluation({"loss": loss, **sifted(metrics)}, examples)

    def _names_of(self, arrays: Sized) -> Sequence[str]:
        return self._names or [str(position) for position in range(len(arrays))]

    def _named(self, parameters: Sequence[Any]) -> dict[str, Array]:
        names = self._names_of(parameters)
        if len(names) != len(parameters):
            raise TensorError(f"the Flower client gave {len(parameters)} arrays for {len(names)} names")
        return as_model(dict(zip(names, parameters, strict=True)))
