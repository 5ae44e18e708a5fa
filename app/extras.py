"""Reports an optional library that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from .errors import UnavailableError


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Turn a missing module in the block into an `UnavailableError` that names the feature and its extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f"{feature} needs {error.name}: install Kernelyard with its `{extra}` extra"
        ) from None
