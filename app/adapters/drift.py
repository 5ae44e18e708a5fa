"""FedProx and SCAFFOLD inside a training loop that knows of neither: they act at each optimizer step."""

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


class Drift:
    """The terms that are added to the gradients, and how far the steps so far reach."""

    def __init__(self, tensors: Mapping[str, Any], plan: Plan) -> None:
        trained = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        self._mu, corrections = plan.get("proximal_mu", 0), plan.get("correction", {})
        self._first = {tensor: tensor.detach().clone() for tensor in trained.values() if self._mu}
        self._corrections = {
            tensor: to_tensor(corrections[name], tensor.device)
            for name, tensor in trained.items()
            if name in corrections
        }
        self.depth = 0
        self._stepped, self._velocities, self._reaches = False, dict[Any, float](), dict[Any, float]()

    def step_size(self, examples: float) -> float:
        if examples and not self._stepped:
            raise TaskError(
                "FedProx and SCAFFOLD act at torch.optim's steps on the module's own parameters, "
                "and none was taken"
            )
        reach = max(self._reaches.values(), default=0.0)
        if not all(math.isclose(other, reach) for other in self._reaches.values()):
            raise TaskError("SCAFFOLD reads gradients off the steps, so all parameters need the same rates")
        return reach

    def before_step(self, optimizer: Any, closure: Any) -> None:
        self.depth += 1  # a subclass's step may call its parent's
        ours, overflowed = self._first or self._corrections, getattr(optimizer, "found_inf", False)
        groups = [group for group in optimizer.param_groups if any(p in ours for p in group["params"])]
        if self.depth > 1 or overflowed or not groups:
            return
        if closure:
            raise TaskError(
                "FedProx and SCAFFOLD can't reach the gradients of a closure: call it before step()"
            )
        if self._corrections:
            self._measure(optimizer, groups)
        self._stepped = True
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer under a GradScaler divides by it
        for weight in (p for group in groups for p in group["params"] if p in ours):
            term = self._mu * (weight.detach() - ours[weight]) if self._mu else ours[weight]
            own = 0 if weight.grad is None else weight.grad  # as for a branch that this client never takes
            weight.grad = (term * (1 if scale is None else scale) + own).to(weight.dtype)

    def _measure(self, optimizer: Any, groups: list[dict[str, Any]]) -> None:
        """How far a constant gradient of 1 would have moved a weight, momentum included."""
        if not isinstance(optimizer, torch.optim.SGD):
            raise TaskError("SCAFFOLD reads gradients off the steps, so it needs torch.optim.SGD")
        for group in groups:
            momentum, first = group["momentum"], group["params"][0]
            carried = momentum and any(optimizer.state.get(weight) for weight in group["params"])
            if carried and first not in self._velocities:
                raise TaskError("under SCAFFOLD, make the optimizer anew in each fit: its momentum is stale")
            velocity = momentum * self._velocities[first] + 1 - group["dampening"] if carried else 1.0
            self._velocities[first] = velocity
            step = float(group["lr"]) * (1 + momentum * velocity if group["nesterov"] else velocity)
            for weight in filter(self._corrections.__contains__, group["params"]):
                self._reaches[weight] = self._reaches.get(weight, 0.0) + step


_active: ContextVar[Drift | None] = ContextVar("drift", default=None)


@contextmanager
def corrected(tensors: Mapping[str, Any], plan: Plan) -> Iterator[Drift | None]:
    """Within the block, this thread's optimizers follow the plan's correction, if it has one."""
    if not (plan.get("proximal_mu") or isinstance(plan.get("correction"), dict)):
        yield None
        return
    _hook_every_optimizer()
    token = _active.set(drift := Drift(tensors, plan))
    try:
        yield drift
    finally:
        _active.reset(token)


@cache
def _hook_every_optimizer() -> None:
    """Once and for good, since PyTorch's table of hooks can't be changed while other threads step."""

    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if drift := _active.get():
            drift.before_step(optimizer, kwargs.get("closure", *args[1:2]))

    def after(*_: object) -> None:
        if drift := _active.get():
            drift.depth -= 1

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
