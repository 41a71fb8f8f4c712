"""Local response normalization."""

import numpy as np

from sparknorm.arrays import Array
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

    size: int = config(checks.integer(1), 5)
    alpha: float = config(checks.number(0), 1e-4)
    beta: float = config(checks.number(), 0.75)
    k: float = config(checks.number(0, above=True), 1.0)
    within_channel: bool = config(checks.flag, False)

    def __init__(
        self,
        size: int = 5,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        *,
        within_channel: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.size = size
        self.alpha = alpha
        self.beta = beta
        self.k = k
        self.within_channel = within_channel
        self.validate()

    def validate(self) -> None:
        if self.size % 2 == 0:
            raise ConfigError(f"{self.label}: size must be odd, got {self.size}")

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        if x.ndim < 2 + self.within_channel:
            wanted = "(N, C) and some pixels" if self.within_channel else "at least (N, C)"
            raise ShapeError(f"{self.label}: expected {wanted}, got shape {x.shape}")
        base = self.k + self.alpha * self._window_mean(x * x)
        factor = base**-self.beta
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
