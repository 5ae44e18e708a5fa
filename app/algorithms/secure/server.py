import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import BaseModel, Field

from ....config.options import Options as BaseOptions
from ....config.settings import Settings
from ...rounds.protocol import Protocol
from ...rounds.round import Opening, Round
from .messages import MIN_CLIENTS
from .round import SecureRound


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
    name = "secure"
    kernels = (
        *Protocol.kernels,
        *("exchange_keys", "get_keys", "share_secrets", "get_secrets"),
        *("get_client_list", "push_list_signature", "get_list_signatures", "reconstruct_secrets"),
    )
    traits = ("masked",)
    needs = {  # noqa: RUF012
        "linear": "the server sees only the sum of the masked updates",
        "weighted": "it sums all tensors by weight, as fedavg does",
    }
    extra_bytes = 8
    journal = "unmasked"
    recalls_in_a_simulation = False  # that holds every update anyway, and must be able to resume

    def __init__(self, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self._unmasked: dict[int, set[str]] = {}
        """By iteration, the clients whose updates may have been unmasked in a sum."""

    def problems(self, settings: Settings) -> Iterator[str]:
        from . import primitives  # noqa: F401  (it says so if the extra is absent)

        if (settings.rounds.places or math.inf) < MIN_CLIENTS:
            yield f"needs at least {MIN_CLIENTS} clients"

    def quorum(self, usual: int) -> int:
        return max(usual, MIN_CLIENTS)

    def recall(self, lines: Sequence[Any]) -> None:
        for line in lines:
            self._unmasked.setdefault(line["iteration"], set()).update(line["clients"])

    def round(self, opening: Opening) -> Round:
        iteration = opening.context.commit.iteration + 1
        self._unmasked = {
            number: clients for number, clients in self._unmasked.items() if number >= iteration
        }
        spent = frozenset(self._unmasked.get(iteration, ()))
        return SecureRound(opening, self.name, self.options.precision, self.graph, spent)

    def graph(self, clients: list[str]) -> tuple[dict[str, list[str]], int]:
        """Returns who holds each client's shares, and how many it takes: neighbours on a shuffled ring."""
        secrets.SystemRandom().shuffle(clients)
        count = len(clients)
        neighbours = self.options.neighbours or max(32, 6 * math.log2(count or 1))
        reach = math.ceil(neighbours / 2)
        holders = {
            client: sorted({clients[(place + step) % count] for step in range(-reach, reach + 1)})
            for place, client in enumerate(clients)
        }
        shares = min(count, 2 * reach + 1)
        return holders, max(MIN_CLIENTS, math.floor(self.options.threshold * shares) + 1)
