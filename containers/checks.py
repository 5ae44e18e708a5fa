"""Checks the settings against what a container really offers."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from ..app.errors import KernelyardError, Key, Problem, SettingsError, UnavailableError, suggest
from ..app.tensors.spec import TensorSpec
from ..config.choices import (
    AggregationChoice,
    Choice,
    ExecutorChoice,
    ProtocolChoice,
    RowOptimizerChoice,
    StageChoice,
    choices_in,
)
from ..config.options import validate
from ..config.settings import Settings
from .devices import check_device
from .family import Registry
from .references import resolve


def folders_for(settings: Settings, key: Key) -> list[Path]:
    """Where to look for the code that a setting names: beside its own file first."""
    origin = settings.origins.nearest(key)
    return [*([origin.folder] if origin else []), *settings.origins.folders, Path.cwd()]


def problems_in(settings: Settings, container: Any) -> list[Problem]:
    """Check every choice, and then how they fit. Options get absolute paths and hidden secrets."""
    problems, sound = [], []
    for key, choice in choices_in(settings):
        family = getattr(container, choice.family)
        family = family.last_overriding or family
        if isinstance(family, Registry):
            found = list(_check_choice(settings, key, choice, family))
            problems += found
            sound += [] if found else [(key, choice)]
    known = any(isinstance(choice, ProtocolChoice) for _, choice in sound)
    quorum = container.protocol().quorum(settings) if known else settings.rounds.quorum
    for key, choice in sound:
        if isinstance(choice, AggregationChoice):
            problems += _check_quorum(settings, key, choice, container, quorum)
        elif isinstance(choice, RowOptimizerChoice):
            if not container.optimizer_kernels.or_none(
                choice.kind, TensorSpec("float32", layout="rows"), options=choice
            ):
                problems.append(Problem(key, f"{choice.kind} has no candidate for rows, as a RuleKernel has"))
        elif isinstance(choice, ProtocolChoice):
            problems += _unless_absent(key, container.protocol().problems(settings))
        elif isinstance(choice, StageChoice | ExecutorChoice):
            chosen = getattr(container, choice.family)(choice.kind)
            problems += _unless_absent(key, (Problem(key, reason) for reason in chosen.problems(settings)))
    try:
        check_device(container.ps_cache, settings.device)
    except KernelyardError as error:
        problems.append(Problem(("device",), str(error)))
    if settings.population < settings.rounds.clients:
        problems.append(
            Problem(("simulation", "population"), f"is below rounds.clients, {settings.rounds.clients}")
        )
    for name in "slow", "poisoners":
        if getattr(settings.simulation, name) > (count := settings.population):
            problems.append(Problem(("simulation", name), f"is more than the {count} clients that there are"))
    return problems


def _unless_absent(key: Key, problems: Iterator[Problem]) -> list[Problem]:
    try:
        return list(problems)
    except UnavailableError as error:
        return [Problem(key, str(error))]


def _check_choice(settings: Settings, key: Key, choice: Choice, family: Any) -> Iterator[Problem]:
    try:
        if ":" in choice.kind and choice.kind not in family:
            family.register(choice.kind, resolve(choice.kind, folders_for(settings, key)))
        entries = {entry.options: entry for entry in family.entries(choice.kind) if entry.options}
    except KernelyardError as error:
        yield Problem((*key, "kind") if (*key, "kind") in settings.origins.by_key else key, str(error))
        return
    known = [name for model in entries for name in model.model_fields]
    for name in (name for name in choice.options if name not in known):
        hint = suggest(name, known) if known else "It has none"
        yield Problem((*key, name), f"{choice.kind} has no such option. {hint}")
    for model, entry in entries.items():
        try:
            options = validate(model, entry.own(family.options_of(choice)), key)
        except SettingsError as error:
            yield from error.problems
        else:
            for name, value in settings.origins.anchor(options, key):
                if name in choice.options and (
                    value != getattr(options, name) or isinstance(value, SecretStr)
                ):
                    choice.options[name] = value


def _check_quorum(
    settings: Settings, key: Key, choice: Choice, container: Any, quorum: int
) -> Iterator[Problem]:
    kernel = container.aggregation_kernels.or_none(choice.kind, TensorSpec("float32"), **choice.options)
    if (fewest := getattr(kernel, "fewest_updates", 1)) > quorum:
        blamed = ("rounds", "quorum") if ("rounds", "quorum") in settings.origins.by_key else key
        lever = "rounds.quorum" if quorum == settings.rounds.quorum else "protocol.size"
        message = f"{choice} needs at least {fewest} updates, but a commit may hold {quorum}"
        yield Problem(blamed, f"{message}. Raise {lever} to {fewest}")
