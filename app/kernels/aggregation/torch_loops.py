"""The operations of `loops`, on a PyTorch device."""

from collections.abc import Sequence
from typing import Any

import torch

from ...tensors.model import Array
from ...tensors.pytorch import to_tensor, torch_device


class TorchLoops:
    def __init__(self, device: str) -> None:
        self._device = torch_device(device)

    def add_weighted(self, updates: Sequence[Array], weights: Array, total: Array) -> bool:
        sums = to_tensor(total, self._device)
        for update, weight in zip(updates, weights.tolist(), strict=True):
            sums += to_tensor(update, self._device).double() * weight
        total[...] = sums.cpu().numpy()
        return bool(sums.isfinite().all())

    def mean_of_middle(self, updates: Sequence[Array], cut: int) -> Any:
        ordered = self._stack(updates).sort(dim=0).values
        return ordered[cut : len(updates) - cut].mean(dim=0).cpu().numpy()

    def mean_near_median(self, updates: Sequence[Array], count: int) -> Any:
        ordered = self._stack(updates).sort(dim=0).values
        size = len(updates)
        median = (ordered[(size - 1) // 2] + ordered[size // 2]) / 2
        nearest = (ordered - median).abs().argsort(dim=0, stable=True)[:count]
        return ordered.gather(0, nearest).mean(dim=0).cpu().numpy()

    def squared_distances(self, updates: Sequence[Array]) -> Any:
        rows = self._stack(updates).reshape(len(updates), -1)
        return torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").square().cpu().numpy()

    def _stack(self, updates: Sequence[Array]) -> torch.Tensor:
        return torch.stack([to_tensor(update, self._device) for update in updates]).double()
