"""One registered implementation, and how it is built."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

from dependency_injector import providers
from pydantic import BaseModel

from ..app.errors import Key, RegistrationError
from ..app.kernels.params_info import ParamsInfo
from ..config.choices import Choice
from ..config.options import validate
from .references import resolve

Creator = Callable[..., Any] | str
"""A class, a function, a provider, or a `package.module:name` that is imported when first needed."""

registrar: ContextVar[str] = ContextVar("registrar", default="")
"""The name of the plugin that is registering now."""


@dataclass(slots=True, eq=False)
class Entry:
    """One implementation of a key. In a matched family, it is one candidate."""

    creator: Any
    """What was registered. `loaded` turns it into a provider."""
    plugin: str = ""
    params_info: ParamsInfo | None = None
    options: type[BaseModel] | None = None
    has_client_half: bool = False
    adapter: Callable[[Any, Any], Any] | None = None
    unchecked_interface: type | None = None
    """The interface that the first product must be checked against."""
    _validated: tuple[object, BaseModel] | None = None

    @property
    def implementation(self) -> Any:
        """The class or function behind the provider."""
        return getattr(self.creator, "provides", self.creator)

    @property
    def name(self) -> str:
        code = self.implementation
        return f"{code.__module__}.{code.__qualname__}" if hasattr(code, "__qualname__") else str(code)

    @property
    def label(self) -> str:
        """The short name, inside that of the adapter if there is one, as in `WithMaster(Adam)`."""
        name = self.name.rpartition(".")[2]
        return f"{self.adapter.__name__}({name})" if self.adapter else name

    @property
    def source(self) -> str:
        return f"{self.name} (from plugin {self.plugin})" if self.plugin else self.name

    def loaded(self, interface: type | None) -> Self:
        """Return a copy whose creator is imported and whose options model is known.

        Raises `RegistrationError` if the import fails, or a class is abstract or lacks the interface.
        """
        creator = resolve(self.creator) if isinstance(self.creator, str) else self.creator
        if not callable(creator):
            raise RegistrationError(f"{creator!r} is not a class, a function or a provider")
        provider = creator if isinstance(creator, providers.Provider) else providers.Factory(creator)
        entry = replace(self, creator=provider, unchecked_interface=interface)
        cls = entry.implementation
        if not (isinstance(provider, providers.Factory) and isinstance(cls, type)):
            return entry
        options = getattr(cls, "Options", None)
        if isinstance(options, type) and issubclass(options, BaseModel) and options.model_fields:
            entry.options = entry.options or options
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(getattr(cls, "__abstractmethods__", ())))
            raise RegistrationError(f"{entry.source} must implement {missing}")
        if interface and not getattr(interface, "_is_protocol", False):
            entry._record_check(issubclass(cls, interface), cls)
        return entry

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any = None) -> Any:
        """Return a fresh product. Raises `RegistrationError` if it lacks the family's interface."""
        if self.options is None and kwargs and "options" in kwargs and isinstance(kwargs["options"], Choice):
            del kwargs["options"]
        product = self.creator(*args, **kwargs)
        if self.unchecked_interface is not None:
            self._record_check(_implements(product, self.unchecked_interface), type(product))
        if self.params_info is not None:
            product.params_info = self.params_info
            if self.adapter is not None:
                product = self.adapter(product, spec)
                product.params_info = self.params_info
        return product

    def own(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that this entry declares. A kind's candidates share one section of settings."""
        fields = self.options.model_fields if self.options else {}
        return {name: value for name, value in options.items() if name in fields}

    def configure(self, kwargs: dict[str, Any], choice: Any, at: Key) -> dict[str, Any]:
        """Return the keywords for the creator, which hold its validated options.

        The options are those of `choice`, and `kwargs` go over them. The keyword `options` gives another
        choice, or the options themselves. Raises `SettingsError`, with keys that start with `at`.
        """
        cached = self._validated
        if cached and not kwargs and cached[0] is choice:
            return {"options": cached[1]}
        if isinstance(kwargs.get("options"), Choice):
            choice = kwargs.pop("options")
        if "options" in kwargs or self.options is None:
            return kwargs
        chosen = self.own(choice.options) if choice else {}
        options = validate(self.options, chosen | kwargs, at)
        if not kwargs and self.options.model_config.get("frozen"):
            self._validated = (choice, options)
        return {"options": options}

    def _record_check(self, fits: bool, product: type) -> None:
        """Raise if the product doesn't fit the interface. Otherwise, spare later products the check."""
        if not fits and self.unchecked_interface:
            wanted = self.unchecked_interface.__name__
            raise RegistrationError(
                f"{self.source} should give a product of type {wanted}, not {product.__name__}"
            )
        self.unchecked_interface = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self, creator=_copy_creator(self.creator, memo))


def _copy_creator(creator: Any, memo: dict[int, Any]) -> Any:
    """Nearly every creator is a bare factory of a class, which is far quicker to make anew than to copy."""
    if id(creator) in memo:
        return memo[id(creator)]
    is_class_factory = type(creator) is providers.Factory and isinstance(creator.provides, type)
    if not is_class_factory or creator.args or creator.kwargs or creator.attributes or creator.overridden:
        return providers.deepcopy(creator, memo)
    memo[id(creator)] = providers.Factory(creator.provides)
    return memo[id(creator)]


def entries_by_options(entries: Iterable[Entry]) -> dict[type[BaseModel], Entry]:
    """Map each options model of a kind to one of the candidates that use it."""
    return {entry.options: entry for entry in entries if entry.options}


def _implements(product: object, interface: type) -> bool:
    if getattr(interface, "_is_protocol", False):
        return all(hasattr(product, name) for name in dir(interface) if not name.startswith("_"))
    return isinstance(product, interface)
