"""Lets a family's `register` method also work as a decorator."""

from collections.abc import Callable, Hashable
from functools import wraps
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

from ..app.errors import RegistrationError
from ..app.kernels.params_info import ParamsInfo
from .entry import Creator

P = ParamSpec("P")
C = TypeVar("C", bound=Callable[..., Any])


class Register(Protocol[P]):
    """The type of a `register` method. `P` stands for its parameters after the key and the creator."""

    @overload
    def __call__(self, key: Hashable, *args: P.args, **kwargs: P.kwargs) -> Callable[[C], C]: ...
    @overload
    def __call__(self, key: Hashable, creator: Creator, *args: P.args, **kwargs: P.kwargs) -> None: ...
    def __get__(self, family: object, owner: type | None = None) -> Self: ...


def also_decorator(method: Callable[Concatenate[Any, Hashable, Creator, P], None]) -> Register[P]:
    """Wrap `register(self, key, creator, ...)` so that a call without the creator returns a decorator.

    The decorator registers the class or function below it, and returns it unchanged.
    """

    @wraps(method)
    def register(family: Any, key: Hashable, *args: Any, **kwargs: Any) -> Any:
        if "creator" in kwargs or (args and not isinstance(args[0], ParamsInfo)):
            return method(family, key, *args, **kwargs)
        if _is_creator(key, family.interface):
            raise RegistrationError(f"{family.name}.register needs a key, as in `register('mine')`")

        def decorate(creator: C) -> C:
            method(family, key, creator, *args, **kwargs)
            return creator

        return decorate

    return cast(Register[P], register)


def _is_creator(key: Hashable, interface: Any) -> bool:
    """Tell whether `@family.register` was written with no key. Other classes, such as `int`, can be keys."""
    if isinstance(key, type):
        return interface in key.__mro__
    return isinstance(key, FunctionType)
