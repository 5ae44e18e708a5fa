"""A key names a kind of operator, and a strategy says how to share it among devices."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, get_args

from ...config.split import Mode
from ..errors import SplitError, suggest

ANY = "any"


@dataclass(frozen=True, order=True)
class SplitOpKey:
    """`dtype` is `int8` for all quantised operators, and `any` for a rule that serves every dtype."""

    op_type: str
    dtype: str = ANY
    depthwise: bool = False

    def __str__(self) -> str:
        suffix = "/depthwise" if self.depthwise else ""
        return f"{self.op_type}/{self.dtype}{suffix}"


class Piece(NamedTuple):
    device: int
    span: range


@dataclass(frozen=True)
class SplitStrategy:
    """Each device's share is in proportion to its rate, and is run as `tiles` pieces in turn.

    It raises `SplitError` unless it has a known mode, two or more positive rates and at least one tile.
    """

    mode: Mode
    rates: tuple[float, ...]
    tiles: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "rates", tuple(self.rates))
        if self.mode not in get_args(Mode):
            raise SplitError(f"there is no mode {self.mode!r}. {suggest(self.mode, get_args(Mode))}")
        if len(self.rates) < 2 or not all(0 < rate < math.inf for rate in self.rates) or self.tiles < 1:
            raise SplitError(
                f"a strategy needs two or more positive rates and a tile, not {self.rates}, {self.tiles}"
            )

    def pieces(self, size: int) -> list[Piece]:
        """Cuts `range(size)` into `tiles` pieces for each device. Some are empty if `size` is small."""
        pieces = []
        for device, (start, stop) in enumerate(pairwise(self._boundaries(size))):
            edges = [start + (stop - start) * tile // self.tiles for tile in range(self.tiles + 1)]
            pieces += [Piece(device, range(low, high)) for low, high in pairwise(edges)]
        return pieces

    def _boundaries(self, size: int) -> list[int]:
        """Returns 0, and then where each device's share ends. Every device gets work if there is enough."""
        devices = len(self.rates)
        if size < devices:
            return [min(device, size) for device in range(devices + 1)]
        parts = [rate / max(self.rates) for rate in self.rates]
        ends = [0]
        for served, reached in enumerate(accumulate(parts), 1):
            proportional = round(size * reached / sum(parts))
            earliest = ends[-1] + 1
            latest = size - (devices - served)
            ends.append(min(max(proportional, earliest), latest))
        return ends
