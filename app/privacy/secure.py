"""The server's side of secure aggregation."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence, Set
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from ...config.options import Options as BaseOptions
from ...config.settings import Settings
from ..errors import CommitError, Problem, Refusal, StateError
from ..files import Journal, as_state_error
from ..messages.requests import UpdateModel
from ..rounds.attempt import Attempt
from ..rounds.protocols import Protocol
from ..tensors.model import Shapes
from ..tensors.spec import TensorSpec
from .messages import FEWEST
from .ring import from_ring, parts_of

if TYPE_CHECKING:
    from ..rounds.job import Job


class Phase(IntEnum):
    KEYS = 0
    SHARES = 1
    UPDATES = 2
    SIGNATURES = 3
    UNMASKING = 4
    OVER = 5


class SecureAttempt(Attempt):
    """Each phase ends when all who took part in the one before have answered, or at a deadline of its own."""

    masked = True

    def __init__(self, job: "Job") -> None:
        super().__init__(job)
        assert isinstance(job.protocol, Secure)
        self.protocol, self.session, self.phase = job.protocol, secrets.token_hex(16), Phase.KEYS
        self.answers: list[dict[str, Any]] = [{} for _ in Phase]
        self.answers[Phase.UPDATES] = self.reports.clients
        self.holders: dict[str, list[str]] = {}
        self.threshold, self.failure = 0, ""
        self.total = np.zeros(sum(array.size for array in job.commit.model.values()) + 1, np.uint64)
        self._spent = self.protocol.unmasked(job, self.iteration)

    def terms(self) -> dict[str, Any]:
        own = {
            "session": self.session,
            "precision": self.protocol.options.precision,
            "clients": self.rounds.clients,
            "max_weight": self.rounds.max_weight,
        }
        return super().terms() | {"secure": own}

    @property
    def collecting(self) -> bool:
        return self.phase == Phase.KEYS

    def offer(self, present: Callable[[], Sequence[str]]) -> None:
        super().offer(lambda: [client for client in present() if client not in self._spent])
        if self.deadline is None and self._spent:  # so that the job pauses, and says why, if too few are left
            self.start_clock()

    def awaits(self, client: str) -> bool:
        return super().awaits(client) and client not in self.answers[Phase.KEYS]

    def expect(self, client: str, session: str, phase: Phase) -> None:
        """Refuse unless the client did its part in the phase before this one."""
        if session != self.session:
            raise Refusal("late", "that session is over", 0)
        if client not in (self.answers[phase - 1] if phase else self.selected):
            raise Refusal("unselected", f"{client} has no part in this step", self.seconds_left)

    def answer(self, client: str, session: str, phase: Phase, answer: Any) -> None:
        """An answer that is sent again is accepted again, as the first reply may have been lost."""
        self.expect(client, session, phase)
        if self.answers[phase].get(client, self) != answer:
            if self.phase != phase or client in self.answers[phase]:
                raise Refusal("late", "that step is not open to this client", self.seconds_left)
            self.answers[phase][client] = answer

    def admit(self, client: str, iteration: int) -> None:
        self.expect(client, self.session, Phase.UPDATES)
        if client in self.reports.clients:
            raise Refusal("repeated", f"{client} has already reported for iteration {iteration}", 0)
        if (iteration, self.phase) != (self.iteration, Phase.UPDATES):
            raise Refusal("late", "masked updates are not being taken", self.seconds_left)

    def count(self, client: str, update: UpdateModel) -> UpdateModel:
        name = f"masked:{self.session}"  # one from an earlier session would spoil the sum
        if name not in update.tensors and any(given.startswith("masked:") for given in update.tensors):
            raise Refusal("late", "that session is over", 0)
        self.total += Shapes([TensorSpec("uint64", self.total.shape, name)]).arrays(update.tensors)[0]
        return update.model_copy(update={"weight": 1.0, "metrics": {}})

    def is_over(self) -> bool:
        expected = len(self.answers[self.phase - 1]) if self.phase else self.rounds.clients
        if len(self.answers[self.phase]) < expected and self.seconds_left:
            return False
        if self.phase == Phase.KEYS:
            self.holders, self.threshold = self.protocol.graph(list(self.answers[Phase.KEYS]))
        self.failure = self._shortfall()
        if not self.failure and self.phase == Phase.UPDATES:
            try:
                self.protocol.note_unmasking(self.job, self.iteration, list(self.reports.clients))
            except StateError as error:
                self.failure = str(error)
        self.phase = Phase.OVER if self.failure else Phase(self.phase + 1)
        self.start_clock()
        self.job.notify()
        return self.phase == Phase.OVER

    def settle(self) -> None:
        if self.failure:
            raise CommitError(self.failure)
        from . import primitives as crypto

        keys, survivors, masks = self.answers[Phase.KEYS], self.reports.clients, []
        for client in self.answers[Phase.SHARES]:
            places = enumerate(self.holders[client], 1)
            given = [
                (n, self.answers[Phase.UNMASKING][h][client])
                for n, h in places
                if h in self.answers[Phase.UNMASKING]
            ]
            secret = crypto.join_secret({n: bytes.fromhex(share) for n, share in given[: self.threshold]})
            if client in survivors:
                right = crypto.statement(secret.hex()).hex() == keys[client].commitment
                masks.append((secret, False))
            else:
                right = crypto.public_key(secret).hex() == keys[client].keys.mask
                peers = (peer for peer in self.holders[client] if peer in survivors)
                masks += [
                    (crypto.agree(secret, bytes.fromhex(keys[p].keys.mask), "mask"), client < p)
                    for p in peers
                ]
            if not right:
                raise CommitError(f"the shares of {client} don't rebuild its secret")
        crypto.apply_masks(self.total, masks)
        self.sums["change"], self.sums["weight"] = from_ring(self.total, self.protocol.options.precision)

    def commit(self) -> None:
        if not self.sums["weight"] > 0:
            raise CommitError("the updates have a total weight of zero")
        (floats, others), mean = parts_of(self.job.commit.model), self.sums["change"] / self.sums["weight"]
        self.commit_aggregate(floats.moved(mean[: floats.size]) | others.moved(mean[floats.size :]))

    def _shortfall(self) -> str:
        """Why the attempt can't go on. Clients check the same before they reveal anything."""
        present, members = self.answers[self.phase], self.answers[Phase.KEYS]
        needed = max(FEWEST, len(members) // 2 + 1, self.rounds.quorum if self.phase <= Phase.UPDATES else 0)
        spent = f". {len(self._spent)} sit out, as their updates may have been unmasked in a sum" * bool(
            self._spent
        )
        step = self.phase.name.lower()
        if len(present) < needed:
            return f"{len(present)} clients sent {step} by the deadline, and {needed} are needed{spent}"
        owners = self.answers[min(self.phase, Phase.SHARES)]
        if any(
            sum(holder in present for holder in self.holders[client]) < self.threshold for client in owners
        ):
            return f"too few clients sent {step}: a secret needs {self.threshold} of its shares{spent}"
        if self.phase == Phase.UPDATES and not self._connected(present.keys()):
            return "the survivors' masks fall into separate groups, each of whose sums would show"
        return ""

    def _connected(self, survivors: Set[str]) -> bool:
        reached = [next(iter(survivors))]
        left = set(survivors) - {reached[0]}
        for client in reached:
            reached += (found := left.intersection(self.holders[client]))
            left -= found
        return not left


class Secure(Protocol):
    """Double masking, so that the server learns only the sum (Bonawitz et al., 2017; Bell et al., 2020)."""

    class Options(BaseOptions):
        threshold: float = Field(0.5, ge=0.5, lt=1)
        """A secret needs more than this part of its shares. Higher resists collusion, and lower dropouts."""
        neighbours: int | None = Field(None, ge=2, le=1000)
        """How many peers each client masks with. By default all of up to 32, and then about 6 log2(n)."""
        precision: int = Field(24, ge=8, le=48)
        """Bits after the point, in weight times change."""

    options: Options
    attempt = SecureAttempt
    kernels = (
        *Protocol.kernels,
        *("exchange_keys", "get_keys", "share_secrets", "get_secrets"),
        *("get_client_list", "push_list_signature", "get_list_signatures", "reconstruct_secrets"),
    )
    _unmasked: list[Any] | None = None

    def problems(self, settings: Settings) -> Iterator[Problem]:
        from . import primitives  # noqa: F401  (it says so if the extra is absent)

        if reason := settings.only_means("the server sees only the sum of the masked updates"):
            yield Problem(("protocol",), f"secure {reason}")
        elif settings.aggregation.kind == "mean" or any(rule.aggregation for rule in settings.rules):
            yield Problem(
                ("protocol",), "secure sums all tensors by weight, so the aggregation should be fedavg"
            )
        if settings.rounds.clients < FEWEST:
            yield Problem(("protocol",), f"secure needs at least {FEWEST} clients")

    def graph(self, clients: list[str]) -> tuple[dict[str, list[str]], int]:
        """Who holds each client's shares, and how many it takes: neighbours on a ring in random order."""
        secrets.SystemRandom().shuffle(clients)
        count = len(clients)
        reach = math.ceil((self.options.neighbours or max(32, 6 * math.log2(count or 1))) / 2)
        holders = {
            client: sorted({clients[(place + step) % count] for step in range(-reach, reach + 1)})
            for place, client in enumerate(clients)
        }
        return holders, max(FEWEST, math.floor(self.options.threshold * min(count, 2 * reach + 1)) + 1)

    def unmasked(self, job: "Job", iteration: int) -> set[str]:
        """Those whose update for this iteration may have been unmasked, even before a restart."""
        if self._unmasked is None:
            # A simulation has a roster. It holds every update anyway, and must be able to resume.
            self._unmasked = _journal(job).read() if job.store and not job.roster else []
        return {
            client for line in self._unmasked if line["iteration"] == iteration for client in line["clients"]
        }

    def note_unmasking(self, job: "Job", iteration: int, clients: list[str]) -> None:
        """On disk before any client is shown the survivors."""
        line = {"iteration": iteration, "clients": clients}
        earlier = [old for old in self._unmasked or [] if old["iteration"] == iteration]
        if job.store:
            with as_state_error("record the survivors"):
                _journal(job).append(line)
        self._unmasked = [*earlier, line]


def _journal(job: "Job") -> Journal:
    assert job.store
    return Journal(job.store.folder / "unmasked.jsonl")
