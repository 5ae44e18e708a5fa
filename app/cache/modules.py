"""PyTorch modules whose weights are a table, local or remote."""

import copy
from typing import Any
from weakref import WeakValueDictionary

from ..extras import needs_extra

with needs_extra("torch", "kernelyard.Embedding"):
    import torch
    from torch import Tensor, nn

from .scaling import Rows, push_at_step, running_scaler


class _Gradients:
    """One backward pass's gradients for one table. The pass owns them, so a failure drops them."""

    def __init__(self, table: Rows, scaler: Any) -> None:
        self.ids: list[Tensor] = []
        self.values: list[Tensor] = []
        self._table = table
        self._scaler = scaler
        torch.autograd.Variable._execution_engine.queue_callback(self._push)

    def _push(self) -> None:
        ids = torch.cat(self.ids).cpu().numpy()
        values = torch.cat(self.values).cpu().numpy()
        if self._scaler is None:
            self._table.push(ids, values)
        else:
            push_at_step(self._scaler, self._table, ids, values)


_under_way: WeakValueDictionary[tuple[int, int], _Gradients] = WeakValueDictionary()


class _OnTable(nn.Module):  # type: ignore[misc]
    """At the end of each backward pass, the table's own optimizer takes one step.

    Under a `GradScaler`, it takes or skips that step when the scaler does.
    """

    def __init__(self, table: Rows, padding_idx: int | None = None) -> None:
        super().__init__()
        self.table = table
        self.padding_idx = padding_idx
        # An empty parameter follows `requires_grad_` and `to`, from this module or from one around it.
        self.marker = nn.Parameter(torch.empty(0))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of a model shares its tables."""
        memo[id(self.table)] = self.table
        twin = object.__new__(type(self))
        memo[id(self)] = twin
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Returns each id's place among the distinct ids, their rows, and the place of the padding."""
        unique, places = ids.unique(return_inverse=True)
        if self.padding_idx is None:
            real = torch.ones_like(unique, dtype=torch.bool)
        else:
            real = unique != self.padding_idx
        rows = torch.from_numpy(self.table.pull(unique.cpu().numpy())).to(ids.device)
        rows = rows.where(real[:, None], 0)
        if torch.is_grad_enabled() and self.marker.requires_grad:
            scaler = running_scaler()  # there is one only if a checkpoint is repeating this look-up
            rows.requires_grad_()
            rows.register_hook(lambda gradient: self._collect(unique[real], gradient[real], scaler))
        padding = None if real.all() else int(real.logical_not().nonzero())
        return places, rows.to(self.marker.dtype), padding

    def _collect(self, ids: Tensor, gradient: Tensor, scaler: Any) -> None:
        key = id(self.table), torch._C._current_graph_task_id()
        gradients = _under_way.get(key)
        if gradients is None:
            gradients = _Gradients(self.table, scaler or running_scaler())
            _under_way[key] = gradients
        gradients.ids.append(ids)
        gradients.values.append(gradient.detach())


class Embedding(_OnTable):
    """This module stands in for `nn.Embedding`, and reads its rows from `table`."""

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(*self._look_up(ids))


class EmbeddingBag(_OnTable):
    """This module stands in for `nn.EmbeddingBag`, and reads its rows from `table`."""

    def __init__(
        self,
        table: Rows,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, padding_idx)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        places, rows, padding = self._look_up(ids)
        return nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
