"""A family whose kinds may also have a half in the client."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from dependency_injector import providers as di

from .entry import Creator, Entry
from .family import Family
from .registering import also_decorator

T = TypeVar("T")


class TwoSided(Family[T]):
    """Holds server halves. It hands the client half of a registration to the family `halves`."""

    def __init__(
        self,
        members: Mapping[Any, Creator] | None = None,
        *,
        halves: Family[Any] | None = None,
        interface: Callable[..., T] | None = None,
        chosen: di.Provider[Any] | None = None,
    ) -> None:
        super().__init__(members, interface=interface, chosen=chosen)
        self._halves = halves

    @also_decorator
    def register(
        self,
        key: Hashable,
        creator: Creator,
        *,
        client: Creator | None = None,
        options: Any = None,
        replace: bool = False,
    ) -> None:
        """Adds `creator` under `key`, and `client` as its client half. It adds both or neither."""
        undo = self.checkpoint() if client else None
        self._register(key, Entry(creator, options=options, has_client_half=client is not None), replace)
        if undo and client and self._halves is not None:
            try:
                self._halves.register(key, client, replace=replace)
            except BaseException:
                undo()
                raise

    def has_client_half(self, key: Hashable) -> bool:
        """Whether the kind was registered with a client half of its own."""
        return key in self and self.member(key).registered[0].has_client_half

    @property
    def related(self) -> Iterator[di.Provider[Any]]:
        if self._halves is not None:
            yield self._halves
        yield from super().related
