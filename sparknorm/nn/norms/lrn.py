"""Local response normalization."""

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError


class LRN(Module):
    """y = x / (k + alpha * mean(x²)) ** beta, over a window centred on each value.

    The window spans `size` channels, or with `within_channel` `size` pixels along each image
    axis. Places beyond the edge count as zeros.
    """

    keeps_shape = True

    size: int = config(checks.integer(1), default=5)
    alpha: float = config(checks.number(0), default=1e-4)
    beta: float = config(checks.number(), default=0.75)
    k: float = config(checks.number(0, above=True), default=1.0)
    within_channel: bool = config(checks.flag, default=False, kw_only=True)

    def validate(self) -> None:
        if self.size % 2 == 0:
            raise ConfigError(f"{self.label}: size must be odd, got {self.size}")

    def check_shape(self, shape: Shape) -> None:
        if len(shape) < 2 + self.within_channel:
            wanted = "(N, C) and some pixels" if self.within_channel else "at least (N, C)"
            raise ShapeError(f"{self.label}: expected {wanted}, got shape {shape}")

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self.check_shape(x.shape)
        base = self.k + self.alpha * self._window_mean(x * x)
        factor = kernels.active().power(base, -self.beta)
        y = x * factor

        def pullback(g: Array) -> Array:
            # The window is symmetric, so averaging over it is its own transpose.
            spread = self._window_mean(g * y / base)
            return np.asarray(g * factor - (2 * self.alpha * self.beta) * x * spread)

        return y, pullback

    def _window_mean(self, values: Array) -> Array:
        if values.size == 0:
            return values
        for axis in range(2, values.ndim) if self.within_channel else (1,):
            source = np.moveaxis(values, axis, 0)
            total = source.copy(order="K")
            for shift in range(1, min(self.size // 2 + 1, len(source))):
                total[shift:] += source[:-shift]
                total[:-shift] += source[shift:]
            values = np.moveaxis(total / self.size, 0, axis)
        return values
