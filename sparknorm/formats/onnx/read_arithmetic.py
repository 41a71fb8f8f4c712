"""Element-wise arithmetic and reductions, and the normalizations that are spelt out with them."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.errors import FormatError
from sparknorm.formats.onnx.operators import operator
from sparknorm.formats.onnx.read_shapes import Integers, fold_elementwise, reshaped
from sparknorm.formats.onnx.values import (
    Magnitude,
    Tensor,
    Trace,
    Value,
    constant,
    integers,
    is_known,
    scalar,
    tensor,
)


@operator("Add")
def add(trace: Trace, a: Value, b: Value) -> Value:
    if is_known(a, b):
        return fold_elementwise(trace, np.add, a, b)
    a, b = (b, a) if is_known(a) else (a, b)
    if not is_known(b):
        return trace.add(nn.Add(), a, b)
    if isinstance(a, Magnitude) and a.exponent == 1 and not a.floor:
        return replace(a, eps=a.eps + scalar(b))
    return _with_constant(trace, tensor(a), constant(b), adding=True)


@operator("Sub")
def subtract(trace: Trace, a: Value, b: Value) -> Value:
    if is_known(a) or is_known(b):
        return add(trace, a, negate(trace, b))
    return trace.add(nn.Add([1, -1]), a, b)


@operator("Mul")
def multiply(trace: Trace, a: Value, b: Value) -> Value:
    if is_known(a, b):
        return fold_elementwise(trace, np.multiply, a, b)
    a, b = (b, a) if is_known(a) else (a, b)
    if is_known(b):
        return _with_constant(trace, tensor(a), constant(b), adding=False)
    return trace.add(nn.Multiply(), a, b)


@operator("Div")
def divide(trace: Trace, a: Value, b: Value) -> Value:
    if is_known(a, b):
        return fold_elementwise(trace, _quotient, a, b)
    if isinstance(b, Magnitude) and b.source is a and b.is_norm:
        return trace.add(_normalizer(b), a)
    if is_known(b):
        return multiply(trace, a, trace.fold(lambda array: 1 / array.astype(np.float64), b))
    return multiply(trace, a, trace.add(nn.Power(-1), b))


def _quotient(a: Array, b: Array) -> Array:
    """ONNX divides integers towards zero."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


@operator("Neg")
def negate(trace: Trace, x: Value) -> Value:
    return trace.fold(np.negative, x) if is_known(x) else trace.add(nn.MulConstant(-1), x)


@operator("Abs")
def absolute(trace: Trace, x: Value) -> Value:
    return trace.fold(np.abs, x) if is_known(x) else trace.add(nn.LeakyReLU(-1), x)


@operator("Pow")
def power(trace: Trace, x: Value, exponent: Value) -> Value:
    if is_known(x, exponent):
        return fold_elementwise(trace, lambda a, b: np.power(a, b).astype(a.dtype), x, exponent)
    if isinstance(x, Magnitude) and not x.floor:
        return replace(x, exponent=x.exponent * scalar(exponent))
    return trace.add(nn.Power(scalar(exponent)), x)


@operator("Sqrt")
def square_root(trace: Trace, x: Value) -> Value:
    return power(trace, x, np.array(0.5, np.float32))


@operator("Sum")
def total(trace: Trace, *terms: Value) -> Value:
    return trace.add(nn.Add(), *terms)


@operator("Max")
def maximum(trace: Trace, *terms: Value) -> Value:
    if len(terms) == 2 and is_known(terms[1]):
        return clip(trace, *terms)
    return trace.add(nn.Maximum(), *terms)


