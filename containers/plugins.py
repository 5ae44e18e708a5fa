"""Plugins: functions that are given a container and register into it."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache, partial
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

from ..app.errors import Problem, cause
from ..config.settings import Settings
from .checks import folders_for
from .entry import registrar
from .family import families_of
from .references import resolve

GROUP = "kernelyard.plugins"

logger = logging.getLogger("kernelyard")


def load_plugins(settings: Settings, container: Any, outcomes: dict[str, str | None]) -> list[Problem]:
    """Run the installed plugins and then the listed ones, except those that `outcomes` has seen.

    A listed plugin that fails is a problem. An installed one is only noted, in case of a miss.
    """
    installed = _installed(tuple(sys.path))
    for name, point in installed.items():
        if name not in outcomes:
            outcomes[name] = outcomes[point.value] = failure = _run(name, point.load, container)
            if failure:
                logger.warning("%s", failure)
                for family in families_of(container).values():
                    family.notes.append(f"Also, {failure}")
    problems = []
    for index, name in enumerate(settings.plugins):
        key = ("plugins", index)
        if name not in outcomes or (outcomes[name] and name not in installed):
            outcomes[name] = _run(name, partial(resolve, name, folders_for(settings, key)), container)
        if failure := outcomes[name]:
            problems.append(Problem(key, failure))
    return problems


@lru_cache(maxsize=1)
def _installed(path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Cached for each `sys.path`, since the scan takes longer than building a container."""
    return {point.name: point for point in sorted(entry_points(group=GROUP), key=lambda point: point.name)}


def _run(name: str, load: Callable[[], Any], container: Any) -> str | None:
    """Why it failed, if it did. A plugin that fails leaves none of its registrations."""
    with ExitStack() as undo:
        for family in families_of(container).values():
            undo.callback(family.checkpoint())
        token = registrar.set(name)
        try:
            plugin = load()
            (plugin.register if isinstance(plugin, ModuleType) else plugin)(container)
        except (Exception, SystemExit) as error:
            return f"the plugin {name} failed: {cause(error)}"
        finally:
            registrar.reset(token)
        undo.pop_all()
    return None
