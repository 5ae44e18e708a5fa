"""The server half of a stage."""

from collections.abc import Collection, Mapping
from typing import Any

from ..aggregator.accumulator import Accumulator
from ..messages.commit import Record
from ..tensors.model import Model
from .context import Context
from .traits import Algorithm

Terms = Mapping[str, Any]


class Stage(Algorithm):
    """A step between a client's training and the aggregation kernels. Every hook is optional.

    On its way up, an update passes privacy, then the corrections, then the compressions. The server's
    halves meet it in the opposite order. No hook does I/O, and none but `open` changes the stage.
    """

    works_with: Collection[str] = ()
    """The traits that it accepts in the protocol and in the stages that an update passes before it.

    Any other is refused, unless this holds `*`.
    """
    reasons: Mapping[str, str] = {}
    """Maps traits that it doesn't accept to the reason that the user is shown."""
    withholds: bool = False
    """True if nothing that clients say about themselves may be kept, and they are drawn unpredictably."""
    extra_bytes = 8

    context: Context
    """The job at its last commit."""
    state: Model
    """The arrays that the last commit holds for this stage."""

    def open(self, stored: Model) -> Model:
        """Returns the state to start from, given what the last commit holds. `context` is set by now."""
        return stored

    def exhausted(self) -> str | None:
        """Returns the reason why the job must end now, if there is one."""
        return None

    def plan(self) -> Terms:
        """Returns JSON values to add to the clients' plan."""
        return {}

    def terms(self) -> Terms:
        """Returns JSON values for its client half. If it has none, they go in the plan, under its name."""
        return {}

    def outgoing(self, tensors: Model) -> Model:
        """Returns what clients download in place of `tensors`. The client half must undo that."""
        return tensors

    def incoming(self, tensors: Model, base: Model) -> Model:
        """Undoes the client half's `send`, for an update of the model `base`. A `TensorError` refuses it."""
        return tensors

    def accumulator(self, inner: Accumulator) -> Accumulator:
        """Returns the accumulator of a new attempt: `inner`, or one that stands in front of it."""
        return inner

    def next_state(self, accumulator: Any, record: Record) -> Model:
        """Returns its state for a new commit, given the accumulator that it made for that attempt."""
        return self.state

    def follow(self, tensors: Model) -> Model:
        """Returns its state for a new commit, given the `tensors` that `outgoing` will get for that commit.

        It is called after `next_state`, and for the first model too. `context` is the new commit's by then.
        """
        return self.state

    def report(self) -> Mapping[str, float | None]:
        """Returns figures about its state, for the commit's record and the job's status."""
        return {}
