"""Packages whose public names are imported when they are first used."""

import ast
import sys
from collections.abc import Callable, Collection
from importlib import import_module
from inspect import getsource


def lazy_face(
    package: str, optional: Collection[str] = ()
) -> tuple[Callable[[str], object], Callable[[], list[str]], list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`, from its imports under `if TYPE_CHECKING`.

    Names that need an extra are `optional`, and unlisted, so that `import *` works without it.
    """
    face = sys.modules[package]
    typed = next(node for node in ast.parse(getsource(face)).body if isinstance(node, ast.If))
    homes = {
        alias.name: "." * line.level + (line.module or "")
        for line in typed.body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }

    def attribute(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = vars(face)[name] = getattr(import_module(homes[name], package), name)
        return value

    listed = sorted(homes.keys() - set(optional))
    return attribute, lambda: listed, listed
