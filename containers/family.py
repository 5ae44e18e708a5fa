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
        self.family = family
        self.key = key
        self.registered = registered
        self.entries: list[Entry] | None = None
        """The loaded entries that are in effect, or None until they are needed."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.family(self.key, *args, **kwargs)

    def override(self, provider: Any) -> Any:
        context: Any = super().override(provider)
        self.entries = None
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
        copied = Member(self.family, self.key, [])
        memo[id(self)] = copied
        copied.family = _copy(self.family, memo)
        copied.registered = [entry.__deepcopy__(memo) for entry in self.registered]
        if self.overridden:
            self._copy_overridings(copied, memo)
        return copied


class Registry(di.Provider[T], Generic[T]):
    """One container's implementations, by key. Each call builds a fresh product.

    `interface` is the class or protocol that products must have. `chosen` provides the settings'
    choice, or list of choices, whose options go to the kind that they name.
    """

    def _setup(self, interface: Callable[..., T] | None, chosen: di.Provider[Any] | None) -> None:
        self.name = "the family"
        self._chosen = chosen
        self.interface: Any = interface
        self._members: dict[Hashable, Member[T]] = {}
        self._by_lowercase: dict[str, Member[T]] = {}
        self.notes: list[str] = []
        """Sentences to add to the error for an unknown key, such as that a plugin failed to load."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> T: ...  # type: ignore[override]

    def or_none(self, key: Hashable, *args: Any, **kwargs: Any) -> T | None:
        """Build the key's product. Return None if the key is unknown, or none of its candidates matches."""
        if self.last_overriding is None:
            return self(key, *args, **kwargs) if self._offers(key, args) else None
        try:
            return self(key, *args, **kwargs)
        except UnknownKindError:
            return None

    def creator(self, key: Hashable) -> Callable[..., T]:
        """Return a function that builds the key's products. Raises `UnknownKindError`."""
        return partial(self, self.member(key).key)

    def member(self, key: Hashable) -> Member[T]:
        """Return the provider of one key, to call or override. `family.key` is short for it.

        Raises `UnknownKindError` if there is no such key.
        """
        self._refresh()
        return self._member(key)

    def entries(self, key: Hashable) -> list[Entry]:
        """Return the key's implementations, in the order that they are tried.

        Raises `UnknownKindError` if there is no such key, and `RegistrationError` if one can't be imported.
        """
        return self._entries(self.member(key))

    @property
    def providers(self) -> dict[Any, di.Provider[T]]:
        return dict(self._members)

    def known(self) -> list[Any]:
        """Return every key, including those that plugins add."""
        self._refresh()
        return list(self._members)

    def __contains__(self, key: Hashable) -> bool:
        self._refresh()
        return self._find(key) is not None

    def choices(self) -> list[Any]:
        """Return the choices that the settings make from this family."""
        chosen = self._refresh()
        if chosen is None:
            return []
        return chosen if isinstance(chosen, list) else [chosen]

    def options_of(self, choice: Any) -> dict[str, Any]:
        """Return a choice's options. If it inherits, the job's choice of the same kind fills in the rest."""
        parent = self._choice_of(self.member(choice.kind), self._refresh()) if choice.inherits else None
        inherited = parent.options if parent else {}
        return {**inherited, **choice.options}

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that undoes every registration made from now on."""
        members = dict(self._members)
        lowercase = dict(self._by_lowercase)
        registered = {member: member.registered for member in members.values()}

        def undo() -> None:
            with _registering:
                self._members = dict(members)
                self._by_lowercase = dict(lowercase)
                for member, entries in registered.items():
                    member.registered = entries
                    member.entries = None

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
        copied = type(self)()
        memo[id(self)] = copied
        # Every new container copies every member, and the generic copy of a dictionary is slow.
        for name, value in self.__dict__.items():
            if name in ("_members", "_by_lowercase"):
                copied.__dict__[name] = {key: _copy(member, memo) for key, member in value.items()}
            else:
                copied.__dict__[name] = di.deepcopy(value, memo)
        if isinstance(self, di.Selector) and isinstance(copied, di.Selector):
            copied.set_selector(di.deepcopy(self.selector, memo))
        self._copy_overridings(copied, memo)
        return copied

    def __str__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {', '.join(map(str, self._members))}>"

    def _add(
        self, key: Hashable, entry: Entry, arrange: Callable[[list[Entry], list[Entry]], list[Entry]]
    ) -> None:
        """Add an entry. `arrange` takes the key's old and new entries, and returns those to keep."""
        entry.plugin = registrar.get()
        with _registering:
            new = [entry] if isinstance(entry.creator, str) else self._expand(entry.loaded(self.interface))
            member = self._members.get(key) or Member(self, key, [])
            member.registered = arrange(member.registered, new)
            member.entries = None
            self._members[key] = member
            if isinstance(key, str):
                self._by_lowercase[key.lower()] = member

    def _duplicate(self, key: Hashable, old: Entry, new: Entry) -> RegistrationError:
        return RegistrationError(
            f"{self.name} already has {key!r} from {old.source}, so {new.source} can't take it. "
            "Choose another key, or pass replace=True"
        )

    def _expand(self, entry: Entry) -> list[Entry]:
        return [entry]

    def _entries(self, member: Member[T]) -> list[Entry]:
        """Return the member's entries that are in effect, and import them if this is their first use."""
        if member.entries is not None:
            return member.entries
        if member.last_overriding is not None:
            entries = self._expand(Entry(member.last_overriding).loaded(None))
        else:
            entries = []
            for entry in member.registered:
                is_reference = isinstance(entry.creator, str)
                entries += self._expand(entry.loaded(self.interface)) if is_reference else [entry]
            member.registered = entries
        member.entries = entries
        return entries

    def _refresh(self) -> Any:
        """Return the settings' choice. Asking for it also makes the container load its plugins."""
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
        member = self._members.get(key)
        if member is None and isinstance(key, str):
            return self._by_lowercase.get(key.lower())
        return member

    def _member(self, key: Hashable) -> Member[T]:
        member = self._find(key)
        if member is None:
            raise self._miss(key)
        return member

    def _miss(self, key: Hashable) -> UnknownKindError:
        shown = repr(key) if isinstance(key, str) else key
        sentences = [f"{self.name} has no {shown}", suggest(key, self._members), *self.notes]
        return UnknownKindError(". ".join(sentences))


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
        def arrange(old: list[Entry], new: list[Entry]) -> list[Entry]:
            if old and not replace:
                raise self._duplicate(key, old[0], new[0])
            return new

        self._add(key, entry, arrange)


class Family(Keyed[T], di.Aggregate[T]):  # type: ignore[misc]
    """A family that is looked up by key: `family(key, *args)` passes `args` to the key's creator.

    `members` maps each key to a class, a function, a provider or a `package.module:name`.
    A call raises `UnknownKindError` if there is no such key.
    """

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
        if entry.options:
            kwargs = self._configured(member, entry, kwargs, chosen)
        return entry.build(args[1:], kwargs)


def _copy(provider: Any, memo: dict[int, Any]) -> Any:
    """Do what `deepcopy` does for a provider, without its overhead."""
    copied = memo.get(id(provider))
    return provider.__deepcopy__(memo) if copied is None else copied


def families_of(container: Any) -> dict[str, Registry[Any]]:
    """Return the container's families by name."""
    return {
        name: provider for name, provider in container.providers.items() if isinstance(provider, Registry)
    }
