"""PyTorch's way of scaling vectors to unit norm."""

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.kernels.norms import Norm
from sparknorm.nn.layers.shapes import checked_axis


class ClampedNormalize(Module):
    """y = x / max(norm(x), eps) with the p-norm along `axis`: `torch.nn.functional.normalize`.

    `Normalize` adds its eps inside the root instead, so the two differ near zero.
    """

    keeps_shape = True

    p: float = config(checks.number(0, above=True, finite=False), default=2.0)
    eps: float = config(checks.number(0), default=1e-12)
    axis: int = config(checks.integer(), default=1)

    def check_shape(self, shape: Shape) -> None:
        checked_axis(self, self.axis, shape)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        axis = checked_axis(self, self.axis, x.shape)
        if x.size == 0:
            return x.copy(), lambda g: g
        moved_shape = np.moveaxis(x, axis, -1).shape

        def as_rows(values: Array) -> Array:
            return np.moveaxis(values, axis, -1).reshape(-1, x.shape[axis])

        def restored(rows: Array) -> Array:
            return np.moveaxis(rows.reshape(moved_shape), -1, axis).astype(x.dtype, copy=False)

        exact, rows = Norm(self.p, 0.0, False, np.ones(1)), as_rows(x)
        norm = exact.lengths(rows)
        divisor = np.maximum(norm, self.eps)
        divisor[divisor == 0] = 1

        def pullback(g: Array) -> Array:
            g = as_rows(g)
            return restored(np.where(norm < self.eps, g / divisor, exact.gradients(rows, g)[0]))

        return restored(rows / divisor), pullback
