"""Scaling vectors to unit norm."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparknorm.arrays import Array, Shape, as_float
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import config, parameter
from sparknorm.core.module import Module
from sparknorm.core.records import encode
from sparknorm.errors import ShapeError
from sparknorm.kernels.norms import Norm, channel_axis
from sparknorm.plan import PlanBuilder, Pointwise, Slot


class Normalize(Module):
    """y = scale * x / (sum(|x|^p) + eps)^(1/p), or scale * x / (max|x| + eps) for p = inf.

    The sum runs over axis 1, over a whole 1-D input, or with `across_spatial` over all but the
    batch axis. `scale` is absent, one number, or one per channel; it is learned, as `weight`.
    PyTorch divides by max(norm, eps) instead, so the two differ near zero.
    """

    p: float = config(checks.number(0, above=True, finite=False), 2.0)
    eps: float = config(checks.number(0), 1e-10)
    across_spatial: bool = config(checks.flag, False)
    weight: Array | None = parameter()

    def __init__(
        self,
        p: float = 2.0,
        eps: float = 1e-10,
        across_spatial: bool = False,
        scale: ArrayLike | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.p = p
        self.eps = eps
        self.across_spatial = across_spatial
        if scale is not None:
            self.weight = np.atleast_1d(as_float(scale)).astype(np.float32)
        self.validate()

    @property
    def scale(self) -> Array | None:
        """Another name for `weight`."""
        return self.weight

    def validate(self) -> None:
        if self.weight is not None and (self.weight.ndim != 1 or self.weight.size == 0):
            raise ShapeError(
                f"{self.label}: scale must be 1 value or a vector with one per channel, "
                f"got {self.weight.size} in shape {self.weight.shape}"
            )

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self._check(x.shape)
        norm = self._norm()

        def pullback(g: Array) -> Array:
            dx, by_weight = norm.gradients(x, g)
            if self.weight is not None:
                ctx.accumulate(self, "weight", by_weight)
            return dx

        return norm.apply(x), pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        return plan.add(Pointwise(norm=self._norm(), checks=[self._check]), x)

    def _norm(self) -> Norm:
        weight = np.ones(1) if self.weight is None else self.weight.astype(np.float64)
        return Norm(self.p, self.eps, self.across_spatial, weight)

    def _check(self, shape: Shape) -> None:
        self.validate()
        channels = shape[channel_axis(len(shape))]
        if self.weight is not None and self.weight.size not in (1, channels):
            raise ShapeError(
                f"{self.label}: scale has {self.weight.size} values, but the input has "
                f"{channels} channels; give 1 or {channels}"
            )

    def _describe(self, source: str) -> dict[str, Any]:
        return super()._describe(source) | {
            "p": self.p if math.isfinite(self.p) else "inf",
            "scale": None if self.weight is None else encode(self.weight.tolist()),
            "epsilon": self.eps,
            "region": "across spatial" if self.across_spatial else "within spatial",
        }
