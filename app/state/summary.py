"""What a state folder tells about its job besides the commits: its settings, wiring and running totals."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from ..cost.ledger import add_costs

logger = logging.getLogger("kernelyard")

Totals = dict[str, dict[str, float]]

_SECONDS_APART = 10


class Summary(BaseModel):
    """The settings and the wiring are those of the last start. The totals are over all starts."""

    settings: dict[str, Any] = {}
    wiring: dict[str, dict[str, Any]] = {}
    costs: Totals = {}
    client_costs: Totals = {}
    tables: Totals = {}

    @classmethod
    def read(cls, folder: Path) -> "Summary":
        """An empty one if it is absent or damaged, since no job depends on it."""
        try:
            return cls.model_validate_json((folder / "summary.json").read_bytes())
        except (OSError, ValidationError):
            return cls()


class SummaryWriter:
    """`totals` gives those since this start. A resumed job writes none until it has added a commit."""

    def __init__(
        self,
        folder: Path,
        description: dict[str, Any],
        totals: Callable[[], dict[str, Totals]],
        resumed: bool,
    ) -> None:
        self._folder, self._description, self._totals = folder, description, totals
        self._earlier, self._silent, self._written = Summary.read(folder), resumed, -math.inf
        self.write()

    def committed(self, last: bool) -> None:
        """It grows with the clients, so it is not worth writing at every quick commit."""
        self._silent = False
        if last or time.monotonic() - self._written >= _SECONDS_APART:
            self.write()

    def write(self) -> None:
        if self._silent:
            return
        sums = {name: _added(getattr(self._earlier, name), rows) for name, rows in self._totals().items()}
        draft, self._written = self._folder / "summary.draft", time.monotonic()
        try:
            draft.write_bytes(to_json(self._description | sums, fallback=str))
            draft.replace(self._folder / "summary.json")
        except OSError as error:
            logger.error("can't write the summary in %s: %s", self._folder, error)


def _added(earlier: Totals, rows: Totals) -> Totals:
    sums = earlier | rows  # the rows are ours to change
    for name in earlier.keys() & rows.keys():
        add_costs(sums[name], earlier[name])
    return sums
