# The test kit's names. Type checkers read this file, and so does `__init__.py` when it is imported.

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
from .fakes import FakeClock as FakeClock, override as override
from .federation import Federation as Federation
