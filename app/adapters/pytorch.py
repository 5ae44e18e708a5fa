"""Turns a PyTorch module into a model, a client or a task."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import TaskError, TensorError
from ..extras import needs_extra
from ..messages.metrics import sifted
from ..messages.task import Share, Task
from ..messages.training import Evaluate, Plan, Train, Update
from ..tensors.model import Array, Model, Shapes, as_model, dtype_of, writable_copy
from ..tensors.pytorch import to_tensor
from ..tensors.spec import FLOATS, INTEGERS, TensorSpec

with needs_extra("torch", "the PyTorch adapter"):
    import torch

from .drift import corrected

Fitted = int | tuple[int, Mapping[str, Any]]
"""`fit` returns the number of examples, alone or with metrics."""


class TorchModel:
    """This adapter federates a module's state dict, or only its trainable part.

    Tied weights go by their first name. It raises `TensorError` for a lazy module that has not run
    yet, or a dtype that can't travel.
    """

    def __init__(self, module: Any, trainable_only: bool = False) -> None:
        self.module = module
        self._first_names: dict[str, str] = {}
        name_at: dict[object, str] = {}
        for name, tensor in self._state().items():
            if torch.nn.parameter.is_lazy(tensor):
                raise TensorError(f"tensor {name!r} has no shape yet: call the lazy module once first")
            place = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)
            if tensor.requires_grad or not (trainable_only or _is_constant(tensor)):
                self._first_names[name] = name_at.setdefault(place, name)
        self._names = list(name_at.values())
        self._shapes = Shapes([_spec(name, tensor) for name, tensor in self._tensors().items()])

    @property
    def buffers(self) -> list[str]:
        """Names the tensors that training doesn't optimize, for `container.service(model, buffers)`."""
        return [name for name, tensor in self._tensors().items() if not tensor.requires_grad]

    def model(self) -> dict[str, Array]:
        """Returns the current values. On the CPU they share the module's memory."""
        return {name: _array(tensor) for name, tensor in self._tensors().items()}

    def state_dict(self, model: Model) -> dict[str, Any]:
        """Returns the model under all its names, with the module's other tensors, for `load_state_dict`."""
        tensors = self._as_tensors(model)
        federated = {name: tensors[first] for name, first in self._first_names.items()}
        return dict(self.module.state_dict()) | federated

    def load(self, model: Model) -> None:
        """Copies a model into the module, or raises `TensorError` if its tensors don't match."""
        given = self._as_tensors(model)
        evaluating = not self.module.training
        if evaluating:
            self.module.train()  # LoRA layers are unmerged only in training mode
        for name, tensor in self._tensors().items():
            tensor.detach().copy_(given[name])
        if evaluating:
            self.module.eval()

    def trainer(self, fit: Callable[[Any, Plan], Fitted]) -> Train:
        """Returns a training function for `Client.run`.

        `fit(module, plan)` must train the module, and return the number of examples, or that and metrics.
        The function raises `TaskError` if it doesn't, or if its steps can't follow the plan.
        """
        buffers = set(self.buffers)  # as the server knows them, whatever `fit` freezes later

        def train(model: dict[str, Array], plan: Plan) -> Update:
            self.module.train()
            self.module.zero_grad()
            self.load(model)
            with corrected(self._tensors(), plan) as drift:
                weight, metrics = _parse_fit_result(fit(self.module, plan))
            for name, tensor in self._tensors().items():  # into the given arrays, so nothing is allocated
                if plan.gradients and name not in buffers:
                    tensor = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
                model[name] = np.require(model[name], requirements=["C", "W"])
                to_tensor(model[name], "cpu").copy_(tensor.detach())
            step_size = drift.step_size(weight) if drift else None
            return Update(model, weight, metrics, step_size)

        return train

    def evaluator(self, test: Callable[[Any, Plan], Any]) -> Evaluate:
        """Returns an evaluation function for `Client.run`.

        `test(module, plan)` must return metrics. It runs in evaluation mode, with no gradients.
        """

        def evaluate(model: dict[str, Array], plan: Plan) -> Any:
            self.load(model)
            self.module.eval()
            with torch.no_grad():
                return test(self.module, plan)

        return evaluate

    def _state(self) -> dict[str, Any]:
        state = self.module.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if torch.is_tensor(value)}

    def _tensors(self) -> dict[str, Any]:
        """Looks the tensors up each time, since moving a module to a device replaces its buffers."""
        state = self._state()
        return {name: state[name] for name in self._names}

    def _as_tensors(self, model: Model) -> dict[str, Any]:
        arrays = self._shapes.arrays(as_model(model))
        return {name: to_tensor(array, "cpu") for name, array in zip(self._names, arrays, strict=True)}


