"""Which kernels each tensor of a model gets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...config.choices import Choice
from ...config.settings import Settings
from ..errors import Problem, SettingsError, TensorError, suggest
from ..tensors.spec import TensorSpec, globs, matches, role_of

Lookup = Callable[..., Any]
"""A family of kernels: called with a kind, a spec and options."""


@dataclass(frozen=True)
class Treatment:
    """A frozen tensor has no aggregation, and keeps its first value."""

    spec: TensorSpec
    aggregation: Choice | None
    optimizer: Choice | None


def assign(specs: Sequence[TensorSpec], settings: Settings, buffers: Iterable[str] = ()) -> list[Treatment]:
    """Apply the settings to each tensor. `buffers` holds the globs that a task declares."""
    names, buffers = [spec.name for spec in specs], globs(buffers)
    for glob in (glob for glob in buffers if not any(matches(name, glob) for name in names)):
        raise TensorError(f"the buffer {glob!r} matches no tensor. {suggest(glob, names, 8)}")
    idle = [
        Problem(
            ("rules", index, "match"), f"{rule.match!r} matches no tensor. {suggest(rule.match, names, 8)}"
        )
        for index, rule in enumerate(settings.rules)
        if not any(matches(name, rule.match) for name in names)
    ]
    if idle:
        raise SettingsError(settings.origins.locate(idle))
    return [_assignment(spec, settings, buffers) for spec in specs]


def _assignment(spec: TensorSpec, settings: Settings, buffers: Iterable[str]) -> Treatment:
    given: dict[str, Any] = {"aggregation": settings.aggregation, "optimizer": settings.optimizer}
    given |= {"freeze": False, "buffer": role_of(spec.name, buffers) == "buffer"}
    for rule in settings.rules:
        if matches(spec.name, rule.match):
            given |= {name: value for name, value in rule if value is not None}
    spec = replace(spec, role="buffer" if given["buffer"] else "parameter", device=settings.device)
    return Treatment(spec, *((None, None) if given["freeze"] else (given["aggregation"], given["optimizer"])))
