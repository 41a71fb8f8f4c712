"""Deciding whether a batch's loss comes from a compiled program."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sparknorm import kernels, nn
from sparknorm.arrays import Array
from sparknorm.core.context import Value

if TYPE_CHECKING:
    from sparknorm.optim.step.compiled.losses import Loss


def compiles(criterion: nn.Criterion) -> bool:
    """Whether the criterion has a compiled form. A subclass has none, as its maths may differ."""
    if type(criterion) is nn.BinaryCrossEntropy:
        return criterion.from_logits
    return type(criterion) in (nn.CrossEntropy, nn.MSE, nn.SmoothL1)


class CompiledCriterion:
    """The compiled loss of a net that is not a single chain."""

    def __init__(self, criterion: nn.Criterion, dtype: np.dtype[Any]) -> None:
        self._criterion, self._dtype = criterion, dtype
        self._loss: Loss | None = None

    def __call__(
        self, output: Value, target: Array, weights: Array | None, edges: Array | None
    ) -> tuple[Array, Array] | None:
        """The totals and the gradient of a `Loss`, or None where the plain path must run."""
        is_matrix = isinstance(output, np.ndarray) and output.ndim == 2
        if not (is_matrix and compiles(self._criterion) and kernels.active().name == "numba"):
            return None
        rows, width = output.shape
        if output.dtype != self._dtype or rows != len(target) or not width:
            return None
        loss = self._loss
        if loss is None or loss.output.width != width or not loss.space.holds(rows, edges):
            from sparknorm.optim.step.compiled.losses import Loss
            from sparknorm.optim.step.compiled.workspace import Workspace

            space = Workspace(self._dtype, rows, edges)
            loss = self._loss = Loss(self._criterion, space, space.by_row(width))
        loss.space.begin(rows, edges)
        loss.output.array[:rows] = output
        loss.load(rows, target, weights)
        loss.program.run(rows)
        return loss.totals, loss.gradient.array[:rows].copy()
