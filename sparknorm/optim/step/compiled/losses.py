"""The kernel calls that each of the common criteria comes down to."""

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.kernels.jit import activations, losses, row_sums
from sparknorm.kernels.jit.native_calls import RowBuffer
from sparknorm.kernels.jit.program import Program
from sparknorm.optim.step.compiled.workspace import Workspace


class Loss:
    """A criterion's `program`, which may overwrite `output`.

    It leaves the `gradient`, and in `totals` the sums of the weighted losses and of the weights.
    """

    def __init__(self, criterion: nn.Criterion, space: Workspace, output: RowBuffer) -> None:
        self.space, self.output, width = space, output, output.width
        self.program, self.gradient = Program(), space.by_row(width)
        self._weights, self._row_losses = space.by_row(1, np.float64), space.by_row(1, np.float64)
        if isinstance(criterion, nn.MSE | nn.SmoothL1 | nn.BinaryCrossEntropy):
            self._target = space.by_row(width, np.float64)
            self._value_by_value(criterion)
            count = width if criterion.reduction == "mean" else 1
        else:
            self._target, count = space.by_row(1, np.float64), 1
            self._cross_entropy()
        by_row = space.by_row(2)
        weighed = self._row_losses.flat, space.dtype.type(count), self._weights.flat
        self.program.call(losses.weigh, *weighed, by_row, self.gradient)
        self.totals = space.column_sums(self.program, by_row)

    def _value_by_value(self, criterion: nn.Criterion) -> None:
        each = self.space.by_row(self.output.width)
        inputs, results = (self.output.flat, self._target.flat), (each.flat, self.gradient.flat)
        if isinstance(criterion, nn.SmoothL1):
            beta = self.space.dtype.type(criterion.beta)
            self.program.call(losses.smooth_l1, *inputs, beta, *results)
        else:
            loop = losses.squared_error if isinstance(criterion, nn.MSE) else losses.logistic
            self.program.call(loop, *inputs, *results)
        self._sum_rows(each)

    def _cross_entropy(self) -> None:
        call, x, g, sums = self.program.call, self.output, self.gradient, self._row_losses
        call(losses.subtract_maximum, x)
        call(activations.exp, x.flat.given, g.flat)
        self._sum_rows(g)
        call(losses.subtract_logarithm, x, sums.flat)
        call(activations.exp, x.flat.given, g.flat)
        call(losses.pick_labels, x, self._target.flat, sums.flat, g)

    def _sum_rows(self, x: RowBuffer) -> None:
        terms = RowBuffer(x.array.reshape(-1, x.width, 1))
        self.program.call(row_sums.sum_along, terms.given, self._row_losses)

    def load(self, rows: int, target: Array, weights: Array | None) -> None:
        self._target.array[:rows] = target.reshape(rows, self._target.width)
        self._weights.array[:rows, 0] = 1 if weights is None else weights
