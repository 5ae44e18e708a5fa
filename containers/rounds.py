"""The round kernels, and the protocols that make sets of them active."""

from ..app.rounds.kernels import GetModelKernel, PushMetricsKernel, StartJobKernel, UpdateModelKernel
from ..app.rounds.protocols import Protocol

ROUND_KERNELS = {
    "start_job": StartJobKernel,
    "get_model": GetModelKernel,
    "update_model": UpdateModelKernel,
    "push_metrics": PushMetricsKernel,
}

PROTOCOLS = {
    "federated": Protocol,
}
