"""The test kit. Its names load lazily, since pytest imports this package at every start."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...containers.overriding import override as override
    from ..rounds.hooks import FakeClock as FakeClock
    from .contracts import (
        AggregationContract as AggregationContract,
        CostContract as CostContract,
        DeviceContract as DeviceContract,
        InitializerContract as InitializerContract,
        OperatorContract as OperatorContract,
        OptimizerContract as OptimizerContract,
        ProtocolContract as ProtocolContract,
        RoundContract as RoundContract,
        StageContract as StageContract,
        StoreContract as StoreContract,
        TaskContract as TaskContract,
    )
    from .federation import Federation as Federation
else:
    from ..faces import lazy_face

    __getattr__, __dir__, __all__ = lazy_face(__name__)
