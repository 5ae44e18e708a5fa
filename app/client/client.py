"""Takes part in a served job."""

import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..messages.requests import GetModel, PullWeights, StartJob
from ..messages.training import Evaluate, Train, Training
from ..tensors.model import Array
from .connection import Connection, File
from .participant import Participant, Steps, refinement
from .tables import RemoteTable


class Client:
    """A server that is away, or a transfer that is cut, is tried again for up to `patience` seconds.

    An `https` server is verified against `ca`, or else the system's authorities. `cert` and `key`
    are the client's own certificate, for a server that asks for one. With a `protocol`, it takes part
    under no other. `identity` is its Ed25519 key for protocol secure, and `peers` a folder of public keys.
    """

    def __init__(
        self,
        url: str,
        client_id: str | None = None,
        token: str | None = None,
        *,
        patience: float = 600.0,
        ca: File = None,
        cert: File = None,
        key: File = None,
        protocol: str | None = None,
        identity: File = None,
        peers: File = None,
    ) -> None:
        self.connect = partial(Connection, url, client_id, token, patience, ca, cert, key)
        self._protocol, self._identities = protocol and protocol.lower(), None
        if identity or peers:
            from ..privacy.primitives import Identities

            self._identities = Identities(Path(identity or "(none given)"), Path(peers or "(none given)"))

    def run(self, train: Train, evaluate: Evaluate | None = None) -> dict[str, Array]:
        """Train whenever selected, until the job ends, and return the final model.

        `evaluate` is given each model before it is trained on, and the final one.
        """
        participant = Participant(train, evaluate, self._protocol, self._identities)
        with closing(self.connect()) as connection:
            while (assignment := connection.call(StartJob())).state != "finished":
                connection.reads_ahead = not assignment.terms
                if not _drive(connection, participant.turn(assignment)):
                    time.sleep(1)  # it is sitting this iteration out
            final = connection.call(GetModel())
            _drive(connection, participant.evaluation(final.tensors, final.iteration, assignment))
            return dict(final.tensors)

    def table(self, name: str) -> RemoteTable:
        """One of the job's embedding tables."""
        return RemoteTable(self.connect(), name)

    def refine(self, train: Train) -> dict[str, Array]:
        """As the worker of `protocol: hybrid`, train on each aggregate, and return the final model."""
        with closing(self.connect()) as connection:
            while (aggregate := connection.call(PullWeights())).state != "finished":
                _drive(connection, refinement(train, aggregate))
            return dict(connection.call(GetModel()).tensors)


def _drive(connection: Connection, steps: Steps[None]) -> bool:
    """False if there was nothing to send."""
    resume: Any = partial(next, steps)
    sent = False
    while True:
        try:
            request, sent = resume(), True
        except StopIteration:
            return sent
        try:
            resume = partial(
                steps.send, request.run() if isinstance(request, Training) else connection.call(request)
            )
        except Refusal as refusal:
            resume = partial(steps.throw, refusal)
