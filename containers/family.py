"""The rules that all families share, and the family that is looked up by key alone."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from dependency_injector import providers as di

from ..app.errors import RegistrationError, UnknownKindError, suggest
from .entry import Creator, Entry, registrar
from .registering import also_decorator

T = TypeVar("T")

_registering = threading.RLock()


class Member(di.Provider[T]):
    """One key of a family. Overriding it replaces the key's implementations for a while."""

    def __init__(self, family: "Registry[T]", key: Hashable, registered: list[Entry]) -> None:
        super().__init__()
        self.family, self.key, self.registered = family, key, registered
        self.entries: list[Entry] | None = None
        """Those in effect, loaded. None until they are needed."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.family(self.key, *args, **kwargs)

    def override(self, provider: Any) -> Any:
        context, self.entries = super().override(provider), None  # type: ignore[var-annotated]
        return context

    def reset_last_overriding(self) -> None:
        super().reset_last_overriding()
        self.entries = None

    def reset_override(self) -> None:
        super().reset_override()
        self.entries = None

    @property
    def related(self) -> Iterator[di.Provider[Any]]:
        yield self.family
        yield from (entry.creator for entry in self.registered if isinstance(entry.creator, di.Provider))
        yield from super().related

    def __deepcopy__(self, memo: Any) -> "Member[T]":
        copied = memo[id(self)] = Member(self.family, self.key, [])
        copied.family, copied.registered = di.deepcopy((self.family, self.registered), memo)
        self._copy_overridings(copied, memo)
        return copied


class Registry(di.Provider[T], Generic[T]):
    """Implementations by key. Each call builds a fresh product, and each container has its own table.

    `interface` is the class or protocol that products must have. `chosen` provides the settings'
    choice, or list of choices, whose options go to the kind that they name.
    """

    def _setup(self, interface: Callable[..., T] | None, chosen: di.Provider[Any] | None) -> None:
        self.name, self._chosen = "the family", chosen
        self.interface: Any = interface
        self._members: dict[Hashable, Member[T]] = {}
        self._folded: dict[str, Member[T]] = {}
        self.notes: list[str] = []
        """Added to the error for a miss, as when a plugin that might have had the key is broken."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> T: ...  # type: ignore[override]

    def or_none(self, key: Hashable, *args: Any, **kwargs: Any) -> T | None:
        """The product, or None for a miss."""
        if self.last_overriding is None:
            return self(key, *args, **kwargs) if self._offers(key, args) else None
        try:
            return self(key, *args, **kwargs)
        except UnknownKindError:
            return None

    def creator(self, key: Hashable) -> Callable[..., T]:
        """What builds the products of one key."""
        return partial(self, self.member(key).key)

    def member(self, key: Hashable) -> Member[T]:
        """The provider of one key, to call or override. `family.key` is short for it."""
        self._refresh()
        return self._member(key)

    def entries(self, key: Hashable) -> list[Entry]:
        """The key's implementations, in the order that they are tried."""
        return self._entries(self.member(key))

    @property
    def providers(self) -> dict[Any, di.Provider[T]]:
        return dict(self._members)

    def known(self) -> list[Any]:
        """Every key, the plugins' included."""
        self._refresh()
        return list(self._members)

    def __contains__(self, key: Hashable) -> bool:
        self._refresh()
        return self._find(key) is not None

    def choices(self) -> list[Any]:
        """What the settings choose from this family."""
        chosen = self._refresh()
        return chosen if isinstance(chosen, list) else [] if chosen is None else [chosen]

    def options_of(self, choice: Any) -> dict[str, Any]:
        """A choice's options and, if it inherits, those that the settings give to the same kind."""
        usual = self._choice_of(self.member(choice.kind), self._refresh()) if choice.inherits else None
        return {**(usual.options if usual else {}), **choice.options}

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes every registration made from now on."""
        saved = {key: (member, member.registered) for key, member in self._members.items()}
        folded = dict(self._folded)

        def undo() -> None:
            with _registering:
                self._members, self._folded = {key: pair[0] for key, pair in saved.items()}, dict(folded)
                for member, registered in saved.values():
                    member.registered, member.entries = registered, None

        return undo

    def override(self, provider: Any) -> Any:
        return di.Provider.override(self, provider)  # an Aggregate refuses

    def reset_override(self) -> None:
        """End the overrides of the family and of each member."""
        super().reset_override()
        for member in self._members.values():
            member.reset_override()

    @property
    def related(self) -> Iterator[di.Provider[Any]]:
        yield from self._members.values()
        if self._chosen is not None:
            yield self._chosen
        yield from super().related

    # The stock classes look in their own tables before a subclass's `__getattr__` gets its turn.
    __getattribute__ = object.__getattribute__

    def __getattr__(self, key: str) -> Member[T]:
        if key.startswith("_"):
            raise AttributeError(key)
        if self._find(key) is None and key not in self:
            raise AttributeError(str(self._miss(key)))
        return self._member(key)

    def __deepcopy__(self, memo: Any) -> Self:
        copied = memo[id(self)] = type(self)()
        copied.__dict__.update(di.deepcopy(self.__dict__, memo))
        if isinstance(self, di.Selector) and isinstance(copied, di.Selector):
            copied.set_selector(di.deepcopy(self.selector, memo))
        self._copy_overridings(copied, memo)
        return copied

    def __str__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {', '.join(map(str, self._members))}>"

    def _add(
        self, key: Hashable, entry: Entry, arrange: Callable[[list[Entry], list[Entry]], list[Entry]]
    ) -> None:
        """`arrange` is given the key's old entries and the new ones, and returns those to keep."""
        entry.plugin = registrar.get()
        with _registering:
            new = [entry] if isinstance(entry.creator, str) else self._expand(entry.loaded(self.interface))
            member = self._members.get(key) or Member(self, key, [])
            member.registered, member.entries = arrange(member.registered, new), None
            self._members[key] = member
            if isinstance(key, str):
                self._folded[key.lower()] = member

    def _duplicate(self, key: Hashable, old: Entry, new: Entry) -> RegistrationError:
        return RegistrationError(
            f"{self.name} already has {key!r} from {old.source}, so {new.source} can't take it. "
            "Choose another key, or pass replace=True"
        )

    def _expand(self, entry: Entry) -> list[Entry]:
        return [entry]

    def _entries(self, member: Member[T]) -> list[Entry]:
        if member.entries is None:
            if (fake := member.last_overriding) is not None:
                entries = self._expand(Entry(fake).loaded(None))
            else:
                entries = []
                for entry in member.registered:
                    lazy = isinstance(entry.creator, str)
                    entries += self._expand(entry.loaded(self.interface)) if lazy else [entry]
                member.registered = entries
            member.entries = entries
        return member.entries

    def _refresh(self) -> Any:
        """The settings' choice. Asking for it also has a container load its plugins."""
        return None if self._chosen is None else self._chosen()

    def _configured(
        self, member: Member[T], entry: Entry, kwargs: dict[str, Any], chosen: Any
    ) -> dict[str, Any]:
        return entry.configure(kwargs, self._choice_of(member, chosen), (self.name, str(member.key)))

    def _choice_of(self, member: Member[T], chosen: Any) -> Any:
        for choice in chosen if type(chosen) is list else (chosen,):
            if choice is not None and (choice.kind == member.key or self._find(choice.kind) is member):
                return choice
        return None

    def _offers(self, key: Hashable, args: tuple[Any, ...]) -> bool:
        return key in self

    def _find(self, key: Hashable) -> Member[T] | None:
        return self._members.get(key) or (self._folded.get(key.lower()) if isinstance(key, str) else None)

    def _member(self, key: Hashable) -> Member[T]:
        if (member := self._find(key)) is None:
            raise self._miss(key)
        return member

    def _miss(self, key: Hashable) -> UnknownKindError:
        shown = repr(key) if isinstance(key, str) else key
        return UnknownKindError(
            ". ".join([f"{self.name} has no {shown}", suggest(key, self._members), *self.notes])
        )


