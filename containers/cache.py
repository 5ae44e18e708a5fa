"""The cache devices, and the stores and initialisers of tables."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from dependency_injector import providers as di

from ..app.cache.devices.cpu import CpuDevice
from ..app.cache.devices.pytorch import TorchDevice
from ..app.cache.initializers import Normal, Uniform, Zeros
from ..app.cache.stores.disk import DiskStore
from ..app.cache.stores.memory import MemoryStore
from ..app.cache.stores.redis import RedisStore
from .entry import Creator
from .family import Keyed, Member

T = TypeVar("T")

DEVICES = {
    "cpu": CpuDevice,
    "cuda": TorchDevice,
    "torch": TorchDevice,
}

ROW_STORES = {
    "memory": MemoryStore,
    "disk": DiskStore,
    "redis": RedisStore,
}

INITIALIZERS = {
    "zeros": Zeros,
    "normal": Normal,
    "uniform": Uniform,
}


class DeviceSelector(Keyed[T], di.Selector[T]):
    """The family of devices. `family()` builds the selected device, and `family("cuda:1")` a named one.

    The part of a name before the colon is its key.
    """

    def __init__(
        self,
        selector: di.Provider[Any] | None = None,
        members: Mapping[str, Creator] | None = None,
        *,
        interface: Callable[..., T] | None = None,
    ) -> None:
        di.Selector.__init__(self, selector)
        self._setup(interface, None)
        for key, creator in (members or {}).items():
            self.register(key, creator)

    def _refresh(self) -> None:
        if self.selector:
            self.selector()

    def _find(self, key: Hashable) -> Member[T] | None:
        return super()._find(key) or super()._find(str(key).partition(":")[0])

    def _provide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        selected = self.selector() if self.selector else None
        name = args[0] if args else selected
        member = self._member(name)
        entry = self._entries(member)[0]
        if entry.options:
            kwargs = self._configured(member, entry, kwargs, None)
        return entry.build((name,), kwargs)
