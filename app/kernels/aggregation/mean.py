from collections.abc import Sequence

from ...tensors.model import Array, Quotient
from .kernel import StreamingKernel, Workspace
from .portable import Portable


class Mean(Portable, StreamingKernel):
    """The plain mean, which ignores weights. It suits gradients."""

    shard_size = 1 << 20
    linear = True

    def fold(self, updates: Sequence[Array], weights: Array, workspace: Workspace) -> bool:
        return self.loops.add_weighted(updates, weights, workspace["sum"])

    def finish(self, workspace: Workspace, total_weight: float) -> Quotient:
        return Quotient(workspace["sum"], total_weight)


class FedAvg(Mean):
    """The mean, weighted by each update's examples (McMahan et al., 2017)."""

    weighted = True
