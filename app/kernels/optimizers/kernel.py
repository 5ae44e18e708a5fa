"""The interface of an optimizer kernel, and the candidates that every optimizer shares."""

import sys
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from ...tensors.model import Array
from ...tensors.spec import FLOATS, HALF_FLOATS, INTEGERS
from ..kernel import Kernel, Variant
from ..params_info import ParamsInfo

State = Mapping[str, Array]


class OptimizerKernel(Kernel):
    """This kernel moves a weight along a gradient. It is written for float32 and float64 alone."""

    slots: ClassVar[tuple[str, ...]] = ()
    """The names of its state arrays. Each has the weight's shape and dtype, and starts at zero."""

    @abstractmethod
    def step(self, weight: Array, gradient: Array, state: State, count: int) -> None:
        """Changes `weight` and `state` in place. `count` is 1 at the first step."""

    @classmethod
    def variants(cls) -> list[Variant]:
        """Returns the candidates that one registration of this class stands for."""

        def info(weight: str | tuple[str, ...], dtype: str, *more: str) -> ParamsInfo:
            state = dict.fromkeys(cls.slots + more, dtype)
            inputs = {"weight": weight, "gradient": dtype}
            return ParamsInfo(inputs, state, {"weight": weight}, role="parameter")

        anything = FLOATS + INTEGERS
        buffers = ParamsInfo({"aggregate": anything}, {}, {"weight": anything}, device=None, role="buffer")
        return [
            (info("float32", "float32"), None),
            (info("float64", "float64"), None),
            (info(HALF_FLOATS, "float32", "master"), WithMaster),
            (buffers, Skip),
        ]


class WithMaster(OptimizerKernel):
    """This steps a float32 copy of a 16-bit weight, so that small steps add up and aren't rounded away."""

    def __init__(self, kernel: OptimizerKernel, spec: object) -> None:
        self.kernel = kernel
        self.options = kernel.options
        self.elementwise = kernel.elementwise

    @property
    def workspaces(self) -> Mapping[str, str]:
        return self.kernel.workspaces

    def step(self, weight: Array, gradient: Array, state: State, count: int) -> None:
        from ..compiled import convert

        master = state["master"]
        if count == 1:
            convert(weight, master)
        self.kernel.step(master, gradient, state, count)
        convert(master, weight)


class Skip(OptimizerKernel):
    """A buffer is not optimized. It takes the aggregate, which is passed in place of a gradient."""

    elementwise = True
    shard_size = sys.maxsize

    def __init__(self, kernel: OptimizerKernel | None = None, spec: object = None) -> None:
        self.options = kernel and kernel.options

    def step(self, weight: Array, gradient: Array, state: State, count: int) -> None:
        from ..compiled import convert

        convert(gradient, weight)
