"""The fully connected layer."""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import config, parameter
from sparknorm.core.module import Module
from sparknorm.errors import ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.nn.init import fan_in_uniform, initial_values
from sparknorm.plan import PlanBuilder, Pointwise, Slot, Stage


class Linear(Module):
    """y = x @ weight.T + bias over the last axis. `weight` is (out_features, in_features)."""

    in_features: int = config(checks.integer(1))
    out_features: int = config(checks.integer(1))
    use_bias: bool = config(checks.flag, True)
    weight: Array = parameter(lambda m: (m.out_features, m.in_features))
    bias: Array | None = parameter(lambda m: (m.out_features,) if m.use_bias else None)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        weight_init: Any = None,
        bias_init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = bias
        default = fan_in_uniform(in_features)
        self.weight = initial_values(weight_init, (out_features, in_features), default)
        self.bias = initial_values(bias_init, (out_features,), default) if bias else None

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = self._multiply(x)
        if self.bias is not None:
            y += self.bias

        def pullback(g: Array) -> Value:
            g = g.reshape(-1, self.out_features)
            if not self.frozen:
                ctx.accumulate_product(self, "weight", g.T, x.reshape(-1, self.in_features))
                if self.use_bias:
                    ctx.accumulate(self, "bias", np.ones(len(g), g.dtype) @ g)
            if not ctx.wants_gradient(x):
                return unread_gradient(x)
            return np.asarray(g @ self.weight.astype(g.dtype, copy=False)).reshape(x.shape)

        return y, pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        y = plan.add(self._multiply, x)
        if self.bias is None:
            return y
        return plan.add(Pointwise([Stage(Affine.of(shift=self.bias), -1)]), y)

    def _multiply(self, x: Array) -> Array:
        if x.shape[-1] != self.in_features:
            raise ShapeError(
                f"{self.label}: expected {self.in_features} features on the last axis, "
                f"got {x.shape[-1]} in shape {x.shape}"
            )
        y = x.reshape(-1, self.in_features) @ self.weight.astype(x.dtype, copy=False).T
        return np.asarray(y).reshape(*x.shape[:-1], self.out_features)
