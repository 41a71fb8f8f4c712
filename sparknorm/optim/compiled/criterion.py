"""Deciding whether a batch's loss comes from a compiled program."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sparknorm import kernels, nn
from sparknorm.arrays import Array
from sparknorm.core.context import Value

if TYPE_CHECKING:
    from sparknorm.optim.compiled.losses import Loss


class CompiledCriterion:
    def __init__(self, criterion: nn.Criterion, dtype: np.dtype[Any]) -> None:
        self._criterion, self._dtype = criterion, dtype
        # Subclasses are left out, as they may have other maths.
        self._compiles = type(criterion) in (nn.CrossEntropy, nn.MSE, nn.SmoothL1) or (
            type(criterion) is nn.BinaryCrossEntropy and criterion.from_logits
        )
        self._loss: Loss | None = None

    def __call__(
        self, output: Value, target: Array, weights: Array | None, edges: Array | None
    ) -> tuple[Array, Array] | None:
        """What `Loss` gives, or None where the plain path must run."""
        is_matrix = isinstance(output, np.ndarray) and output.ndim == 2
        if not (self._compiles and is_matrix and kernels.active().name == "numba"):
            return None
        if output.dtype != self._dtype or len(output) != len(target) or not output.shape[1]:
            return None
        if self._loss is None or not self._loss.serves(output, edges):
            from sparknorm.optim.compiled.losses import Loss

            self._loss = Loss(self._criterion, output, edges)
        return self._loss(output, target, weights, edges)
