"""PyTorch modules whose weights are a table, local or remote."""

import copy
from typing import Any, Protocol
from weakref import WeakValueDictionary

from ..extras import needs_extra
from ..tensors.model import Array

with needs_extra("torch", "kernelyard.Embedding"):
    import torch
    from torch import Tensor, nn


class Rows(Protocol):
    def pull(self, ids: Any) -> Array: ...
    def push(self, ids: Any, gradients: Any) -> None: ...


class _Gradients:
    """What one backward pass has for one table. The pass holds it, so it goes if the pass fails."""

    def __init__(self, table: Rows) -> None:
        self.table, self.parts = table, list[tuple[Tensor, Tensor]]()
        torch.autograd.Variable._execution_engine.queue_callback(self.push)

    def push(self) -> None:
        self.table.push(*(torch.cat(parts).cpu().numpy() for parts in zip(*self.parts, strict=True)))


_under_way: WeakValueDictionary[tuple[int, int], _Gradients] = WeakValueDictionary()


class _OnTable(nn.Module):  # type: ignore[misc]
    """At the end of each backward pass, the table's own optimizer takes one step."""

    def __init__(self, table: Rows, padding_idx: int | None = None) -> None:
        super().__init__()
        self.table, self.padding_idx = table, padding_idx
        # An empty parameter follows `requires_grad_` and `to`, from this module or from one around it.
        self.marker = nn.Parameter(torch.empty(0))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a model shares its tables."""
        memo[id(self.table)] = self.table
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Each id's place among the distinct ones, their rows, and the place of the padding."""
        unique, places = ids.unique(return_inverse=True)
        real = (
            unique != self.padding_idx
            if self.padding_idx is not None
            else torch.ones_like(unique, dtype=torch.bool)
        )
        rows = torch.from_numpy(self.table.pull(unique.cpu().numpy())).to(ids.device) * real[:, None]
        if torch.is_grad_enabled() and self.marker.requires_grad:
            rows.requires_grad_().register_hook(lambda gradient: self._collect(unique[real], gradient[real]))
        return places, rows.to(self.marker.dtype), None if real.all() else int(real.logical_not().nonzero())

    def _collect(self, ids: Tensor, gradient: Tensor) -> None:
        key = id(self.table), torch._C._current_graph_task_id()
        gradients = _under_way[key] = _under_way.get(key) or _Gradients(self.table)
        gradients.parts.append((ids, gradient.detach()))


class Embedding(_OnTable):
    """Stands in for `nn.Embedding`."""

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(*self._look_up(ids))


class EmbeddingBag(_OnTable):
    """Stands in for `nn.EmbeddingBag`."""

    def __init__(
        self,
        table: Rows,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, padding_idx)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        places, rows, padding = self._look_up(ids)
        return nn.functional.embedding_bag(
            places,
            rows,
            offsets if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
