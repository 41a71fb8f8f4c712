"""Layers that multiply and add, by constants or by learned values for each channel."""

from typing import Any

import numpy as np

from sparknorm.arrays import FLOAT_TYPES, Array, Shape
from sparknorm.collective import ALONE, Collective
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value
from sparknorm.core.fields import config, parameter, transient
from sparknorm.core.module import Module
from sparknorm.errors import ShapeError
from sparknorm.kernels.affine import Affine
from sparknorm.nn.init import Constant, initial_values
from sparknorm.plan import PlanBuilder, Pointwise, Slot, Stage


class MulConstant(Module):
    """y = constant * x.

    With `inplace`, `forward` overwrites and returns its input, and `backward` scales the gradient
    in place and restores the input. A read-only or integer array is copied instead. Within a
    container and in `predict` the layer never writes to its input, which others may still need.
    """

    constant: float = config(checks.number())
    inplace: bool = config(checks.flag, False)
    _overwritten: tuple[Array, Array | None] | None = transient()

    def __init__(self, constant: float, inplace: bool = False, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.constant = constant
        self.inplace = inplace

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return x * self.constant, lambda g: g * self.constant

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        return plan.add(Pointwise([Stage(Affine.of(scale=self.constant))]), x)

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

    power: float = config(checks.number(), 1.0)
    scale: float = config(checks.number(), 1.0)
    shift: float = config(checks.number(), 0.0)

    def __init__(
        self, power: float = 1.0, scale: float = 1.0, shift: float = 0.0, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.power = power
        self.scale = scale
        self.shift = shift

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        base = x * self.scale + self.shift

        def pullback(g: Array) -> Array:
            slope = base ** (self.power - 1) if self.power else 0
            return np.asarray(g * (self.power * self.scale) * slope)

        return base**self.power, pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        if self.power != 1:
            return super()._lower(plan, x)
        return plan.add(Pointwise([Stage(Affine.of(scale=self.scale, shift=self.shift))]), x)


class Scale(Module):
    """y = weight * x + bias, with one learned value of each for every channel on `axis`."""

    num_features: int = config(checks.integer(1))
    use_bias: bool = config(checks.flag, True)
    axis: int = config(checks.integer(), 1)
    weight: Array = parameter(lambda m: (m.num_features,))
    bias: Array | None = parameter(lambda m: (m.num_features,) if m.use_bias else None)

    def __init__(
        self,
        num_features: int,
        bias: bool = True,
        axis: int = 1,
        *,
        weight_init: Any = None,
        bias_init: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.num_features = num_features
        self.use_bias = bias
        self.axis = axis
        self.weight = initial_values(weight_init, (num_features,), Constant(1))
        self.bias = initial_values(bias_init, (num_features,), Constant(0)) if bias else None

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        y = self._step()(x)
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)

        def pullback(g: Array) -> Array:
            ctx.accumulate(self, "weight", (g * x).sum(others, dtype=np.float64))
            if self.use_bias:
                ctx.accumulate(self, "bias", g.sum(others, dtype=np.float64))
            return np.asarray(g * np.expand_dims(self.weight.astype(g.dtype), others))

        return y, pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        return plan.add(self._step(), x)

    def _step(self) -> Pointwise:
        line = Affine.of(scale=self.weight, shift=0.0 if self.bias is None else self.bias)
        return Pointwise([Stage(line, self.axis)], checks=[self._check])

    def _check(self, shape: Shape) -> None:
        if not -len(shape) <= self.axis < len(shape) or shape[self.axis] != self.num_features:
            raise ShapeError(
                f"{self.label}: expected {self.num_features} channels on axis {self.axis}, "
                f"got shape {shape}"
            )
