"""One registered implementation, and how it is built."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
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
"""The plugin that is registering."""


@dataclass(slots=True, eq=False)
class Entry:
    creator: Any
    """A provider, once it is `loaded`."""
    plugin: str = ""
    params_info: ParamsInfo | None = None
    options: type[BaseModel] | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    """The values of the keywords that a family's subclass adds to `register`."""
    adapter: Callable[[Any, Any], Any] | None = None
    unproven: type | None = None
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
        """A short name that shows the adapter."""
        name = self.name.rpartition(".")[2]
        return f"{self.adapter.__name__}({name})" if self.adapter else name

    @property
    def source(self) -> str:
        return f"{self.name} (from plugin {self.plugin})" if self.plugin else self.name

    def loaded(self, interface: type | None) -> Self:
        """A copy that is imported, has found its options, and is checked as far as it can be unbuilt."""
        creator = resolve(self.creator) if isinstance(self.creator, str) else self.creator
        if not callable(creator):
            raise RegistrationError(f"{creator!r} is not a class, a function or a provider")
        provider = creator if isinstance(creator, providers.Provider) else providers.Factory(creator)
        entry = replace(self, creator=provider, unproven=interface)
        if isinstance(provider, providers.Factory) and isinstance(cls := entry.implementation, type):
            options = getattr(cls, "Options", None)
            if isinstance(options, type) and issubclass(options, BaseModel) and options.model_fields:
                entry.options = entry.options or options
            if inspect.isabstract(cls):
                missing = ", ".join(sorted(getattr(cls, "__abstractmethods__", ())))
                raise RegistrationError(f"{entry.source} must implement {missing}")
            if interface and not getattr(interface, "_is_protocol", False):
                entry._prove(issubclass(cls, interface), cls)
        return entry

    def build(self, args: tuple[Any, ...], kwargs: dict[str, Any], spec: Any = None) -> Any:
        """A fresh product."""
        if self.options is None and kwargs and "options" in kwargs and isinstance(kwargs["options"], Choice):
            del kwargs["options"]
        product = self.creator(*args, **kwargs)
        if self.unproven is not None:
            self._prove(_implements(product, self.unproven), type(product))
        if self.params_info is not None:
            product.params_info = self.params_info
            if self.adapter is not None:
                product = self.adapter(product, spec)
                product.params_info = self.params_info
        return product

    def own(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Candidates of one kind share a section of the settings, and each takes its own keys."""
        fields = self.options.model_fields if self.options else {}
        return {name: value for name, value in options.items() if name in fields}

    def configure(self, kwargs: dict[str, Any], choice: Any, at: Key) -> dict[str, Any]:
        """The creator's keywords. Its options are those of `choice`, under any that were given as keywords.

        The keyword `options` gives another choice, or the options themselves.
        """
        if not kwargs and (cached := self._validated) and cached[0] is choice:
            return {"options": cached[1]}
        if isinstance(kwargs.get("options"), Choice):
            choice = kwargs.pop("options")
        if "options" in kwargs or (model := self.options) is None:
            return kwargs
        options = validate(model, self.own(choice.options if choice else {}) | kwargs, at)
        if not kwargs and model.model_config.get("frozen"):
            self._validated = choice, options
        return {"options": options}

    def _prove(self, fits: bool, product: type) -> None:
        if not fits and self.unproven:
            wanted = self.unproven.__name__
            raise RegistrationError(
                f"{self.source} should give a product of type {wanted}, not {product.__name__}"
            )
        self.unproven = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return replace(self, creator=providers.deepcopy(self.creator, memo))


def entries_by_options(entries: Iterable[Entry]) -> dict[type[BaseModel], Entry]:
    """Map each options model of a kind to one of the candidates that use it."""
    return {entry.options: entry for entry in entries if entry.options}


def _implements(product: object, interface: type) -> bool:
    if getattr(interface, "_is_protocol", False):
        return all(hasattr(product, name) for name in dir(interface) if not name.startswith("_"))
    return isinstance(product, interface)
