"""What a container can tell about itself: its schema, its wiring and its final settings."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dependency_injector.providers import Provider
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from ..app.errors import Key, RegistrationError
from ..config.choices import Choice, StageChoice, items_of
from ..config.options import validate
from ..config.secrets import masked
from ..config.settings import OPTIONAL_CHOICES, Settings
from .cache import DeviceSelector
from .family import Registry, families_of

Json = dict[str, Any]


def schema(container: Any) -> Json:
    """A JSON Schema for settings files, with the options of every kind that the container offers."""
    kinds = {name: dict(_options_by_kind(family)) for name, family in families_of(container).items()}
    models = {model: None for family in kinds.values() for models in family.values() for model in models}
    links, document = models_json_schema([(model, "validation") for model in {Settings: None} | models])
    definitions = document["$defs"]

    def definition(model: type[BaseModel]) -> Any:
        return definitions[links[model, "validation"]["$ref"].rpartition("/")[2]]

    for choice in [*Choice.__subclasses__(), *StageChoice.__subclasses__()]:
        if choice.__name__ in definitions:
            family = {kind: list(map(definition, models)) for kind, models in kinds[choice.family].items()}
            definitions[choice.__name__] = _choice(family)
    for section in definitions.values():
        if section.get("type") == "object":
            section["type"] = ["object", "null"]  # a section whose lines are all commented out
    root = definitions.pop("Settings")
    for optional in OPTIONAL_CHOICES:
        root["properties"][optional]["anyOf"].append({"const": "none"})
    dialect = "http://json-schema.org/draft-07/schema#"
    return {"$schema": dialect, **root, "patternProperties": {"^x-": {}}, "$defs": definitions}


def _options_by_kind(family: Registry[Any]) -> Iterator[tuple[str, list[type[BaseModel]]]]:
    for key in family.known():
        with suppress(RegistrationError):  # a lazy reference whose library is absent
            yield str(key), list({entry.options: None for entry in family.entries(key) if entry.options})


def _choice(kinds: dict[str, list[Json]]) -> Json:
    spellings = {
        kind: "".join(f"[{c}{c.upper()}]" if c.isalpha() else re.escape(c) for c in kind) for kind in kinds
    }
    name = {
        "type": "string",
        "anyOf": [{"enum": list(kinds)}, {"pattern": f"^({'|'.join(spellings.values())})$|:"}],
    }
    options = [
        {
            "if": {"properties": {"kind": {"pattern": f"^{spellings[kind]}$"}}, "required": ["kind"]},
            "then": {
                "properties": {"kind": {}}
                | {k: v for model in models for k, v in model["properties"].items()},
                "required": [option for model in models for option in model.get("required", [])],
                "additionalProperties": False,
            },
        }
        for kind, models in kinds.items()
    ]
    return {
        "anyOf": [name, {"type": "object", "properties": {"kind": name}, "allOf": options}, {"type": "null"}]
    }


def description(container: Any) -> Json:
    """For a job's summary."""
    return {
        "settings": {key: leaf["value"] for key, leaf in resolved(container).items()},
        "wiring": wiring(container),
    }


def resolved(container: Any) -> Json:
    """Every setting's final value and origin, by dotted key. Secrets are masked."""
    settings = container.checked()

    def leaves(value: Any, at: Key) -> Iterator[tuple[Key, Any]]:
        if isinstance(value, Choice):
            yield (*at, "kind"), value.kind
            family = getattr(container, value.family)
            entries = (
                family.entries(value.kind) if isinstance(family, Registry) and value.kind in family else []
            )
            for model, entry in {entry.options: entry for entry in entries if entry.options}.items():
                yield from leaves(validate(model, entry.own(family.options_of(value))), at)
        elif isinstance(value, BaseModel | dict | list) and (items := list(items_of(value))):
            for name, item in items:
                yield from leaves(item, (*at, name))
        else:
            yield at, value

    def origin(key: Key) -> str:
        given = settings.origins.by_key
        shorthand = given.get(key[:-1]) if key[-1] == "kind" else None
        return str(given.get(key) or shorthand or "default")

    def shown(key: Key, value: Any) -> Any:
        for name in reversed(key):
            value = masked(name, value)
        return value

    return {
        ".".join(map(str, key)): {"value": shown(key, value), "origin": origin(key)}
        for key, value in leaves(settings, ())
    }


def wiring(container: Any) -> Json:
    """Each named provider: what it provides, and the named providers that it needs.

    Nearly all need the settings, so those edges are left out.
    """
    names = {provider: name for name, provider in container.providers.items()}

    def needs(start: Provider[Any]) -> list[str]:
        found, seen, queue = [], {start}, list(start.related)
        for provider in queue:
            if provider not in seen:
                seen.add(provider)
                if provider in names:
                    found.append(names[provider])
                else:
                    queue += provider.related
        return [name for name in found if name not in ("settings", "checked")]

    return {
        name: {
            "provides": _provides(provider),
            "overridden": bool(provider.overridden),
            "needs": needs(provider),
        }
        for provider, name in names.items()
        if name not in ("settings", "checked")
    }


def _provides(provider: Any) -> list[str]:
    provider = provider.last_overriding or provider
    if isinstance(provider, Registry):
        if isinstance(provider, DeviceSelector) and provider.selector:
            return [f"{provider.selector()}: {provider.entries(provider.selector())[0].label}"]
        if not provider.choices():
            return [f"any of {', '.join(map(str, provider.known()))}"]
        return [f"{choice}: {provider.entries(choice.kind)[0].label}" for choice in provider.choices()]
    name = getattr(getattr(provider, "provides", None), "__qualname__", None)
    return [name] if isinstance(name, str) else []
