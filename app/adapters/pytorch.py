"""A PyTorch module as a model, a client and a task."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import TaskError, TensorError
from ..extras import needs_extra
from ..messages.task import Share, Task
from ..messages.training import Evaluate, Plan, Train, Update
from ..tensors.model import Array, Model, Shapes, as_model, dtype_of, writable_copy
from ..tensors.pytorch import to_tensor
from ..tensors.spec import FLOATS, INTEGERS, TensorSpec

with needs_extra("torch", "the PyTorch adapter"):
    import torch

from .drift import corrected

Fitted = int | tuple[int, Mapping[str, float]]
"""The number of examples, alone or with metrics."""


class TorchModel:
    """A module's state dict, or only its trainable part. Tied weights go by their first name."""

    def __init__(self, module: Any, trainable_only: bool = False) -> None:
        self.module, self._ties, firsts = module, dict[str, str](), dict[object, str]()
        for name, tensor in self._state().items():
            if torch.nn.parameter.is_lazy(tensor):
                raise TensorError(f"tensor {name!r} has no shape yet: call the lazy module once first")
            place = (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)
            if tensor.requires_grad or not (trainable_only or _is_constant(tensor)):
                self._ties[name] = firsts.setdefault(place, name)
        self._names = list(firsts.values())
        self._shapes = Shapes([_spec(name, tensor) for name, tensor in self._tensors().items()])

    @property
    def buffers(self) -> list[str]:
        """Those that training doesn't optimize, for `container.service(model, buffers)`."""
        return [name for name, tensor in self._tensors().items() if not tensor.requires_grad]

    def model(self) -> dict[str, Array]:
        """The current values. On the CPU they share the module's memory."""
        return {name: _array(tensor) for name, tensor in self._tensors().items()}

    def state_dict(self, model: Model) -> dict[str, Any]:
        """For a strict `load_state_dict`: the model under all its names, and the module's other tensors."""
        tensors = self._from(model)
        return dict(self.module.state_dict()) | {name: tensors[first] for name, first in self._ties.items()}

    def load(self, model: Model) -> None:
        """Copy a model into the module. It is in training mode meanwhile, where LoRA layers are unmerged."""
        given, evaluating = self._from(model), not self.module.training
        if evaluating:
            self.module.train()
        for name, tensor in self._tensors().items():
            tensor.detach().copy_(given[name])
        if evaluating:
            self.module.eval()

    def trainer(self, fit: Callable[[Any, Plan], Fitted]) -> Train:
        """For `Client.run`. `fit(module, plan)` trains, and returns the number of examples."""
        buffers = set(self.buffers)  # as the server knows them, whatever `fit` freezes later

        def train(model: dict[str, Array], plan: Plan) -> Update:
            self.module.train()
            self.module.zero_grad()
            self.load(model)
            with corrected(self._tensors(), plan) as drift:
                weight, metrics = _fitted(fit(self.module, plan))
            for name, tensor in self._tensors().items():  # into the given arrays, so nothing is allocated
                if plan.gradients and name not in buffers:
                    tensor = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.to_dense()
                model[name] = np.require(model[name], requirements=["C", "W"])
                to_tensor(model[name], "cpu").copy_(tensor.detach())
            return Update(model, weight, metrics, drift.step_size(weight) if drift else None)

        return train

    def evaluator(self, test: Callable[[Any, Plan], Any]) -> Evaluate:
        """For `Client.run`. `test(module, plan)` returns metrics, and runs with no gradients."""

        def evaluate(model: dict[str, Array], plan: Plan) -> Any:
            self.load(model)
            self.module.eval()
            with torch.no_grad():
                return test(self.module, plan)

        return evaluate

    def _state(self) -> dict[str, Any]:
        return {name: t for name, t in self.module.state_dict(keep_vars=True).items() if torch.is_tensor(t)}

    def _tensors(self) -> dict[str, Any]:
        """Looked up each time, since moving a module to a device replaces its buffers."""
        state = self._state()
        return {name: state[name] for name in self._names}

    def _from(self, model: Model) -> dict[str, Any]:
        arrays = self._shapes.arrays(as_model(model))
        return {name: to_tensor(array, "cpu") for name, array in zip(self._names, arrays, strict=True)}


