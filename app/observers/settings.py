"""A job's settings, in the form in which observers record them."""

import json
from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from ...config.settings import Settings

Describe = Callable[[], dict[str, Any]]
"""Returns the container's description. Its `settings` are by dotted key, with secrets masked."""


def flat_settings(describe: Describe, settings: Settings) -> dict[str, Any]:
    """Returns each setting as a JSON value, by a dotted key that doesn't depend on how it was written.

    A single item that stands for a list gets its index, so `compression.kind` becomes `compression.0.kind`.
    """
    singles = [".".join(map(str, key)) for key in settings.origins.singles]
    flat = {}
    for key, value in describe()["settings"].items():
        for single in singles:
            if key.startswith(f"{single}.") or (key == single and value != []):
                key = f"{single}.0{key.removeprefix(single)}"
        flat[key] = json.loads(to_json(value, fallback=str, inf_nan_mode="strings"))
    return flat
