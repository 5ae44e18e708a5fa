"""The cache devices, and the stores and initialisers of tables."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from dependency_injector import providers as di

from ..app.cache.devices.cpu import CpuDevice
from ..app.cache.devices.pytorch import TorchDevice
from ..app.cache.initializers import Normal, Uniform, Zeros
from ..app.cache.stores.disk import DiskStore
from ..app.cache.stores.memory import MemoryStore
from ..app.cache.stores.redis import RedisStore
from ..app.errors import UnavailableError
from .entry import Creator
from .family import Keyed, Member

T = TypeVar("T")

DEVICES = {
    "cpu": CpuDevice,
    "cuda": TorchDevice,
    "torch": TorchDevice,
}
_BUILT_IN_NAME = re.compile(r"cpu|cuda(:\d+)?|torch:cpu")
_probing: ContextVar[bool] = ContextVar("probing", default=False)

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


@contextmanager
def probing_devices() -> Iterator[None]:
    """Within the block, checking a container also builds its device, so that an absent one is reported."""
    token = _probing.set(True)
    try:
        yield
    finally:
        _probing.reset(token)


def check_device(devices: Any, name: str) -> None:
    """Raise a `KernelyardError` if `name` names no device.

    The device itself is not built, except under `probing_devices`. A container is checked before a test
    can override anything, and the test may be about to replace a device that this machine lacks.
    """
    if devices.last_overriding is None and isinstance(devices, DeviceSelector):
        is_built_in = devices.entries(name)[0].implementation in (CpuDevice, TorchDevice)
        if is_built_in and not _BUILT_IN_NAME.fullmatch(name):
            raise UnavailableError(f"there is no device {name}. Write cpu, cuda, cuda:N or torch:cpu")
    if _probing.get():
        devices()
