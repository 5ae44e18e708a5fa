"""An optimizer's rule on the rows of a table. A row holds its weight, then its state, then its step count."""

from typing import Any

import numpy as np

from ...tensors.model import Array
from ...tensors.spec import TensorSpec
from .kernel import OptimizerKernel, State
from .rule import RuleKernel


class RowKernel(OptimizerKernel):
    """Each row counts its own steps, so its result doesn't depend on what other rows were pushed."""

    def __init__(self, kernel: RuleKernel, spec: TensorSpec) -> None:
        self.kernel, self.options, self.spec = kernel, kernel.options, spec

    def step(self, weight: Array, gradient: Array, state: State, count: int) -> None:
        self.kernel.step(weight, gradient, state, count)

    def columns(self, dim: int) -> dict[str, slice]:
        spans = {
            name: slice(n * dim, (n + 1) * dim) for n, name in enumerate(["weight", *self.kernel.workspaces])
        }
        end = len(spans) * dim
        return spans | ({"steps": slice(end, end + 1)} if self.kernel.counts_steps else {})

    def step_rows(self, rows: Any, slots: Array, gradients: Any) -> None:
        """One step on each of the distinct `slots`. `rows` and `gradients` are on the device."""
        from .loops import row_loop

        flat, columns = rows.reshape(-1), self.columns(gradients.shape[1])
        if self.kernel.counts_steps:
            rows[slots, -1] += 1
        table, choices = self._coefficients(rows[slots, -1] if self.kernel.counts_steps else None, len(slots))
        state = tuple(flat[columns[name].start :] if name in columns else None for name in self.kernel.slots)
        row_loop(self.kernel.rule)(rows, slots, gradients, (flat,), state, tuple(table), choices)

    def _coefficients(self, counts: Array | None, size: int) -> tuple[Array, Array]:
        """A column for each distinct step count, and the column of each row."""
        steps, choices = (
            ([1], np.zeros(size, np.intp)) if counts is None or not size else np.unique_inverse(counts)
        )
        return np.array([self.kernel.coefficients(int(step)) for step in steps], np.float32).T.copy(), choices


class TorchRowKernel(RowKernel):
    def step_rows(self, rows: Any, slots: Array, gradients: Any) -> None:
        import torch

        where, columns = torch.from_numpy(slots).to(rows.device), self.columns(gradients.shape[1])
        block = rows[where]
        if self.kernel.counts_steps:
            block[:, -1] += 1
        counts = block[:, -1].cpu().numpy() if self.kernel.counts_steps else None
        table, choices = self._coefficients(counts, len(slots))
        coefficients = tuple(torch.from_numpy(table[:, choices, None]).to(rows.device))
        self.kernel.step_tensors(
            {name: block[:, span] for name, span in columns.items()}, gradients, coefficients
        )
        rows[where] = block
