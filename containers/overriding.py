"""Overrides that reach what was already built, and leave nothing behind."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dependency_injector import providers

from ..app.errors import UnknownKindError, suggest
from .checked import CheckedSettings
from .family import Registry

_KEEPERS = (providers.BaseSingleton, providers.Resource)


@contextmanager
def override(container: Any, /, **fakes: Any) -> Iterator[Any]:
    """Replace providers by name. A double underscore reaches into a family or a nested container.

    Singletons and resources that depend on a fake are built anew from it. Afterwards the earlier
    instances are back, and whatever was registered in the block is gone.
    """
    targets = {_find(container, name): fake for name, fake in fakes.items()}
    with ExitStack() as stack:
        for table in container.traverse(types=[Registry, CheckedSettings]):
            stack.callback(table.checkpoint())
        stale = [kept for kept in container.traverse(types=_KEEPERS) if _depends(kept, targets)]
        for kept in stale:
            stack.enter_context(kept.override(twin := _twin(kept)))
            if isinstance(twin, providers.Resource):
                stack.callback(twin.shutdown)
        for provider, fake in targets.items():
            stack.enter_context(provider.override(fake))
        yield container


def _find(container: Any, path: str) -> Any:
    provider = container
    for name in path.split("__"):
        if isinstance(provider, Registry):
            provider = provider.member(name)
        elif name in (known := getattr(provider, "providers", {})):
            provider = known[name]
        else:
            raise UnknownKindError(f"the container has no provider {name!r}. {suggest(name, known)}")
    return provider


def _depends(kept: Any, targets: dict[Any, Any]) -> bool:
    """One that is itself overridden is left as it is: what overrides it is looked at in its turn."""
    if kept in targets or kept.last_overriding is not None:
        return False
    return not targets.keys().isdisjoint(kept.traverse())


def _twin(kept: Any) -> Any:
    twin = type(kept)(kept.provides, *kept.args, **kept.kwargs)
    return twin if isinstance(kept, providers.Resource) else twin.add_attributes(**kept.attributes)