class Keyed(Registry[T]):
    """A family with one implementation for each key."""

    @also_decorator
    def register(
        self, key: Hashable, creator: Creator, *, options: Any = None, replace: bool = False
    ) -> None:
        """Add `creator` under `key`. Without `creator`, return a decorator that does so.

        `options` is the creator's pydantic model, if that isn't its nested `Options`.
        Raises `RegistrationError` if the interface is wrong, or the key is taken and `replace` is false.
        """
        self._register(key, Entry(creator, options=options), replace)

    def _register(self, key: Hashable, entry: Entry, replace: bool) -> None:
        """Add the entry. A subclass whose `register` has more keywords puts them in `entry.extras`."""

        def arrange(old: list[Entry], new: list[Entry]) -> list[Entry]:
            if old and not replace:
                raise self._duplicate(key, old[0], new[0])
            return new

        self._add(key, entry, arrange)


class Family(Keyed[T], di.Aggregate[T]):  # type: ignore[misc]
    """An Aggregate with the families' rules: `family(key, *args)` passes `args` to the key's creator."""

    def __init__(
        self,
        members: Mapping[Any, Creator] | None = None,
        *,
        interface: Callable[..., T] | None = None,
        chosen: di.Provider[Any] | None = None,
    ) -> None:
        super().__init__()
        self._setup(interface, chosen)
        for key, creator in (members or {}).items():
            self.register(key, creator)

    def _provide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        chosen = None if self._chosen is None else self._chosen()
        if not args:
            return self
        member = self._members.get(args[0]) or self._member(args[0])
        entry = (member.entries or self._entries(member))[0]
        return entry.build(
            args[1:], self._configured(member, entry, kwargs, chosen) if entry.options else kwargs
        )


def families_of(container: Any) -> dict[str, Registry[Any]]:
    return {
        name: provider for name, provider in container.providers.items() if isinstance(provider, Registry)
    }
