"""Corrects and measures each optimizer step, so that a training loop needs no change."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..errors import TaskError
from ..messages.training import Plan
from ..tensors.pytorch import to_tensor

_MEASURES = "this job measures the local steps, as SCAFFOLD and FedNova do"


class Reach:
    """Works out how far a constant gradient of 1 would have moved each weight, momentum included.

    FedProx's pull of strength `mu` shortens that distance, as in FedNova (Wang et al., 2020).
    """

    def __init__(self, mu: float) -> None:
        self._mu = mu
        self._distances: dict[Any, float] = {}
        self._velocities: dict[Any, float] = {}

    def add_step(self, optimizer: Any, group: Mapping[str, Any], weights: list[Any]) -> None:
        """Counts one step on these weights of a parameter group."""
        if not isinstance(optimizer, torch.optim.SGD):
            raise TaskError(f"{_MEASURES}, so it needs torch.optim.SGD")
        momentum = group["momentum"]
        has_momentum = momentum and any(optimizer.state.values())
        for weight in weights:
            distance = self._distances.get(weight, 0.0)
            gradient = 1.0 - self._mu * distance
            velocity = gradient
            if has_momentum and weight in self._velocities:
                velocity = momentum * self._velocities[weight] + (1 - group["dampening"]) * gradient
            elif has_momentum and optimizer.state.get(weight):
                raise TaskError(
                    f"{_MEASURES}, and old momentum spoils that: make the optimizer anew in each fit"
                )
            direction = gradient + momentum * velocity if group["nesterov"] else velocity
            self._velocities[weight] = velocity
            self._distances[weight] = distance + float(group["lr"]) * direction

    def total(self, frozen: set[Any]) -> float:
        """Returns the common distance. Weights that were `frozen`, or had a rate of 0, may fall short."""
        furthest = max(self._distances.values(), default=0.0)
        for weight, distance in self._distances.items():
            if distance and weight not in frozen and not math.isclose(distance, furthest):
                raise TaskError(f"{_MEASURES}, so all parameters need the same rates")
        return furthest


class Drift:
    """Adds the plan's correction to the gradients during one `fit`, and measures the steps."""

    def __init__(self, tensors: Mapping[str, Any], plan: Plan) -> None:
        self.depth = 0
        """The number of `step` calls that are running, since a subclass's may call its parent's."""
        self._weights = {
            tensor
            for tensor in tensors.values()
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
        }
        self._mu = plan.get("proximal_mu") or 0
        self._anchors = {
            weight: weight.detach().clone() for weight in self._weights if self._mu and weight.requires_grad
        }
        self._corrections = {
            tensors[name]: to_tensor(correction, tensors[name].device)
            for name, correction in _corrections_in(plan).items()
            if name in tensors
        }
        self._reach = Reach(self._mu) if self._corrections or plan.get("measure_steps") else None
        self._frozen: set[Any] = set()
        self._stepped = False

    def step_size(self, examples: float) -> float | None:
        """Returns the reach of the steps, or None if the plan has no use for it.

        It raises `TaskError` if there were examples but no step, or if the parameters' rates differed.
        """
        if examples and not self._stepped:
            raise TaskError(
                "this job corrects or measures torch.optim's steps on the module's own parameters, "
                "and none was taken"
            )
        return self._reach.total(self._frozen) if self._reach else None

    def before_step(self, optimizer: Any, closure: Any) -> None:
        self.depth += 1
        overflowed = getattr(optimizer, "found_inf", False)
        if self.depth > 1 or overflowed:
            return
        self._frozen.update(weight for weight in self._weights if not weight.requires_grad)
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer under a GradScaler divides by it
        for group in optimizer.param_groups:
            ours = [weight for weight in group["params"] if weight in self._weights]
            if not ours:
                continue
            if closure and (self._mu or self._corrections):
                raise TaskError(
                    "FedProx and SCAFFOLD can't reach the gradients of a closure: call it before step()"
                )
            self._stepped = True
            trainable = [weight for weight in ours if weight.requires_grad]
            if self._reach:
                self._reach.add_step(optimizer, group, trainable)
            for weight in trainable:
                self._correct(weight, scale)

    def _correct(self, weight: Any, scale: Any) -> None:
        term = self._corrections.get(weight)
        if self._mu:
            if weight not in self._anchors:  # it was frozen until now
                self._anchors[weight] = weight.detach().clone()
            pull = self._mu * (weight.detach() - self._anchors[weight])
            term = pull if term is None else term + pull
        if term is None:
            return
        if scale is not None:
            term = term * scale
        own = 0 if weight.grad is None else weight.grad  # as for a branch that this client never takes
        weight.grad = (term + own).to(weight.dtype)


_active: ContextVar[Drift | None] = ContextVar("drift", default=None)


@contextmanager
def corrected(tensors: Mapping[str, Any], plan: Plan) -> Iterator[Drift | None]:
    """Makes this thread's optimizers follow the plan within the block. It yields None if they needn't."""
    if not (plan.get("proximal_mu") or plan.get("measure_steps") or _corrections_in(plan)):
        yield None
        return
    _hook_every_optimizer()
    drift = Drift(tensors, plan)
    token = _active.set(drift)
    try:
        yield drift
    finally:
        _active.reset(token)


def _corrections_in(plan: Plan) -> Mapping[str, Any]:
    """A job's own plan may use the same key for something else."""
    corrections = plan.get("correction")
    return corrections if isinstance(corrections, dict) else {}


@cache
def _hook_every_optimizer() -> None:
    """The hooks are never removed, since PyTorch's table of them can't change while other threads step."""

    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if drift := _active.get():
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            drift.before_step(optimizer, closure)

    def after(*_: object) -> None:
        if drift := _active.get():
            drift.depth -= 1

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
