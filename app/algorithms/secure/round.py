"""The phases of one attempt at a secure sum."""

import secrets
from collections.abc import Callable, Iterable, Sequence, Set
from enum import IntEnum
from typing import Any

from ...errors import CommitError, Refusal
from ...rounds.outcomes import WAITING, Failed, NewModel, Outcome, Remember, Waiting
from ...rounds.round import Opening, Round
from ...tensors.model import Model
from .masked import MaskedSum
from .messages import MIN_CLIENTS

Graph = Callable[[list[str]], tuple[dict[str, list[str]], int]]


class Phase(IntEnum):
    KEYS = 0
    SHARES = 1
    UPDATES = 2
    SIGNATURES = 3
    UNMASKING = 4


class SecureRound(Round):
    """Each phase ends when all who took part in the one before have answered, or at a deadline of its own.

    The `spent` clients sit out, since their updates for this iteration may have been unmasked before.
    """

    def __init__(self, opening: Opening, name: str, precision: int, graph: Graph, spent: Set[str]) -> None:
        super().__init__(opening)
        self.session = secrets.token_hex(16)
        self.phase = Phase.KEYS
        self.answers: list[dict[str, Any]] = [{} for _ in Phase]
        self.answers[Phase.UPDATES] = self.reports.clients
        self.holders: dict[str, list[str]] = {}
        self.threshold = 0
        self.anonymous = True
        self.accumulator = self._sum = MaskedSum(
            self.accumulator, self.context.commit.model, self.session, precision
        )
        self._name = name
        self._precision = precision
        self._graph = graph
        self._spent = spent
        self._survivors_noted = False

    def terms(self) -> dict[str, Any]:
        own = {
            "session": self.session,
            "precision": self._precision,
            "clients": self.settings.clients,
            "max_weight": self.settings.max_weight,
        }
        return super().terms() | {self._name: own}

    @property
    def collecting(self) -> bool:
        return self.phase == Phase.KEYS

    def candidates(self, present: Sequence[str]) -> Sequence[str]:
        return [client for client in super().candidates(present) if client not in self._spent]

    def select(self, chosen: Iterable[str], now: float) -> None:
        super().select((client for client in chosen if client not in self._spent), now)
        if self.deadline is None and self._spent:  # so that the job pauses, and says why, if too few are left
            self.start_clock(now)

    def awaits(self, client: str) -> bool:
        return super().awaits(client) and client not in self.answers[Phase.KEYS]

    def expect(self, client: str, session: str, phase: Phase, now: float) -> None:
        """Raises a `Refusal` unless the client did its part in the phase before this one."""
        if session != self.session:
            raise Refusal("late", "that session is over", 0)
        if client not in (self.answers[phase - 1] if phase else self.selected):
            raise Refusal("unselected", f"{client} has no part in this step", self.seconds_left(now))

    def answer(self, client: str, phase: Phase, answer: Any, now: float) -> None:
        """Takes an expected client's answer. One that is sent again is accepted, as a reply may be lost."""
        answers = self.answers[phase]
        if client in answers and answers[client] == answer:
            return
        if self.phase != phase or client in answers:
            raise Refusal("late", "that step is not open to this client", self.seconds_left(now))
        answers[client] = answer

    def admit(self, client: str, iteration: int, now: float) -> None:
        self.expect(client, self.session, Phase.UPDATES, now)
        if client in self.reports.clients:
            raise Refusal("repeated", f"{client} has already reported for iteration {iteration}", 0)
        if iteration != self.iteration or self.phase != Phase.UPDATES or self._survivors_noted:
            raise Refusal("late", "masked updates are not being taken", self.seconds_left(now))

    def tick(self, now: float) -> Outcome:
        if self.phase == Phase.UPDATES and self._survivors_noted:
            return self._next_phase(now)
        expected = len(self.answers[self.phase - 1]) if self.phase else self.settings.clients
        if len(self.answers[self.phase]) < expected and self.seconds_left(now):
            return WAITING
        if self.phase == Phase.KEYS:
            self.holders, self.threshold = self._graph(list(self.answers[Phase.KEYS]))
        if shortfall := self._shortfall():
            return Failed(shortfall)
        if self.phase == Phase.UPDATES:  # the survivors are stored before any client is shown them
            self._survivors_noted = True
            return Remember({"iteration": self.iteration, "clients": list(self.reports.clients)})
        return NewModel(self.aggregate) if self.phase == Phase.UNMASKING else self._next_phase(now)

    def aggregate(self) -> Model:
        self._sum.unmask(
            [mask for client in self.answers[Phase.SHARES] for mask in self._masks_left_by(client)]
        )
        return super().aggregate()

    def _next_phase(self, now: float) -> Waiting:
        self.phase = Phase(self.phase + 1)
        self.start_clock(now)
        return Waiting(news=True)

    def _masks_left_by(self, client: str) -> list[tuple[bytes, bool]]:
        """Returns what removes a survivor's own mask, or else the masks that survivors shared with it."""
        from . import primitives as crypto

        keys = self.answers[Phase.KEYS]
        revealed = self.answers[Phase.UNMASKING]
        survivors = self.reports.clients
        numbered = enumerate(self.holders[client], 1)
        shares = [(number, revealed[holder][client]) for number, holder in numbered if holder in revealed]
        secret = crypto.join_secret(
            {number: bytes.fromhex(share) for number, share in shares[: self.threshold]}
        )
        if client in survivors and crypto.statement(secret.hex()).hex() == keys[client].commitment:
            return [(secret, False)]
        if client not in survivors and crypto.public_key(secret).hex() == keys[client].keys.mask:
            peers = {
                peer: bytes.fromhex(keys[peer].keys.mask)
                for peer in self.holders[client]
                if peer in survivors
            }
            return [(crypto.agree(secret, key, "mask"), client < peer) for peer, key in peers.items()]
        raise CommitError(f"the shares of {client} don't rebuild its secret")

    def _shortfall(self) -> str:
        """Says why the attempt can't go on, if so. Clients check the same before they reveal anything."""
        present = self.answers[self.phase]
        step = self.phase.name.lower()
        needed = max(MIN_CLIENTS, len(self.answers[Phase.KEYS]) // 2 + 1)
        if self.phase <= Phase.UPDATES:
            needed = max(needed, self.quorum)
        spent = ""
        if self._spent:
            spent = f". {len(self._spent)} sit out, as their updates may have been unmasked in a sum"
        if len(present) < needed:
            return f"{len(present)} clients sent {step} by the deadline, and {needed} are needed{spent}"
        for client in self.answers[min(self.phase, Phase.SHARES)]:
            if sum(holder in present for holder in self.holders[client]) < self.threshold:
                return f"too few clients sent {step}: a secret needs {self.threshold} of its shares{spent}"
        if self.phase == Phase.UPDATES and not self._connected(present.keys()):
            return "the survivors' masks fall into separate groups, each of whose sums would show"
        return ""

    def _connected(self, survivors: Set[str]) -> bool:
        reached = [next(iter(survivors))]
        left = set(survivors) - {reached[0]}
        for client in reached:
            found = left.intersection(self.holders[client])
            reached += found
            left -= found
        return not left
