"""The test kit's names that are defined elsewhere. A lazy stub can import only from its own package."""

from ...containers.overriding import override
from ..rounds.hooks import FakeClock

__all__ = ["FakeClock", "override"]
