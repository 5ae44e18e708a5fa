"""Prints settings.md from the settings models and the built-in kinds. `make docs` runs it."""

import inspect
from typing import get_args

from pydantic import BaseModel

import kernelyard as ky
from kernelyard.config.choices import Choice
from kernelyard.containers.family import families_of

HEAD = """# Settings reference

Generated from the models by `make docs`. [Configuring](configuring.md) says how settings are read.

| Key | Default | Meaning |
|---|---|---|"""


def section_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return None if issubclass(annotation, Choice) else annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)


def default_of(field):
    if field.is_required():
        return "required"
    return "" if field.default_factory or field.default is None else f"`{field.default}`"


def rows(model, prefix=""):
    for name, field in model.model_fields.items():
        section = section_in(field.annotation)
        if field.description or not section:
            meaning = " ".join((field.description or "").split())
            yield f"| `{prefix}{name}` | {default_of(field)} | {meaning} |"
        if section:
            each = ".*" if str(field.annotation).startswith(("list", "dict")) else ""
            yield from rows(section, f"{prefix}{name}{each}.")


def page():
    lines = [HEAD, *rows(ky.Settings)]
    for name, family in families_of(ky.build_container()).items():
        if name == "operator_infos":  # no setting names these
            continue
        lines += [f"\n## {name}\n\n| Kind or option | Default | Meaning |\n|---|---|---|"]
        for kind in family.known():
            entry = family.entries(kind)[0]
            lines += [f"| **{kind}** | | {inspect.getdoc(entry.implementation).splitlines()[0]} |"]
            lines += rows(entry.options) if entry.options else []
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
