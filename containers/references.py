"""Imports `package.module:name`, also from a file beside the settings."""

import hashlib
import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from .. import app
from ..app.errors import RegistrationError, cause
from ..app.extras import needs_extra


def resolve(reference: str, folders: Iterable[Path] = ()) -> Any:
    """Import and return what `package.module:name` or `file.py:name` refers to.

    A module in one of `folders` goes before an installed one. Raises `RegistrationError` on any failure.
    """
    module, colon, name = reference.partition(":")
    dotted = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    top, dot, rest = dotted.partition(".")
    try:
        for folder in folders:
            if spec := PathFinder.find_spec(top, [str(folder)]):
                top = _import_from(folder, spec)
                break
        return pkgutil.resolve_name(f"{top}{dot}{rest}{colon}{name}")
    except Exception as error:
        raise RegistrationError(f"{reference} can't be imported: {cause(error)}") from error


def deferred(reference: str, extra: str = "") -> Callable[..., Any]:
    """Return a function that imports a class under `app` and builds it, so that heavy imports wait.

    If the import lacks a library, the function raises an `UnavailableError` that names `extra`.
    """

    def build(*args: Any, **kwargs: Any) -> Any:
        with needs_extra(extra, build.__qualname__) if extra else nullcontext():
            creator = pkgutil.resolve_name(f"{app.__name__}.{reference}")
        return creator(*args, **kwargs)

    build.__qualname__ = reference.partition(":")[2]
    return build


def _import_from(folder: Path, spec: ModuleSpec) -> str:
    """Make a module in `folder` importable, and return the name to import it by.

    It gets an alias if another module, such as another job's, already has its name.
    """
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that it can import its neighbours and hides nothing
    loaded = sys.modules.get(spec.name)
    usual = loaded.__spec__ if loaded else find_spec(spec.name)
    if spec.origin is None or (usual and usual.origin and Path(usual.origin) == Path(spec.origin)):
        return spec.name
    alias = f"{spec.name}_{hashlib.sha256(spec.origin.encode()).hexdigest()[:8]}"
    if alias not in sys.modules:
        own = spec_from_file_location(alias, spec.origin)
        assert own
        assert own.loader
        module = module_from_spec(own)
        sys.modules[alias] = module
        try:
            own.loader.exec_module(module)
        except BaseException:
            del sys.modules[alias]
            raise
    return alias
