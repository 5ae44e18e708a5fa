"""The result of the aggregation kernels."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import RegistrationError
from ..kernels.compiled import convert
from ..tensors.model import Array, Model, dtype_of
from ..tensors.source import TensorSource
from .groups import Group, Shard
from .layout import Layout


class Aggregate(TensorSource):
    """What the kernels make of the updates.

    The optimizer takes it shard by shard, so that it never stands whole in memory.
    """

    def __init__(
        self, layout: Layout, frozen: Model, reduce: Callable[[Group, Shard], Any], count: int
    ) -> None:
        super().__init__(layout.specs)
        self._layout = layout
        self._reduce = reduce
        self._whole: dict[Group, Array] = {}
        self._tensors = dict(frozen)
        self._lock = threading.Lock()
        self.count = count

    def of_shard(self, group: Group, shard: Shard) -> Any:
        """Returns one shard, as an array or the like."""
        if group in self._whole:
            return shard.of(self._whole[group])
        values = self._reduce(group, shard)
        if np.shape(values) != shard.shape:
            choice = group.treatment.aggregation
            raise RegistrationError(
                f"{choice} gave shape {np.shape(values)} for updates of shape {shard.shape}"
            )
        return values

    def read(self, name: str, span: slice) -> Array:
        return self[name].reshape(-1)[span]

    def __getitem__(self, name: str) -> Array:
        with self._lock:
            if not self._whole:
                self._work_out()
        return self._tensors[name]

    def _work_out(self) -> None:
        groups = [group for group in self._layout.groups if group.aggregation]
        whole = {group: self._layout.space.empty(group.size, dtype_of(group.dtype)) for group in groups}

        def fill(group: Group, shard: Shard) -> None:
            with np.errstate(all="ignore"):
                convert(self.of_shard(group, shard), shard.of(whole[group]))

        self._layout.each_shard(fill, groups, self.count)
        self._whole = whole
        self._tensors |= {name: view for group, flat in whole.items() for name, view in group.split(flat)}