class TorchTask(Task):
    """A subclass gives a module and a training function. PyTorch's generator is seeded for each call."""

    trainable_only = False
    """If True, only parameters that require gradients are federated. The rest stay as `module` made them."""

    @abstractmethod
    def module(self) -> Any:
        """Returns a new `nn.Module`."""

    @abstractmethod
    def fit(self, module: Any, plan: Plan, share: Share) -> Fitted:
        """Trains on one client's share, and returns the number of examples, or that and metrics."""

    def test(self, module: Any) -> Mapping[str, Any]:
        """Returns the module's metrics on held-out data."""
        return {}

    @cached_property
    def adapter(self) -> TorchModel:
        """This wraps the one module that every client borrows. Every process builds the same frozen part."""
        with _seeded(0):
            adapter = TorchModel(self.module(), self.trainable_only)
        self._first_buffers = {name: buffer.clone() for name, buffer in adapter.module.named_buffers()}
        self._trainable = {weight: weight.requires_grad for weight in adapter.module.parameters()}
        return adapter

    @property
    def buffers(self) -> list[str]:  # type: ignore[override]
        return self.adapter.buffers

    def first_model(self, rng: np.random.Generator) -> Model:
        with _seeded(rng.integers(2**63)):
            return writable_copy(TorchModel(self.module(), self.trainable_only).model())

    def train(self, model: dict[str, Array], plan: Plan, share: Share) -> Update:
        train = self._reset_adapter().trainer(lambda module, plan: self.fit(module, plan, share))
        with _seeded(share.rng.integers(2**63)):
            return train(model, plan)

    def gradient(self, model: dict[str, Array], plan: Plan, share: Share) -> Update:
        """Returns the gradients that `fit` leaves. It should call `backward`, and take no step."""
        return self.train(model, plan, share)

    def evaluate(self, model: dict[str, Array]) -> Any:
        evaluate = self._reset_adapter().evaluator(lambda module, plan: self.test(module))
        with _seeded(0):
            return evaluate(model, Plan())

    def _reset_adapter(self) -> TorchModel:
        """Resets the module, so that nothing which isn't federated passes from one client to the next."""
        for name, buffer in self.adapter.module.named_buffers():
            if name in self._first_buffers and buffer.shape == self._first_buffers[name].shape:
                buffer.detach().copy_(self._first_buffers[name])
        for weight, trainable in self._trainable.items():
            weight.requires_grad_(trainable)
        return self.adapter


@contextmanager
def _seeded(seed: Any) -> Iterator[None]:
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    with torch.random.fork_rng(range(gpus)):
        torch.manual_seed(int(seed))
        yield


def _parse_fit_result(result: Any) -> tuple[float, Mapping[str, Any]]:
    """Returns the number of examples and the metrics in what `fit` returned."""
    has_metrics = isinstance(result, tuple) and len(result) == 2
    weight, metrics = result if has_metrics else (result, {})
    if getattr(weight, "shape", None) == ():
        weight = weight.item()
    if not (isinstance(weight, int) and isinstance(metrics, Mapping | None)):
        raise TaskError(f"fit should return the number of examples, or that and metrics, not {result!r:.100}")
    # The numbers are read now, so that no metric keeps a graph alive or changes with the module.
    return weight, sifted(metrics)


def _is_constant(tensor: Any) -> bool:
    """Returns whether this is a buffer that can't be averaged, such as a causal mask or complex rotations."""
    is_mask = tensor.ndim > 1 and not tensor.isfinite().all()
    return not isinstance(tensor, torch.nn.Parameter) and (tensor.is_complex() or is_mask)


def _spec(name: str, tensor: Any) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in FLOATS + INTEGERS:
        raise TensorError(f"tensor {name!r} is {dtype}. Supported: {', '.join(FLOATS + INTEGERS)}")
    return TensorSpec(dtype, tuple(tensor.shape), name)


def _array(tensor: Any) -> Array:
    """NumPy takes no bfloat16 from PyTorch, so the bits cross as integers."""
    integers = getattr(torch, f"int{8 * tensor.itemsize}")
    bits: Array = tensor.detach().cpu().view(integers).numpy()
    return bits.view(dtype_of(_spec("", tensor).dtype))
