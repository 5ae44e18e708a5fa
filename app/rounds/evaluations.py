"""The evaluations of the last commit, as they come in."""

from typing import Any

from .metrics import WeightedMetrics

Line = dict[str, Any]


class Evaluations:
    """Combines the evaluations of one commit at a time. `recorded` is the last line of their journal."""

    def __init__(self, iteration: int, recorded: Line | None) -> None:
        self.current = WeightedMetrics()
        self._iteration = iteration
        self._recorded = recorded

    @property
    def latest(self) -> Line | None:
        """The line for the last commit that anyone has evaluated."""
        current = self.current
        if not current.means:
            return self._recorded
        return {
            "iteration": self._iteration,
            "clients": len(current.clients),
            "metrics": current.means.copy(),
        }

    def take_unrecorded(self) -> Line | None:
        """Returns the line that the journal should gain, if there is one."""
        line = self.latest
        if line == self._recorded:
            return None
        self._recorded = line
        return line

    def move_to(self, iteration: int) -> None:
        self.current = WeightedMetrics()
        self._iteration = iteration
