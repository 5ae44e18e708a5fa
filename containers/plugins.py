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
from ..config.client import ClientSettings
from ..config.settings import Settings
from .checks import folders_for
from .entry import registrar
from .family import families_of
from .references import resolve

GROUP = "kernelyard.plugins"

logger = logging.getLogger("kernelyard")


def load_plugins(
    settings: Settings | ClientSettings, container: Any, outcomes: dict[str, str | None]
) -> list[Problem]:
    """Run the installed plugins and then the listed ones, except those that `outcomes` has seen.

    `outcomes` gains each plugin's reason for failing, or None. Returns a problem for each listed plugin
    that failed. An installed one that fails is only logged, and mentioned when a kind is not found.
    """
    installed = _installed(tuple(sys.path))
    for name, point in installed.items():
        if name in outcomes:
            continue
        failure = _run(name, point.load, container)
        outcomes[name] = failure
        outcomes[point.value] = failure  # the settings may list it by its reference
        if failure:
            logger.warning("%s", failure)
            for family in families_of(container).values():
                family.notes.append(f"Also, {failure}")
    problems = []
    for index, name in enumerate(settings.plugins):
        key = ("plugins", index)
        should_retry = outcomes.get(name) is not None and name not in installed
        if name not in outcomes or should_retry:
            outcomes[name] = _run(name, partial(resolve, name, folders_for(settings, key)), container)
        if failure := outcomes[name]:
            problems.append(Problem(key, failure))
    return problems


@lru_cache(maxsize=1)
def _installed(path: tuple[str, ...]) -> dict[str, EntryPoint]:
    """Return the installed plugins. The scan is cached for `path`, because it is slow."""
    return {point.name: point for point in sorted(entry_points(group=GROUP), key=lambda point: point.name)}


def _run(name: str, load: Callable[[], Any], container: Any) -> str | None:
    """Run a plugin, and return why it failed, or None. A failure undoes the plugin's registrations."""
    with ExitStack() as undo:
        for family in families_of(container).values():
            undo.callback(family.checkpoint())
        token = registrar.set(name)
        try:
            plugin = load()
            register = plugin.register if isinstance(plugin, ModuleType) else plugin
            register(container)
        except (Exception, SystemExit) as error:
            return f"the plugin {name} failed: {cause(error)}"
        finally:
            registrar.reset(token)
        undo.pop_all()
    return None
