"""The fully connected layer."""

from functools import cache
from typing import Any

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import InitialValues, Size, config, initializer, parameter, size
from sparknorm.core.initializers import Initializer, fan_in_uniform
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.plan import ChannelMap, Instructions, Pointwise


def _by_fan_in(layer: "Linear") -> Initializer:
    return fan_in_uniform(layer.in_features)


class Linear(Module):
    """y = x @ weight.T + bias over the last axis. `weight` is (out_features, in_features)."""

    in_features: Size = size(-1)
    out_features: int = config(checks.integer(1))
    use_bias: bool = config(checks.flag, default=True, alias="bias")
    weight_init: InitialValues = initializer(default=None)
    bias_init: InitialValues = initializer(default=None)
    weight: Array = parameter(lambda m: (m.out_features, m.in_features), initial=_by_fan_in)
    bias: Array | None = parameter(
        lambda m: (m.out_features,) if m.use_bias else None, initial=_by_fan_in
    )

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = self._multiply(x, ctx.prepared(self, lambda: self._panels(x.dtype)))
        if self.bias is not None:
            y += self.bias

        def pullback(g: Array) -> Value:
            g = np.ascontiguousarray(g).reshape(-1, self.out_features)
            ctx.accumulate_product(self, "weight", g.T, x.reshape(-1, self.in_features))
            if self.use_bias:
                ctx.accumulate_sum(self, "bias", g)
            if not ctx.wants_gradient(x):
                return unread_gradient(x)
            weight = self.weight.astype(g.dtype, copy=False)
            return kernels.active().linear_input_gradient(g, weight).reshape(x.shape)

        return y, pullback

    def inference_instructions(self) -> Instructions:
        panels = cache(lambda dtype, engine: self._panels(dtype))

        def multiply(x: Array) -> Array:
            return self._multiply(x, panels(x.dtype, kernels.active()))

        if self.bias is None:
            return [multiply]
        return [multiply, Pointwise([ChannelMap(Affine.of(shift=self.bias), -1)])]

    def output_type(self, x: TensorType) -> TensorType:
        return x.reshaped(self._output_shape(x.batch_shape))

    def _output_shape(self, shape: Shape) -> Shape:
        if shape[-1] != self.in_features:
            raise ShapeError(
                f"{self.label}: expected {self.in_features} features on the last axis, "
                f"got {shape[-1]} in shape {shape}"
            )
        return (*shape[:-1], self.out_features)

    def _panels(self, dtype: np.dtype[Any]) -> Any:
        """The weights in the layout that the engine's product reads."""
        return kernels.active().pack_weights(self.weight.astype(dtype, copy=False))

    def _multiply(self, x: Array, panels: Any) -> Array:
        shape = self._output_shape(x.shape)
        rows = np.ascontiguousarray(x).reshape(-1, self.in_features)
        return kernels.active().linear(rows, panels).reshape(shape)
