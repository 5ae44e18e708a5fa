"""A family in which a name has several candidates, and a matcher chooses among them."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from dependency_injector import providers as di

from ..app.errors import RegistrationError, UnknownKindError
from ..app.kernels.params_info import ParamsInfo
from .entry import Creator, Entry
from .family import Registry
from .registering import also_decorator

T = TypeVar("T")

Matcher = Callable[[ParamsInfo, Any], bool]
Candidates = Creator | Iterable[tuple[ParamsInfo, Creator]]


class MatchedSelector(Registry[T], di.Selector[T]):
    """`family(name, spec)` builds the first candidate for which `matcher(params_info, spec)` is true.

    `matcher` is a function or a provider of one. With none, every candidate matches. The product
    gets the candidate's `params_info`. A class with a `variants()` method lists its own candidates.
    A call raises `UnknownKindError` if there is no such name, or no candidate matches.
    """

    def __init__(
        self,
        matcher: "di.Provider[Any] | Matcher | None" = None,
        members: Mapping[Any, Candidates] | None = None,
        *,
        interface: Callable[..., T] | None = None,
        chosen: di.Provider[Any] | None = None,
    ) -> None:
        di.Selector.__init__(self, matcher if isinstance(matcher, di.Provider) else di.Object(matcher))
        self._setup(interface, chosen)
        for key, candidates in (members or {}).items():
            if isinstance(candidates, str) or callable(candidates):
                self.register(key, candidates)
            else:
                for params_info, creator in candidates:
                    self.register(key, creator, params_info)

    @also_decorator
    def register(
        self,
        key: Hashable,
        creator: Creator,
        params_info: ParamsInfo | None = None,
        *,
        options: Any = None,
        first: bool = False,
        replace: bool = False,
    ) -> None:
        """Add a kind, or with `params_info` one more candidate of a kind.

        Without `creator`, return a decorator that does so.
        `first` puts it ahead of the kind's other candidates. `replace` drops the candidate with an
        equal `params_info`, or without one the whole kind. Raises `RegistrationError` if the interface
        is wrong, if the place is taken and `replace` is false, or if there is no candidate to replace.
        """

        def arrange(old: list[Entry], new: list[Entry]) -> list[Entry]:
            if params_info is None:
                clashes = [] if first and not replace else old
            else:
                clashes = [entry for entry in old if entry.params_info == params_info]
            if clashes and not replace:
                raise self._duplicate(key, clashes[0], new[0])
            if old and replace and not clashes:
                raise RegistrationError(
                    f"{self.name} has no candidate of {key!r} for {params_info} to replace"
                )
            kept = [entry for entry in old if entry not in clashes]
            if first:
                return new + kept
            place = old.index(clashes[0]) if clashes else len(kept)
            return kept[:place] + new + kept[place:]

        self._add(key, Entry(creator, params_info=params_info, options=options), arrange)

    def explain(self, key: Hashable, spec: Any) -> tuple[Entry | None, list[tuple[Entry, str]]]:
        """Return the candidate that `spec` gets, or None, and each earlier one with why it was refused."""
        matcher = self._matcher()
        passed: list[tuple[Entry, str]] = []
        for entry in self.entries(key):
            if matcher is None or entry.params_info is None or matcher(entry.params_info, spec):
                return entry, passed
            reason = "; ".join(entry.params_info.differences(spec)) or "the matcher refused it"
            passed.append((entry, reason))
        return None, passed

    def mismatch(self, key: Hashable, spec: Any) -> UnknownKindError:
        """Return the error that says why no candidate of `key` serves `spec`."""
        _, passed = self.explain(key, spec)
        lines = [f"\n  {entry.label} for {entry.params_info}: {reason}" for entry, reason in passed]
        return UnknownKindError(f"no candidate of {key!r} in {self.name} serves {spec}:{''.join(lines)}")

    def _matcher(self) -> Matcher | None:
        matcher: Matcher | None = self.selector() if self.selector else None
        return matcher

    def _expand(self, entry: Entry) -> list[Entry]:
        code = entry.implementation
        if entry.params_info is not None or not (isinstance(code, type) and hasattr(code, "variants")):
            return [entry]
        return [dataclasses.replace(entry, params_info=info, adapter=wrap) for info, wrap in code.variants()]

    def _offers(self, key: Hashable, args: tuple[Any, ...]) -> bool:
        if key not in self:
            return False
        spec = args[0] if args else None
        candidate, _ = self.explain(key, spec)
        return candidate is not None

    def _provide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        chosen = None if self._chosen is None else self._chosen()
        if not args:
            return self
        member = self._members.get(args[0]) or self._member(args[0])
        spec = args[1] if len(args) > 1 else kwargs.pop("spec", None)
        matcher = self.selector()  # type: ignore[misc]
        for entry in member.entries or self._entries(member):
            if (
                matcher is None
                or spec is None
                or entry.params_info is None
                or matcher(entry.params_info, spec)
            ):
                if entry.options:
                    kwargs = self._configured(member, entry, kwargs, chosen)
                return entry.build(args[2:], kwargs, spec)
        raise self.mismatch(args[0], spec)
