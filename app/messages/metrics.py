"""What a metric may be, and how the user's metrics are made fit to send."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from math import isfinite, prod
from typing import Annotated, Any

import numpy as np
from pydantic import Field, StringConstraints

logger = logging.getLogger("kernelyard")

MAX_METRICS = 64
MAX_NAME_LENGTH = 100
MAX_LIST_LENGTH = 1000
MAX_METRICS_BYTES = 64_000
"""The limit on the JSON of one result's metrics."""

Metric = float | list[float]

_Name = Annotated[str, StringConstraints(min_length=1, max_length=MAX_NAME_LENGTH)]
_List = Annotated[list[float], Field(min_length=1, max_length=MAX_LIST_LENGTH)]

Metrics = Annotated[
    dict[_Name, Annotated[float | _List, Field(union_mode="left_to_right")]], Field(max_length=MAX_METRICS)
]

_FEW = 12  # this many numbers with ASCII names always fit in MAX_METRICS_BYTES
_MAX_PLAIN_NAMES = 1000
_plain_names: set[str] = set()
"""The ASCII names that have passed the checks once, and need none again."""

_MAX_WARNINGS = 1000
_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class LeftOut:
    """Stands in for a metric that can't be sent, and says why."""

    reason: str


def finite_metrics(metrics: Any) -> dict[str, Metric]:
    """Returns the metrics that can be sent, as floats and lists of floats.

    It never raises. Each metric that it leaves out is named in a warning, once in a process.
    """
    if type(metrics) is dict and len(metrics) <= _FEW:  # this runs for every client, so it calls little
        for name, value in metrics.items():
            if type(value) is not float or name not in _plain_names or not isfinite(value):
                return _checked(metrics)
        return metrics.copy()
    return _checked(metrics)


def _checked(metrics: Any) -> dict[str, Metric]:
    kept = {}
    for name, value in sifted(metrics).items():
        if isinstance(value, LeftOut):
            warn_once(name, "is left out", value.reason)
        else:
            kept[name] = value
            if name.isascii() and len(_plain_names) < _MAX_PLAIN_NAMES:
                _plain_names.add(name)
    return kept


def sifted(metrics: Any) -> dict[str, Metric | LeftOut]:
    """Returns each metric as a float, a list of floats or a `LeftOut`. It logs nothing.

    The result can be pickled, so another process can pass it to `finite_metrics` and log the warnings.
    """
    if metrics is None:
        return {}
    if not hasattr(metrics, "items"):
        return {"metrics": LeftOut(f"it should map names to numbers, and is a {type(metrics).__name__}")}
    result: dict[str, Metric | LeftOut] = {}
    count = 0
    size = 0
    for name, given in metrics.items():
        if not isinstance(name, str):
            result.setdefault(repr(name), LeftOut("its name is not text"))
            continue
        name = str.__str__(name)  # an enum's member or a NumPy string becomes plain text
        value = _name_problem(name) or _as_metric(given)
        if not isinstance(value, LeftOut):
            needed = _json_size(name, value)
            if count == MAX_METRICS:
                value = LeftOut(f"there are more than {MAX_METRICS} metrics")
            elif size + needed > MAX_METRICS_BYTES:
                value = LeftOut(f"with it, the metrics would be over {MAX_METRICS_BYTES:,} bytes of JSON")
            else:
                count += 1
                size += needed
        result[name] = value
    return result


def warn_once(name: str, what: str, why: str) -> None:
    """Logs what has happened to a metric and why, unless that has been logged for this name before."""
    key = (name[: 2 * MAX_NAME_LENGTH], what)
    if key in _warned or len(_warned) >= _MAX_WARNINGS:
        return
    _warned.add(key)
    logger.warning("the metric %r %s: %s", key[0], what, why)
    if len(_warned) == _MAX_WARNINGS:
        logger.warning("there have been %d warnings about metrics, and no more will be logged", _MAX_WARNINGS)


def forget_warnings() -> None:
    """Lets each metric be named in a warning again, as it should be in a new job."""
    _warned.clear()


def _name_problem(name: str) -> LeftOut | None:
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        return LeftOut(f"its name should have 1 to {MAX_NAME_LENGTH} characters")
    try:
        name.encode()
    except UnicodeEncodeError:
        return LeftOut("its name is not valid Unicode")
    return None


def _as_metric(value: Any) -> Metric | LeftOut:
    if isinstance(value, float | np.float32) and isfinite(value):
        return float(value)
    if isinstance(value, LeftOut):
        return value
    too_long = LeftOut(f"it has more than {MAX_LIST_LENGTH:,} numbers")
    try:
        if prod(getattr(value, "shape", ())) > MAX_LIST_LENGTH:  # a large tensor is never copied
            return too_long
        value = _unwrapped(value)
        numbers = list(islice(_numbers_in(value), MAX_LIST_LENGTH + 1))
    except OverflowError:
        return LeftOut("it is too large for a float")
    except Exception:  # any library's tensor may be given, and each raises its own errors
        return LeftOut(f"it is not a number or a list of numbers (its type is {type(value).__name__})")
    if len(numbers) > MAX_LIST_LENGTH:
        return too_long
    if not numbers:
        return LeftOut("it is empty")
    if not all(map(isfinite, numbers)):
        return LeftOut("it is or holds a NaN or an infinity")
    return numbers if isinstance(value, list | tuple) else numbers[0]


def _unwrapped(value: Any) -> Any:
    """Returns an array or a tensor as a Python number or list, and any other value as it is."""
    if hasattr(value, "tolist"):  # this also reads a tensor that is on a GPU, or has a gradient
        return value.tolist()
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    return value


def _numbers_in(value: Any) -> Iterator[float]:
    """Yields the numbers of a value, row by row. Raises a `TypeError` if it holds anything else."""
    if isinstance(value, list | tuple):
        for item in value:
            yield from _numbers_in(_unwrapped(item))
    elif isinstance(value, str | bytes | bytearray):  # `float` would parse text
        raise TypeError
    else:
        yield float(value)


def _json_size(name: str, value: Metric) -> int:
    """Returns the bytes that a metric takes in a JSON object, with its separators."""
    return len(json.dumps(name)) + len(repr(value)) + len(": , ")
