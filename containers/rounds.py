"""The round kernels, and the protocols that make sets of them active."""

from ..app.privacy import kernels as secure
from ..app.privacy.secure import Secure
from ..app.rounds.buffered import Buffered
from ..app.rounds.hybrid import Hybrid, PullWeightsKernel, PushWeightsKernel
from ..app.rounds.kernels import (
    GetModelKernel,
    GetPackageKernel,
    PushMetricsKernel,
    StartJobKernel,
    UpdateModelKernel,
)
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
    "get_package": GetPackageKernel,
    "exchange_keys": secure.ExchangeKeysKernel,
    "get_keys": secure.GetKeysKernel,
    "share_secrets": secure.ShareSecretsKernel,
    "get_secrets": secure.GetSecretsKernel,
    "get_client_list": secure.GetClientListKernel,
    "push_list_signature": secure.PushListSignatureKernel,
    "get_list_signatures": secure.GetListSignaturesKernel,
    "reconstruct_secrets": secure.ReconstructSecretsKernel,
}

PROTOCOLS = {
    "federated": Protocol,
    "hybrid": Hybrid,
    "parameter_server": ParameterServer,
    "buffered": Buffered,
    "secure": Secure,
}
