"""The round kernels, and the protocols that make sets of them active."""

from ..app.rounds.hybrid import Hybrid, PullWeightsKernel, PushWeightsKernel
from ..app.rounds.kernels import GetModelKernel, PushMetricsKernel, StartJobKernel, UpdateModelKernel
from ..app.rounds.protocols import ParameterServer, Protocol
from ..app.rounds.rows import PullRowsKernel, PushRowsKernel

ROUND_KERNELS = {
    "start_job": StartJobKernel,
    "get_model": GetModelKernel,
    "update_model": UpdateModelKernel,
    "push_metrics": PushMetricsKernel,
    "pull_weights": PullWeightsKernel,
    "push_weights": PushWeightsKernel,
    "pull_rows": PullRowsKernel,
    "push_rows": PushRowsKernel,
}

PROTOCOLS = {
    "federated": Protocol,
    "hybrid": Hybrid,
    "parameter_server": ParameterServer,
}
