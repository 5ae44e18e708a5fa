"""Optimizers that are one rule, which serves dense tensors, rows and PyTorch devices alike."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from ...tensors.model import Array
from ...tensors.pytorch import TORCH_DEVICES, to_tensor, torch_device
from ...tensors.spec import TensorSpec
from ..kernel import Variant
from .kernel import OptimizerKernel, State, WithMaster

Values = tuple[Any, ...]

NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class RuleKernel(OptimizerKernel):
    """This optimizer is plain arithmetic on one value. The rule is compiled into a loop."""

    elementwise = True
    holds_weight: tuple[str, ...] = ()
    """The rule works out the weight from these slots alone, whatever the weight was before."""

    @abstractmethod
    def coefficients(self, count: int) -> tuple[float, ...]:
        """Returns the numbers that `rule` needs at step `count`, which starts at 1."""

    @staticmethod
    @abstractmethod
    def rule(xp: Any, weight: Any, gradient: Any, state: Values, coefficients: Values) -> tuple[Any, Values]:
        """Returns the new weight and state. `xp` is the array library, as in `xp.sqrt`."""

    @property
    def idle_slots(self) -> tuple[str, ...]:
        """Names the slots that these options have no use for. They read as zero and take no memory."""
        return ()

    @property
    def workspaces(self) -> Mapping[str, str]:
        declared = self.params_info.workspaces
        return {name: dtype for name, dtype in declared.items() if name not in self.idle_slots}

    def step(self, weight: Array, gradient: Array, state: State, count: int) -> None:
        from .loops import dense_loop

        idle = self.idle_slots
        slots = tuple(None if name in idle else state[name].reshape(-1) for name in self.slots)
        coefficients = tuple(map(weight.dtype.type, self.coefficients(count)))
        dense_loop(self.rule)(weight.reshape(-1), gradient.reshape(-1), slots, coefficients)

    @property
    def counts_steps(self) -> bool:
        """False if, under these options, the coefficients are the same at every step."""
        return True

    def step_tensors(self, tensors: Mapping[str, Any], gradient: Any, coefficients: Values) -> None:
        """Takes a step in place on PyTorch tensors, which are named `weight` and after the slots."""
        import torch

        state = tuple(tensors.get(name, gradient.new_zeros(())) for name in self.slots)
        weight, state = self.rule(torch, tensors["weight"], gradient, state, coefficients)
        for name, values in zip(("weight", *self.slots), (weight, *state), strict=True):
            if name in tensors:
                tensors[name].copy_(values)

    @classmethod
    def variants(cls) -> list[Variant]:
        from .rows import RowKernel, TorchRowKernel

        dense = super().variants()
        singles, doubles, halves = (info for info, _ in dense[:3])
        return [
            *dense,
            (replace(singles, layout="rows"), RowKernel),
            (replace(singles, device=TORCH_DEVICES), OnTorch),
            (replace(doubles, device=TORCH_DEVICES), OnTorch),
            (replace(halves, device=TORCH_DEVICES), master_on_torch),
            (replace(singles, device=TORCH_DEVICES, layout="rows"), TorchRowKernel),
        ]


class OnTorch(OptimizerKernel):
    """The state stays on the host, where commits are made, and each shard visits the device for its step."""

    elementwise = True

    def __init__(self, kernel: RuleKernel, spec: TensorSpec) -> None:
        self.kernel = kernel
        self.options = kernel.options
        self._device = torch_device(spec.device)

    @property
    def workspaces(self) -> Mapping[str, str]:
        return self.kernel.workspaces

    def step(self, weight: Array, gradient: Array, state: State, count: int) -> None:
        arrays = {"weight": weight} | {name: state[name] for name in self.kernel.slots if name in state}
        tensors = {name: to_tensor(array, self._device) for name, array in arrays.items()}
        self.kernel.step_tensors(tensors, to_tensor(gradient, self._device), self.kernel.coefficients(count))
        for name, array in arrays.items():
            array[...] = tensors[name].cpu().numpy()


def master_on_torch(kernel: RuleKernel, spec: TensorSpec) -> WithMaster:
    return WithMaster(OnTorch(kernel, spec), spec)
