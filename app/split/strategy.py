"""Which operator, and how to share it out."""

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
        return f"{self.op_type}/{self.dtype}{'/depthwise' * self.depthwise}"


class Piece(NamedTuple):
    device: int
    span: range


@dataclass(frozen=True)
class SplitStrategy:
    """Each device's share is in proportion to its rate, and is run as `tiles` pieces in turn."""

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
        """`tiles` for each device. Some are empty if `size` is small, but no device idles that needn't."""
        count, parts = len(self.rates), [rate / max(self.rates) for rate in self.rates]
        ends = [0]
        for device, reached in enumerate(accumulate(parts), 1):
            end = round(size * reached / sum(parts))
            ends.append(
                min(max(end, ends[-1] + 1), size - count + device) if size >= count else min(device, size)
            )
        return [
            Piece(device, range(*(start + (stop - start) * t // self.tiles for t in (tile, tile + 1))))
            for device, (start, stop) in enumerate(pairwise(ends))
            for tile in range(self.tiles)
        ]