class TorchTask(Task):
    """A task from a module and a training function. PyTorch's generator is seeded for each call."""

    trainable_only = False
    """Federate only the parameters that require gradients. The rest stay as `module` made them."""

    @abstractmethod
    def module(self) -> Any:
        """A new `nn.Module`."""

    @abstractmethod
    def fit(self, module: Any, plan: Plan, share: Share) -> Fitted:
        """Train on one client's share, and return the number of examples, or that and metrics."""

    def test(self, module: Any) -> Mapping[str, float]:
        """Metrics on held-out data."""
        return {}

    @cached_property
    def adapter(self) -> TorchModel:
        """Of the one module that every client borrows. Its frozen part is the same in every process."""
        with _seeded(0):
            adapter = TorchModel(self.module(), self.trainable_only)
        self._statistics = {name: buffer.clone() for name, buffer in adapter.module.named_buffers()}
        self._trainable = {weight: weight.requires_grad for weight in adapter.module.parameters()}
        return adapter

    @property
    def buffers(self) -> list[str]:  # type: ignore[override]
        return self.adapter.buffers

    def first_model(self, rng: np.random.Generator) -> Model:
        with _seeded(rng.integers(2**63)):
            return writable_copy(TorchModel(self.module(), self.trainable_only).model())

    def train(self, model: dict[str, Array], plan: Plan, share: Share) -> Update:
        train = self._borrowed().trainer(lambda module, plan: self.fit(module, plan, share))
        with _seeded(share.rng.integers(2**63)):
            return train(model, plan)

    def gradient(self, model: dict[str, Array], plan: Plan, share: Share) -> Update:
        """`fit` should then call `backward`, and take no step."""
        return self.train(model, plan, share)

    def evaluate(self, model: dict[str, Array]) -> Any:
        evaluate = self._borrowed().evaluator(lambda module, plan: self.test(module))
        with _seeded(0):
            return evaluate(model, Plan())

    def _borrowed(self) -> TorchModel:
        """As it was made, so that nothing which isn't federated passes from one client to the next."""
        for name, buffer in self.adapter.module.named_buffers():
            if name in self._statistics and buffer.shape == self._statistics[name].shape:
                buffer.detach().copy_(self._statistics[name])
        for weight, trainable in self._trainable.items():
            weight.requires_grad_(trainable)
        return self.adapter


@contextmanager
def _seeded(seed: Any) -> Iterator[None]:
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        torch.manual_seed(int(seed))
        yield


def _fitted(result: Any) -> tuple[float, Mapping[str, float]]:
    weight, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    weight = weight.item() if getattr(weight, "shape", None) == () else weight
    if not (isinstance(weight, int) and isinstance(metrics, Mapping)):
        raise TaskError(f"fit should return the number of examples, or that and metrics, not {result!r:.100}")
    return weight, {name: v.detach() if torch.is_tensor(v) else v for name, v in metrics.items()}


def _is_constant(tensor: Any) -> bool:
    """A buffer that no mean could be taken of, such as a causal mask or a table of rotations."""
    is_mask = tensor.ndim > 1 and not tensor.isfinite().all()
    return not isinstance(tensor, torch.nn.Parameter) and (tensor.is_complex() or is_mask)


def _spec(name: str, tensor: Any) -> TensorSpec:
    if (dtype := str(tensor.dtype).removeprefix("torch.")) not in FLOATS + INTEGERS:
        raise TensorError(f"tensor {name!r} is {dtype}. Supported: {', '.join(FLOATS + INTEGERS)}")
    return TensorSpec(dtype, tuple(tensor.shape), name)


def _array(tensor: Any) -> Array:
    """NumPy takes no bfloat16 from PyTorch, so the bits cross as integers."""
    bits: Array = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy()
    return bits.view(dtype_of(_spec("", tensor).dtype))
