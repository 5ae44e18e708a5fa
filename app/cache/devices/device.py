"""The interface of a cache device."""

from abc import ABC, abstractmethod
from typing import Any

from ...tensors.model import Array

Block = Any
"""An array in the device's memory."""


class CacheDevice(ABC):
    """Holds float32 rows. It is built with its full name, such as `cuda:1`, and raises if that is absent."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def allocate(self, rows: int, width: int) -> Block:
        """Rows whose values are undefined."""

    @abstractmethod
    def to_device(self, host: Array) -> Block:
        """The block may share the array's memory."""

    @abstractmethod
    def to_host(self, block: Block) -> Array:
        """The array may share the block's memory."""

    @abstractmethod
    def gather(self, rows: Block, slots: Array, columns: int) -> Block:
        """Swap out: a new block with the first `columns` of the rows at `slots`."""

    @abstractmethod
    def scatter(self, rows: Block, slots: Array, values: Block) -> None:
        """Swap in: overwrite the rows at `slots`, which are distinct."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all that was asked of it."""