@operator("Clip")
def clip(
    trace: Trace, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    low = -math.inf if min is None else scalar(min)
    high = math.inf if max is None else scalar(max)
    if isinstance(x, Magnitude) and high == math.inf:
        return replace(x, floor=low) if low > x.floor else x
    return trace.add(nn.Clip(high if low > high else low, high), x)


def _with_constant(trace: Trace, x: Tensor, values: Array, adding: bool) -> Value:
    """x + values, or x * values."""
    shape = (1,) * (x.rank - values.ndim) + values.shape
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(shape) > x.rank or any(axis == 0 or shape[axis] != x.row[axis - 1] for axis in axes):
        raise FormatError(f"a constant of shape {values.shape} must fit within one row, {x.row}")
    if len(axes) > 1:
        if None in x.row:
            raise FormatError(f"a constant of shape {values.shape} needs rows of a fixed size")
        trace.budget.spend(math.prod(x.shapes[0][1:]))
        spread = np.broadcast_to(values.reshape(shape)[0], x.shapes[0][1:]).ravel()
        flat = _with_constant(trace, trace.add(nn.Flatten(), x), spread, adding)
        return reshaped(trace, flat, lambda _, probe: x.shapes[probe])
    if adding and _awaits_bias(x, axes, values.size):
        assert isinstance(x.layer, nn.Linear | nn.Scale)
        biased = x.layer.clone()
        biased.use_bias, biased.bias = True, values.astype(np.float32).ravel()
        return trace.add(biased, *x.sources)
    if not axes:
        number = scalar(values)
        return trace.add(nn.Power(shift=number) if adding else nn.MulConstant(number), x)
    if not adding:
        return trace.add(nn.Scale(values.size, False, axes[0], weight_init=values.ravel()), x)
    shift = nn.Scale(values.size, True, axes[0], bias_init=values.ravel())
    return trace.add(shift.set_multipliers("weight", lr_mult=0, decay_mult=0), x)


def _awaits_bias(x: Tensor, axes: Sequence[int], size: int) -> bool:
    """Whether an Add is the bias of the layer before it, as after MatMul."""
    if not isinstance(x.layer, nn.Linear | nn.Scale) or x.layer.use_bias or x.readers > 1:
        return False
    axis = x.rank - 1 if isinstance(x.layer, nn.Linear) else x.layer.axis
    return size == len(x.layer.weight) and set(axes) <= {axis}


def _normalizer(norm: Magnitude) -> nn.Module:
    floor = 0.0 if norm.floor <= sys.float_info.min else norm.floor  # that only guards 0 / 0
    across_spatial = len(norm.axes) > 1 and len(norm.axes) == norm.source.rank - 1
    if not floor and (across_spatial or norm.axes == (1,)):
        return nn.Normalize(norm.p, norm.eps, across_spatial)
    if norm.eps or len(norm.axes) > 1:
        raise FormatError(f"this form of normalization over axes {norm.axes} is not supported")
    return nn.ClampedNormalize(norm.p, floor, norm.axes[0])


@operator("LpNormalization")
def lp_normalization(trace: Trace, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    return divide(trace, x, _magnitude(tensor(x), [axis], p, 1 / p))


@operator("ReduceL1", keepdims=(1,), noop_with_empty_axes=(0,))
def reduce_l1(trace: Trace, x: Value, axes: Integers | None = None) -> Value:
    return _magnitude(tensor(x), axes, 1)


@operator("ReduceL2", keepdims=(1,), noop_with_empty_axes=(0,))
def reduce_l2(trace: Trace, x: Value, axes: Integers | None = None) -> Value:
    return _magnitude(tensor(x), axes, 2, 0.5)


@operator("ReduceSum", keepdims=(1,), noop_with_empty_axes=(0,))
def reduce_sum(trace: Trace, x: Value, axes: Integers | None = None) -> Value:
    x, p = tensor(x), 1.0
    if isinstance(x.layer, nn.Power) and (x.layer.scale, x.layer.shift) == (1, 0):
        p, x = x.layer.power, x.sources[0]
    if _is_absolute(x):
        x = x.sources[0]
    elif p % 2:
        raise FormatError("it is supported only as the sum of |x|^p in a normalization")
    return _magnitude(x, axes, p)


@operator("ReduceMax", noop_with_empty_axes=(0,))
def reduce_max(trace: Trace, x: Value, axes: Integers | None = None, keepdims: int = 1) -> Value:
    x = tensor(x)
    if _is_absolute(x) and keepdims:
        return _magnitude(x.sources[0], axes, math.inf)
    return _pooled(trace, nn.GlobalMaxPool(bool(keepdims)), x, axes)


@operator("ReduceMean", noop_with_empty_axes=(0,))
def reduce_mean(trace: Trace, x: Value, axes: Integers | None = None, keepdims: int = 1) -> Value:
    return _pooled(trace, nn.GlobalAvgPool(bool(keepdims)), tensor(x), axes)


def _is_absolute(x: Tensor) -> bool:
    return isinstance(x.layer, nn.LeakyReLU) and x.layer.negative_slope == -1


def _axes(x: Tensor, axes: Integers | None) -> Shape:
    listed = () if axes is None else integers(axes)
    return tuple(sorted({x.axis(axis) for axis in listed or range(x.rank)}))


def _magnitude(x: Tensor, axes: Integers | None, p: float, exponent: float = 1.0) -> Magnitude:
    return Magnitude(x, _axes(x, axes), p, exponent)


def _pooled(trace: Trace, pool: nn.Module, x: Tensor, axes: Integers | None) -> Tensor:
    if _axes(x, axes) != tuple(range(2, x.rank)):
        raise FormatError("it is supported only over all the axes after the channels")
    return trace.add(pool, x)
