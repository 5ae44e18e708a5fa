"""Optional libraries."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import UnavailableError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a failing import into one line that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"{feature} needs {error.name}: install Kernelyard with its `{extra}` extra"
        ) from None
