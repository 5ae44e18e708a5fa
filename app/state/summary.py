"""What a store tells about its job besides the commits: its settings, wiring and running totals."""

import logging
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from ..errors import StateError
from .store import StateStore

logger = logging.getLogger("kernelyard")

Totals = dict[str, dict[str, float]]

_NAME = "summary.json"


class Summary(BaseModel):
    """The settings and the wiring are those of the last start. The totals are over all starts."""

    settings: dict[str, Any] = {}
    wiring: dict[str, dict[str, Any]] = {}
    costs: Totals = {}
    client_costs: Totals = {}
    tables: Totals = {}

    @classmethod
    def read(cls, store: StateStore) -> "Summary":
        """Returns an empty summary if it is absent or damaged, since no job depends on it."""
        try:
            return cls.model_validate_json(store.get(_NAME) or b"{}")
        except (StateError, ValidationError):
            logger.error("%s in %s is damaged or can't be read, so it is left out", _NAME, store)
            return cls()

    def write(self, store: StateStore) -> None:
        store.put(_NAME, [to_json(dict(self), fallback=str)])
