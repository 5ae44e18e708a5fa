"""Checks the `device` setting. It imports no device, so that a user's own container loads no NumPy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from ..app import cache
from ..app.errors import UnavailableError
from .family import Registry

_BUILT_IN_NAME = re.compile(r"cpu|cuda(:\d+)?|torch:cpu")
_probing: ContextVar[bool] = ContextVar("probing", default=False)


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
    if devices.last_overriding is None and isinstance(devices, Registry):
        is_built_in = devices.entries(name)[0].name.startswith(f"{cache.__name__}.")
        if is_built_in and not _BUILT_IN_NAME.fullmatch(name):
            raise UnavailableError(f"there is no device {name}. Write cpu, cuda, cuda:N or torch:cpu")
    if _probing.get():
        devices()
