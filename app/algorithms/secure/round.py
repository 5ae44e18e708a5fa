"""The phases of one attempt at a secure sum."""

import secrets
from collections.abc import Callable, Collection, Set
from enum import IntEnum
from typing import Any

from ...errors import CommitError, Refusal
from ...rounds.outcomes import WAITING, Failed, NewModel, Outcome, Remember, Waiting
from ...rounds.round import Opening, Round
from ...tensors.model import Model
from .masked import MaskedSum
from .messages import MIN_CLIENTS
from .ring import layout_of

Graph = Callable[[list[str]], tuple[dict[str, list[str]], int]]

_ROOM_TO_GROW = 1024
"""Clients are told the largest cohort in advance. Under `clients: all`, more may enrol meanwhile."""


class Phase(IntEnum):
    KEYS = 0
    SHARES = 1
    UPDATES = 2
    SIGNATURES = 3
    UNMASKING = 4


class SecureRound(Round):
    """Each phase ends when all who took part in the one before have answered or left, or at its own deadline.

    The `spent` clients sit out, since their updates for this iteration may have been unmasked before.
    """

    def __init__(self, opening: Opening, name: str, precision: int, graph: Graph, spent: Set[str]) -> None:
        fixed_places = opening.context.settings.rounds.places
        self._max_members = fixed_places or max(opening.places, _ROOM_TO_GROW)
        super().__init__(opening)
        self.barred |= spent
        self.session = secrets.token_hex(16)
        self.phase = Phase.KEYS
        self.answers: list[dict[str, Any]] = [{} for _ in Phase]
        self.answers[Phase.UPDATES] = self.reports.clients
        self.holders: dict[str, list[str]] = {}
        self.threshold = 0
        self.anonymous = True
        layout = layout_of(self.context.commit.model, self.context.space)
        self.accumulator = self._sum = MaskedSum(self.accumulator, layout, self.session, precision)
        self._name = name
        self._precision = precision
        self._graph = graph
        self._spent = spent
        self._survivors_noted = False
        self._gone: set[str] = set()

    def terms(self) -> dict[str, Any]:
        own = {
            "session": self.session,
            "precision": self._precision,
            "clients": self._max_members,
            "max_weight": self.settings.max_weight,
        }
        return super().terms() | {self._name: own}

    @property
    def collecting(self) -> bool:
        return self.phase == Phase.KEYS

    def resize(self, places: int, quorum: int) -> None:
        super().resize(min(places, self._max_members), quorum)

    @property
    def answered(self) -> Collection[str]:
        return self.answers[self.phase]

    @property
    def awaited(self) -> list[str]:
        return (
            list(filter(self.is_waiting_for, self.answers[self.phase - 1])) if self.phase else super().awaited
        )

    def is_waiting_for(self, client: str) -> bool:
        if self.collecting:
            return self.awaits(client)
        return client in self.answers[self.phase - 1] and not (
            client in self.answered or client in self._gone
        )

    def drop(self, client: str, reason: str, now: float) -> None:
        """Once the cohort is formed, the place stays taken. An update that is in the sum stays there."""
        if self.collecting:
            super().drop(client, reason, now)
            return
        self._gone.add(client)
        if client not in self.reports.clients:
            self.missed[client] = reason

    def waits_for(self) -> str:
        if self.collecting:
            return super().waits_for() + self._about_the_spent
        return f"{len(self.answered)} of {len(self.answers[self.phase - 1])} clients have sent {self._step}"

    def left_out(self) -> dict[str, str]:
        return {
            client: why for client, why in super().left_out().items() if client not in self.reports.clients
        }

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
        if not (self.has_collected(now) if self.collecting else self._has_heard_all(now)):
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

    def _has_heard_all(self, now: float) -> bool:
        missing = len(self.answers[self.phase - 1]) - len(self.answered)
        return (missing <= len(self._gone) and not self.awaited) or self.is_past_deadline(now)

    @property
    def _step(self) -> str:
        return self.phase.name.lower()

    @property
    def _about_the_spent(self) -> str:
        if not self._spent:
            return ""
        return f". {len(self._spent)} sit out, as their updates may have been unmasked in a sum"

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
        step = self._step
        spent = self._about_the_spent
        needed = max(MIN_CLIENTS, len(self.answers[Phase.KEYS]) // 2 + 1)
        if self.phase <= Phase.UPDATES:
            needed = max(needed, self.quorum)
        if len(present) < needed:
            return f"{len(present)} clients sent {step}, and {needed} are needed{spent}"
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
