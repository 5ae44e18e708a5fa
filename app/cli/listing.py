"""`kernelyard list`."""

import inspect
from collections.abc import Hashable
from typing import Any

from rich.console import Group

from ...containers.container import Container
from ...containers.entry import entries_by_options
from ...containers.family import Registry, families_of
from ..errors import RegistrationError
from .output import Report, table


def listing(container: Container) -> Report:
    data = {
        name: {str(key): _describe(family, key) for key in family.known()}
        for name, family in families_of(container).items()
    }
    parts: list[Any] = []
    for name, kinds in data.items():
        rows = ([kind, _summary(about), _options(about["options"])] for kind, about in kinds.items())
        parts += [table([name, "", "options"], rows), ""]
    return Report(data, Group(*parts[:-1]))


def _describe(family: Registry[Any], key: Hashable) -> dict[str, Any]:
    try:
        entries = family.entries(key)
    except RegistrationError as error:
        return {"summary": str(error), "plugin": None, "options": {}, "candidates": []}
    options = {}
    for model in entries_by_options(entries):
        for name, field in model.model_fields.items():
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            options[name] = {"required": field.is_required(), "default": default, "help": field.description}
    return {
        "summary": inspect.cleandoc(entries[0].implementation.__doc__ or "").partition("\n")[0],
        "plugin": next((entry.plugin for entry in entries if entry.plugin), None),
        "options": options,
        "candidates": [{"name": entry.label, "serves": str(entry.params_info or "")} for entry in entries],
    }


def _summary(about: dict[str, Any]) -> str:
    return f"{about['summary']} (plugin {about['plugin']})".strip() if about["plugin"] else about["summary"]


def _options(options: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} (required)" if option["required"] else f"{name}={option['default']}"
        for name, option in options.items()
    )
