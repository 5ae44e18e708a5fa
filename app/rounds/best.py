"""Keeps the commit that scores best on `job.best.metric`."""

import logging

from pydantic import BaseModel

from ...config.settings import BestSettings
from ..errors import StateError, TensorError, suggest
from ..state.store import StateStore
from ..tensors.wire import encode, metadata_in
from .evaluations import Scores, Source

logger = logging.getLogger("kernelyard")

BEST = "best.safetensors"
_KEY = "kernelyard.best"
_COMMITS_BEFORE_A_WARNING = 2


class Best(BaseModel, frozen=True):
    """Says which commit is the best, and why. It is stored in that model's file, so one write holds both."""

    iteration: int
    metric: str
    mode: str
    value: float
    source: Source


class BestKeeper:
    """Compares commits by the most telling source that has given the metric."""

    def __init__(self, store: StateStore, settings: BestSettings, latest: int) -> None:
        self._store = store
        self._settings = settings
        self._names: set[str] | None = set()
        """The metrics that have been seen, until the wanted one is or a warning is given."""
        self._first = latest
        self.best = self._stored(latest)

    def consider(self, scores: Scores) -> str | None:
        """Keeps the commit if it is the best so far. Returns a reason to stop, once patience has run out."""
        settings = self._settings
        value = scores.metrics.get(settings.metric)
        if not isinstance(value, int | float):
            self._warn_if_never_seen(scores)
            return None
        self._names = None
        best = self.best
        if best and scores.source < best.source:
            return None
        is_better = best is None or (value < best.value if settings.mode == "min" else value > best.value)
        if best is None or is_better or scores.source > best.source:
            self._keep(scores, value)
        elif settings.patience and scores.commit.iteration - best.iteration >= settings.patience:
            return f"{settings.metric} has not improved since iteration {best.iteration}"
        return None

    def _keep(self, scores: Scores, value: float) -> None:
        settings = self._settings
        commit = scores.commit
        best = Best(
            iteration=commit.iteration,
            metric=settings.metric,
            mode=settings.mode,
            value=value,
            source=scores.source,
        )
        self._store.put(BEST, encode(commit.model, {_KEY: best.model_dump_json()}))
        self.best = best

    def _stored(self, latest: int) -> Best | None:
        """One that was chosen by other settings, or in a job that has started afresh, doesn't count."""
        data = self._store.get(BEST) if latest else None
        if data is None:
            return None
        try:
            best = Best.model_validate_json(metadata_in(data)[_KEY])
        except (KeyError, TensorError, ValueError):
            raise StateError(
                f"{BEST} in {self._store} is damaged. Move it away to go on without it"
            ) from None
        return best if (best.metric, best.mode) == (self._settings.metric, self._settings.mode) else None

    def _warn_if_never_seen(self, scores: Scores) -> None:
        if self._names is None or self.best:
            return
        self._names |= {name for name, value in scores.metrics.items() if isinstance(value, int | float)}
        if scores.commit.iteration > self._first + _COMMITS_BEFORE_A_WARNING:
            metric = self._settings.metric
            logger.warning("no commit has had job.best.metric, %r. %s", metric, suggest(metric, self._names))
            self._names = None
