"""What our container adds to the library's: typed attributes, and providers that know their container."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Self

from dependency_injector import containers, providers

from .checked import CheckedSettings


class Instance(containers.DynamicContainer):
    """A container instance that tells its `CheckedSettings` which container they belong to.

    The library's `Self` provider can't do that: in a subclass's instance, it still points to the base class.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, CheckedSettings):
            value.container = self


def rewire(subclass: Any) -> None:
    """Make inherited providers use the ones that a subclass declares again. The library doesn't."""
    inherited = subclass.inherited_providers
    own = subclass.cls_providers
    # A provider has more dependencies than any provider that it depends on, so this puts those first.
    redeclared = sorted(own.keys() & inherited.keys(), key=lambda name: len(list(own[name].traverse())))
    memo = {id(this): this for this in subclass.traverse(types=[providers.Self])}
    for name in redeclared:
        memo[id(inherited[name])] = providers.deepcopy(own[name], memo)
    if redeclared:
        for name, provider in providers.deepcopy(subclass.providers, memo).items():
            setattr(subclass, name, provider)


if TYPE_CHECKING:

    class TypedContainer:
        """A `DeclarativeContainer` whose type has no `__getattr__`, so that a mistyped name is an error."""

        providers: ClassVar[dict[str, providers.Provider[Any]]]

        def __init__(self, **overrides: Any) -> None: ...
        def override_providers(self, **overrides: Any) -> AbstractContextManager[Self]: ...
        def reset_override(self) -> None: ...
        def reset_singletons(self) -> AbstractContextManager[Self]: ...
        def traverse(self, types: Iterable[type] | None = None) -> Iterator[Any]: ...
        def wire(
            self, modules: Iterable[Any] | None = None, packages: Iterable[Any] | None = None
        ) -> None: ...
        def unwire(self) -> None: ...
        def init_resources(self) -> Any: ...
        def shutdown_resources(self) -> Any: ...
        def check_dependencies(self) -> None: ...

else:
    TypedContainer = containers.DeclarativeContainer
