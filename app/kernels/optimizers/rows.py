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
        self.kernel = kernel
        self.options = kernel.options
        self.spec = spec

    def step(self, weight: Array, gradient: Array, state: State, count: int) -> None:
        self.kernel.step(weight, gradient, state, count)

    def columns(self, dim: int) -> dict[str, slice]:
        """Maps the name of each part of a row to its columns."""
        names = ["weight", *self.kernel.workspaces]
        spans = {name: slice(place * dim, (place + 1) * dim) for place, name in enumerate(names)}
        if self.kernel.counts_steps:
            end = len(names) * dim
            spans["steps"] = slice(end, end + 1)
        return spans

    def step_rows(self, rows: Any, slots: Array, gradients: Any) -> None:
        """Takes one step on each of the distinct `slots`. `rows` and `gradients` are on the device."""
        from .loops import row_loop

        flat = rows.reshape(-1)
        columns = self.columns(gradients.shape[1])
        counts = None
        if self.kernel.counts_steps:
            rows[slots, -1] += 1
            counts = rows[slots, -1]
        table, choices = self._coefficients(counts, len(slots))
        state = tuple(flat[columns[name].start :] if name in columns else None for name in self.kernel.slots)
        row_loop(self.kernel.rule)(rows, slots, gradients, (flat,), state, tuple(table), choices)

    def _coefficients(self, counts: Array | None, size: int) -> tuple[Array, Array]:
        """Returns a column of coefficients for each distinct step count, and which column each row uses."""
        if counts is None or not size:
            steps: Any = [1]
            choices = np.zeros(size, np.intp)
        else:
            steps, choices = np.unique_inverse(counts)
        by_step = np.array([self.kernel.coefficients(int(step)) for step in steps], np.float32)
        return by_step.T.copy(), choices


class TorchRowKernel(RowKernel):
    def step_rows(self, rows: Any, slots: Array, gradients: Any) -> None:
        import torch

        where = torch.from_numpy(slots).to(rows.device)
        columns = self.columns(gradients.shape[1])
        block = rows[where]
        counts = None
        if self.kernel.counts_steps:
            block[:, -1] += 1
            counts = block[:, -1].cpu().numpy()
        table, choices = self._coefficients(counts, len(slots))
        coefficients = tuple(torch.from_numpy(table[:, choices, None]).to(rows.device))
        tensors = {name: block[:, span] for name, span in columns.items()}
        self.kernel.step_tensors(tensors, gradients, coefficients)
        rows[where] = block
