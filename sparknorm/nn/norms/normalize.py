"""Scaling vectors to unit norm."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import Converted, config, parameter
from sparknorm.core.module import Module
from sparknorm.core.records import encode
from sparknorm.errors import ShapeError
from sparknorm.kernels.norms import Norm, channel_axis
from sparknorm.plan import Instructions, Pointwise


class Normalize(Module):
    """y = scale * x / (sum(|x|^p) + eps)^(1/p), or scale * x / (max|x| + eps) for p = inf.

    The sum runs over axis 1, over a whole 1-D input, or with `across_spatial` over all but the
    batch axis. `scale` is absent, one number, or one per channel; it is learned, as `weight`.
    PyTorch divides by max(norm, eps) instead, so the two differ near zero.
    """

    keeps_shape = True

    p: float = config(checks.number(0, above=True, finite=False), default=2.0)
    eps: float = config(checks.number(0), default=1e-10)
    across_spatial: bool = config(checks.flag, default=False)
    weight: Converted[Array | None, ArrayLike | None] = parameter(default=None, alias="scale")

    def __post_init__(self) -> None:
        if (scale := self.weight) is not None:
            self.weight = None  # Or else the field would keep the float type of `scale`.
            self.weight = np.atleast_1d(scale).astype(np.float32)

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
        self.check_shape(x.shape)
        norm = self._norm()

        def pullback(g: Array) -> Array:
            dx, by_weight = norm.gradients(x, g, ctx.shard_edges(len(x)))
            if self.weight is not None:
                ctx.accumulate(self, "weight", by_weight)
            return dx

        return norm.apply(x), pullback

    def inference_instructions(self) -> Instructions:
        return [Pointwise(norm=self._norm(), checks=[self.check_shape])]

    def _norm(self) -> Norm:
        weight = np.ones(1) if self.weight is None else self.weight.astype(np.float64)
        return Norm(self.p, self.eps, self.across_spatial, weight)

    def check_shape(self, shape: Shape) -> None:
        self.validate()
        channels = shape[channel_axis(len(shape))]
        if self.weight is not None and self.weight.size not in (1, channels):
            raise ShapeError(
                f"{self.label}: scale has {self.weight.size} values, but the input has "
                f"{channels} channels; give 1 or {channels}"
            )

    def further_description(self) -> dict[str, Any]:
        return {
            "p": self.p if math.isfinite(self.p) else "inf",
            "scale": None if self.weight is None else encode(self.weight.tolist()),
            "epsilon": self.eps,
            "region": "across spatial" if self.across_spatial else "within spatial",
        }
