"""Layers that multiply and add, by constants or by learned values for each channel."""

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import FLOAT_TYPES, Array, Shape
from sparknorm.collective import ALONE, Collective
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value
from sparknorm.core.fields import (
    InitialValues,
    Size,
    config,
    initializer,
    parameter,
    size,
    transient,
)
from sparknorm.core.module import Module
from sparknorm.core.signature import Meaning
from sparknorm.errors import ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.nn.layers.sums import sums_by_channel
from sparknorm.plan import ChannelMap, Instructions, Pointwise


class MulConstant(Module):
    """y = constant * x.

    With `inplace`, `forward` overwrites and returns its input, and `backward` scales the gradient
    in place and restores the input. A read-only or integer array is copied instead. Within a
    container and in `predict` the layer never writes to its input, which others may still need.
    """

    keeps_shape = works_value_by_value = True

    constant: float = config(checks.number())
    inplace: bool = config(checks.flag, default=False)
    _overwritten: tuple[Array, Array | None] | None = transient()

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return x * self.constant, lambda g: g * self.constant

    def inference_instructions(self) -> Instructions:
        return [Pointwise([ChannelMap(Affine.of(scale=self.constant))])]

    def output_meaning(self, given: Meaning) -> Meaning:
        return given if self.constant == 1 else super().output_meaning(given)

    def forward(self, x: Value, collective: Collective = ALONE) -> Value:
        self._overwritten = None
        if not self._may_overwrite(x):
            return super().forward(x, collective)
        # Dividing cannot undo a zero.
        self._overwritten = (x, x.copy() if self.constant == 0 else None)
        x *= self.constant
        self.output = x
        self._last_call = (x, x, lambda g: g * self.constant)
        return x

    def backward(self, x: Value, grad_output: Value) -> Value:
        if self._overwritten is None:
            self.grad_input = super().backward(x, grad_output)
            return self.grad_input
        overwritten, original = self._overwritten
        g = self._gradient_like(overwritten, grad_output)
        reusable = self._may_overwrite(g) and not np.may_share_memory(g, overwritten)
        self.grad_input = np.multiply(g, self.constant, out=g if reusable else None)
        if original is None:
            overwritten /= self.constant
        else:
            overwritten[...] = original
        self._overwritten = None
        return self.grad_input

    def _may_overwrite(self, x: object) -> bool:
        return (
            self.inplace
            and type(self).apply is MulConstant.apply
            and isinstance(x, np.ndarray)
            and x.dtype in FLOAT_TYPES
            and x.flags.writeable
        )


class Power(Module):
    """y = (scale * x + shift) ** power."""

    keeps_shape = works_value_by_value = True

    power: float = config(checks.number(), default=1.0)
    scale: float = config(checks.number(), default=1.0)
    shift: float = config(checks.number(), default=0.0)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        base, engine = x * self.scale + self.shift, kernels.active()

        def pullback(g: Array) -> Array:
            slope = engine.power(base, self.power - 1) if self.power else 0
            return np.asarray(g * (self.power * self.scale) * slope)

        return engine.power(base, self.power), pullback

    def inference_instructions(self) -> Instructions:
        if self.power != 1:
            return super().inference_instructions()
        return [Pointwise([ChannelMap(Affine.of(scale=self.scale, shift=self.shift))])]


class Scale(Module):
    """y = weight * x + bias, with one learned value of each for every channel on `axis`."""

    keeps_shape = works_value_by_value = True

    num_features: Size = size(lambda m: m.axis)
    use_bias: bool = config(checks.flag, default=True, alias="bias")
    axis: int = config(checks.integer(), default=1)
    weight_init: InitialValues = initializer(default=None)
    bias_init: InitialValues = initializer(default=None)
    weight: Array = parameter(lambda m: (m.num_features,), initial=1)
    bias: Array | None = parameter(lambda m: (m.num_features,) if m.use_bias else None, initial=0)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = self._as_pointwise()(x)
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)

        def pullback(g: Array) -> Array:
            ctx.accumulate_sum(self, "weight", sums_by_channel(g * x, self.axis))
            if self.use_bias:
                ctx.accumulate_sum(self, "bias", sums_by_channel(g, self.axis))
            return np.asarray(g * np.expand_dims(self.weight.astype(g.dtype), others))

        return y, pullback

    def inference_instructions(self) -> Instructions:
        return [self._as_pointwise()]

    def _as_pointwise(self) -> Pointwise:
        affine = Affine.of(scale=self.weight, shift=0.0 if self.bias is None else self.bias)
        return Pointwise([ChannelMap(affine, self.axis)], checks=[self.check_shape])

    def check_shape(self, shape: Shape) -> None:
        if not -len(shape) <= self.axis < len(shape) or shape[self.axis] != self.num_features:
            raise ShapeError(
                f"{self.label}: expected {self.num_features} channels on axis {self.axis}, "
                f"got shape {shape}"
            )
