"""Lays out what each client did and when, as bars that a template draws."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .text import duration

Changes = Sequence[tuple[str, float]]
"""One client's changes of state, oldest first, as the state and the seconds since 1970."""

STATES = ("selected", "downloading", "training", "uploading", "left")
"""The states that get a bar. In the others, a client only waits."""

_MAX_CHANGES = 60
_MIN_SECONDS = 4.0
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)
_MAX_TICKS = 6


@dataclass(frozen=True)
class Bar:
    """One stretch in one state. `left` and `width` are percentages of the timeline's width."""

    state: str
    seconds: float
    left: float
    width: float


@dataclass(frozen=True)
class Timeline:
    bars: dict[str, list[Bar]]
    """By client."""
    ticks: list[tuple[float, str]]
    """The percentage and the text of each mark on the axis."""


def lay_out(changes: Mapping[str, Changes], since: float, end: float) -> Timeline:
    """Returns a timeline that runs up to `end`. It starts at the first bar, but not before `since`."""
    stretches = {client: list(_stretches(own[-_MAX_CHANGES:], end)) for client, own in changes.items()}
    begins = [begin for own in stretches.values() for _, begin, finish in own if finish >= since]
    first = min(begins, default=end)
    start = min(max(first, since), end - _MIN_SECONDS)
    scale = 100 / (end - start)
    bars: dict[str, list[Bar]] = {}
    for client, own in stretches.items():
        for state, begin, finish in own:
            if finish >= start:
                left = (max(begin, start) - start) * scale
                width = (finish - start) * scale - left
                bars.setdefault(client, []).append(Bar(state, finish - begin, left, width))
    return Timeline(bars, _ticks(end - start))


def _stretches(changes: Changes, end: float) -> Iterator[tuple[str, float, float]]:
    finishes = [*(time for _, time in changes[1:]), end]
    for (state, begin), finish in zip(changes, finishes, strict=False):
        if state in STATES:
            yield state, min(begin, end), min(max(begin, finish), end)


def _ticks(seconds: float) -> list[tuple[float, str]]:
    step = next((step for step in _STEPS if seconds / step <= _MAX_TICKS), seconds / _MAX_TICKS)
    ages = [count * step for count in range(1, int(seconds / step) + 1)]
    return [(100 - 100 * age / seconds, f"-{duration(age)}") for age in ages]
