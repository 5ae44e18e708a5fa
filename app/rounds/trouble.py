"""Counts a job's failures, and says when it may try again."""

from collections.abc import Callable

from ...config.settings import RoundSettings
from ..messages.events import AttemptFailed, Event, Paused, Resumed

_FIRST_BACKOFF = 0.25
_MAX_BACKOFF = 30.0


class Trouble:
    """`rounds.max_failures` in a row pause a job for `rounds.silence`. An admin's pause has no end."""

    def __init__(self, settings: RoundSettings, emit: Callable[[Event], None]) -> None:
        self._settings = settings
        self._emit = emit
        self._limit = settings.max_failures
        self._backoff = _FIRST_BACKOFF
        self.failures = 0
        """How many tries have failed since the last commit."""
        self.paused: str | None = None
        """The reason, while it is paused."""
        self.resumes_at: float | None = None
        self.retry_at: float | None = None
        """When a write that failed is tried again."""

    def fail(self, iteration: int, reason: str, now: float) -> None:
        self.failures += 1
        self._emit(AttemptFailed(iteration, self.failures, reason))
        if self.failures >= self._limit and not self.paused:
            self.pause(f"iteration {iteration} failed {self.failures} times in a row: {reason}")
            self.resumes_at = now + self._settings.silence

    def back_off(self, now: float) -> None:
        self.retry_at = now + self._backoff
        self._backoff = min(2 * self._backoff, _MAX_BACKOFF)

    def may_write(self, now: float) -> bool:
        return not (self.paused or self.is_backing_off(now))

    def is_backing_off(self, now: float) -> bool:
        return self.retry_at is not None and now < self.retry_at

    def wrote(self) -> None:
        self.retry_at = None
        self._backoff = _FIRST_BACKOFF

    def committed(self) -> None:
        self.failures = 0
        self._limit = self._settings.max_failures

    def pause(self, reason: str) -> None:
        self.paused = reason
        self.resumes_at = None
        self._emit(Paused(reason))

    def resume(self, now: float) -> None:
        if self.paused:
            self._emit(Resumed())
        self.paused = None
        self.resumes_at = None
        self._limit = self.failures + self._settings.max_failures
        if self.retry_at is not None:
            self.retry_at = now
