"""Overrides that reach what was already built, and leave nothing behind."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dependency_injector import providers

from ..app.errors import UnknownKindError, suggest
from .checked import CheckedSettings
from .family import Registry

_CACHING_PROVIDERS = (providers.BaseSingleton, providers.Resource)


@contextmanager
def override(container: Any, /, **fakes: Any) -> Iterator[Any]:
    """Replace the container's providers by name for the length of a block, and yield the container.

    A double underscore in a name reaches into a family or a nested container.
    Singletons and resources that depend on a fake are built anew from it. Afterwards the earlier
    instances are back, and whatever was registered in the block is gone.
    Raises `UnknownKindError` if a name matches no provider.
    """
    targets = {_find(container, name): fake for name, fake in fakes.items()}
    with ExitStack() as stack:
        for table in container.traverse(types=[Registry, CheckedSettings]):
            stack.callback(table.checkpoint())
        caching = container.traverse(types=_CACHING_PROVIDERS)
        stale = [provider for provider in caching if _depends_on(provider, targets)]
        for provider in stale:
            fresh = _unbuilt_copy(provider)
            stack.enter_context(provider.override(fresh))
            if isinstance(fresh, providers.Resource):
                stack.callback(fresh.shutdown)
        for provider, fake in targets.items():
            stack.enter_context(provider.override(fake))
        yield container


def _find(container: Any, path: str) -> Any:
    provider = container
    for name in path.split("__"):
        if isinstance(provider, Registry):
            provider = provider.member(name)
            continue
        known = getattr(provider, "providers", {})
        if name not in known:
            raise UnknownKindError(f"the container has no provider {name!r}. {suggest(name, known)}")
        provider = known[name]
    return provider


def _depends_on(provider: Any, targets: dict[Any, Any]) -> bool:
    # An overridden provider is left as it is. The provider that overrides it is examined separately.
    if provider in targets or provider.last_overriding is not None:
        return False
    return not targets.keys().isdisjoint(provider.traverse())


def _unbuilt_copy(provider: Any) -> Any:
    fresh = type(provider)(provider.provides, *provider.args, **provider.kwargs)
    if not isinstance(provider, providers.Resource):
        fresh.add_attributes(**provider.attributes)
    return fresh
