"""The two halves of a stage."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ...config.options import Configurable
from ..messages.requests import UpdateModel
from ..messages.training import Plan, Update
from ..tensors.model import Array, Model
from ..tensors.spec import FLOATS, role_of

if TYPE_CHECKING:
    from ...config.settings import Settings
    from ..rounds.attempt import Attempt
    from ..rounds.job import Job

Terms = Mapping[str, Any]
Onward = Callable[[UpdateModel], UpdateModel]


class Stage(Configurable):
    """The server's half. It is called under the job's lock."""

    name: ClassVar[str]
    """Names its state, and its client's half."""
    protocols: ClassVar[Mapping[str, str]] = {}
    """Why it can't work under each protocol that it can't."""
    withholds: ClassVar[bool] = False
    """True if nothing that clients say about themselves may be kept, and they are drawn unpredictably."""

    state: Model = {}  # noqa: RUF012
    """Part of each commit. It is replaced and never changed, so that a failed commit can put it back."""
    exhausted: str | None = None
    """Why the job must stop, once it must."""

    def problems(self, settings: "Settings") -> Iterator[str]:
        """What in the other settings it can't work with."""
        if reason := self.protocols.get(settings.protocol.kind):
            yield f"can't work under protocol {settings.protocol.kind}: {reason}"

    def open(self, job: "Job", stored: Model, iteration: int) -> None:
        """`stored` is its state in the last commit, which was that of `iteration`."""
        self.job, self.state = job, stored

    def terms(self) -> Terms | None:
        """What its client's half needs to know, as JSON values. None if it has no such half."""
        return None

    def plan(self) -> Terms:
        """Added to the clients' plan."""
        return {}

    def report(self) -> Terms:
        """Figures for the commit's record and the job's status."""
        return {}

    def outgoing(self, tensors: Model) -> Model:
        """What clients download in place of `tensors`."""
        return tensors

    def count(self, attempt: "Attempt", update: UpdateModel, base: Model, onward: Onward) -> UpdateModel:
        """Take an update of the model `base`, and return it as it is to be recorded."""
        return onward(update)

    def commit(self, attempt: "Attempt", onward: Callable[[], None]) -> None:
        onward()


class ClientStage:
    """The client's half. What it needs in a later iteration goes in the client's `memory`."""

    def __init__(self, memory: dict[str, Array]) -> None:
        self.memory = memory

    def receive(self, tensors: dict[str, Array], plan: Plan, terms: Terms) -> dict[str, Array]:
        """Undo `Stage.outgoing`. `terms["counted"]` is the last iteration that holds an update of ours."""
        return tensors

    def conceals(self, terms: Terms) -> bool:
        """Whether, under these terms, nothing of the client's own may reach the server but through it."""
        return False

    def send(self, update: Update, base: Model, terms: Terms) -> Update:
        return update


def unusual_roles(job: "Job") -> dict[str, str]:
    """The roles that a client couldn't tell from the tensors' names."""
    roles = {a.spec.name: a.spec.role for a in job.aggregator.assignments if a.spec.dtype in FLOATS}
    return {name: role for name, role in roles.items() if role != role_of(name)}
