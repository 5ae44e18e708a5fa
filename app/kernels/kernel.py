"""What aggregation and optimizer kernels have in common."""

from abc import ABC
from collections.abc import Callable, Mapping
from typing import Any

from ...config.options import Configurable
from .params_info import ParamsInfo

Variant = tuple[ParamsInfo, Callable[[Any, Any], Any] | None]
"""A candidate of a kernel class: what it serves, and any adapter, which is given the kernel and the spec."""


class Kernel(Configurable, ABC):
    """A formula and its options. Kernels keep no state, and are called from many threads at once."""

    params_info: ParamsInfo = ParamsInfo()

    elementwise: bool = False
    """True if no value depends on its neighbours or on the tensor's shape.

    Such a kernel is handed flat shards, cut from large tensors or packed from small ones, which
    is much faster. Any other gets one whole tensor at a time, in its shape.
    """

    shard_size: int = 1 << 18
    """The most values in a shard. A kernel that does little with each value gains from larger ones."""

    @property
    def workspaces(self) -> Mapping[str, str]:
        """The dtype of each array that must be allocated for it. All start at zero."""
        return self.params_info.workspaces
