"""Kernelyard: a federated-learning and parameter server. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

_MODULES = {
    "app.client.training": ("Evaluation", "Plan", "Update"),
    "app.cost.ledger": ("split_cost",),
    "app.cost.measurements": ("CostContext", "CostMeasurement"),
    "app.errors": ("KernelyardError", "Refusal", "SettingsError"),
    "app.kernels.aggregation.kernel": ("CollectingKernel", "StreamingKernel"),
    "app.kernels.optimizers.kernel": ("OptimizerKernel", "RuleKernel"),
    "app.kernels.params_info": ("ParamsInfo", "serves"),
    "app.rounds.hooks": ("Draw",),
    "app.rounds.kernels": ("RoundKernel",),
    "app.rounds.messages": ("Reply", "Request"),
    "app.rounds.protocols": ("Protocol",),
    "app.simulation.task": ("Share", "Task"),
    "app.state.commit": ("Commit",),
    "app.tensors.spec": ("TensorSpec",),
    "config.options": ("Options",),
    "config.settings": ("Settings",),
    "containers.base": ("TypedContainer",),
    "containers.container": ("Container", "build_container", "load_settings"),
    "containers.family": ("Family",),
    "containers.matched": ("MatchedSelector",),
}

if TYPE_CHECKING:
    from .app.client.training import Evaluation as Evaluation, Plan as Plan, Update as Update
    from .app.cost.ledger import split_cost as split_cost
    from .app.cost.measurements import CostContext as CostContext, CostMeasurement as CostMeasurement
    from .app.errors import (
        KernelyardError as KernelyardError,
        Refusal as Refusal,
        SettingsError as SettingsError,
    )
    from .app.kernels.aggregation.kernel import (
        CollectingKernel as CollectingKernel,
        StreamingKernel as StreamingKernel,
    )
    from .app.kernels.optimizers.kernel import OptimizerKernel as OptimizerKernel, RuleKernel as RuleKernel
    from .app.kernels.params_info import ParamsInfo as ParamsInfo, serves as serves
    from .app.rounds.hooks import Draw as Draw
    from .app.rounds.kernels import RoundKernel as RoundKernel
    from .app.rounds.messages import Reply as Reply, Request as Request
    from .app.rounds.protocols import Protocol as Protocol
    from .app.simulation.task import Share as Share, Task as Task
    from .app.state.commit import Commit as Commit
    from .app.tensors.spec import TensorSpec as TensorSpec
    from .config.options import Options as Options
    from .config.settings import Settings as Settings
    from .containers.base import TypedContainer as TypedContainer
    from .containers.container import (
        Container as Container,
        build_container as build_container,
        load_settings as load_settings,
    )
    from .containers.family import Family as Family
    from .containers.matched import MatchedSelector as MatchedSelector
else:
    _HOMES = {name: module for module, names in _MODULES.items() for name in names}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return __all__
