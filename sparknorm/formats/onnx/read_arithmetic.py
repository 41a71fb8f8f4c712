"""Element-wise arithmetic and reductions, and the normalizations that are spelt out with them."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.errors import FormatError
from sparknorm.formats.onnx.patterns import as_gelu, as_row_norm
from sparknorm.formats.onnx.read_row_norms import normalized, with_absorbed
from sparknorm.formats.onnx.read_shapes import Integers, fold_elementwise, reshaped
from sparknorm.formats.onnx.rules import reads
from sparknorm.formats.onnx.values import (
    Magnitude,
    Operand,
    Tensor,
    Trace,
    constant,
    integers,
    is_known,
    scalar,
    tensor,
)

_ONE_AXIS_LEFT = "it must leave exactly one axis of each row"


@reads("Add")
def add(trace: Trace, a: Operand, b: Operand) -> Operand:
    if is_known(a, b):
        return fold_elementwise(trace, np.add, a, b)
    a, b = (b, a) if is_known(a) else (a, b)
    if not is_known(b):
        return trace.add(nn.Add(), a, b)
    if isinstance(a, Magnitude) and a.exponent == 1 and not a.floor:
        return replace(a, eps=a.eps + scalar(b))
    return _with_constant(trace, tensor(a), constant(b), adding=True)


@reads("Sub")
def subtract(trace: Trace, a: Operand, b: Operand) -> Operand:
    if is_known(a) or is_known(b):
        return add(trace, a, negate(trace, b))
    return trace.add(nn.Add([1, -1]), a, b)


@reads("Mul")
def multiply(trace: Trace, a: Operand, b: Operand) -> Operand:
    if is_known(a, b):
        return fold_elementwise(trace, np.multiply, a, b)
    a, b = (b, a) if is_known(a) else (a, b)
    if is_known(b):
        if isinstance(tensor(a).layer, nn.Power) and constant(b).shape == () and scalar(b) == 1:
            return a  # PyTorch writes 1 / x as Reciprocal(x) * 1
        y = _with_constant(trace, tensor(a), constant(b), adding=False)
    elif norm := as_row_norm(tensor(a), tensor(b)) or as_row_norm(tensor(b), tensor(a)):
        return normalized(trace, norm)
    else:
        y = trace.add(nn.Multiply(), a, b)
    gelu = as_gelu(tensor(y))
    return trace.add(*gelu) if gelu else y


@reads("Div")
def divide(trace: Trace, a: Operand, b: Operand) -> Operand:
    if is_known(a, b):
        return fold_elementwise(trace, _quotient, a, b)
    if isinstance(b, Magnitude) and b.source is a and b.is_norm:
        return trace.add(_normalizer(b), a)
    if is_known(b):
        return multiply(trace, a, trace.fold(lambda array: 1 / array.astype(np.float64), b))
    return multiply(trace, a, trace.add(nn.Power(-1), b))


@reads("Reciprocal")
def reciprocal(trace: Trace, x: Operand) -> Operand:
    return power(trace, x, np.array(-1, np.float32))


@reads("ai.onnx.ml.Scaler")
def scaler(trace: Trace, x: Operand, *, offset: Sequence[float], scale: Sequence[float]) -> Operand:
    centered = subtract(trace, x, np.array(offset, np.float32))
    return multiply(trace, centered, np.array(scale, np.float32))


def _quotient(a: Array, b: Array) -> Array:
    """a / b, which for integers rounds towards zero as ONNX does."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


@reads("Neg")
def negate(trace: Trace, x: Operand) -> Operand:
    return trace.fold(np.negative, x) if is_known(x) else trace.add(nn.MulConstant(-1), x)


@reads("Abs")
def absolute(trace: Trace, x: Operand) -> Operand:
    return trace.fold(np.abs, x) if is_known(x) else trace.add(nn.LeakyReLU(-1), x)


@reads("Pow")
def power(trace: Trace, x: Operand, exponent: Operand) -> Operand:
    if is_known(x, exponent):
        return fold_elementwise(trace, lambda a, b: np.power(a, b).astype(a.dtype), x, exponent)
    if isinstance(x, Magnitude) and not x.floor:
        return replace(x, exponent=x.exponent * scalar(exponent))
    return trace.add(nn.Power(scalar(exponent)), x)


@reads("Sqrt")
def square_root(trace: Trace, x: Operand) -> Operand:
    return power(trace, x, np.array(0.5, np.float32))


@reads("Sum")
def total(trace: Trace, *terms: Operand) -> Operand:
    return trace.add(nn.Add(), *terms)


@reads("Max")
def maximum(trace: Trace, *terms: Operand) -> Operand:
    if len(terms) == 2 and is_known(terms[1]):
        return clip(trace, *terms)
    return trace.add(nn.Maximum(), *terms)


@reads("Clip")
def clip(
    trace: Trace, x: Operand, min: Operand | float | None = None, max: Operand | float | None = None
) -> Operand:
    low = -math.inf if min is None else scalar(min)
    high = math.inf if max is None else scalar(max)
    if isinstance(x, Magnitude) and high == math.inf:
        return replace(x, floor=low) if low > x.floor else x
    return trace.add(nn.Clip(high if low > high else low, high), x)


def _with_constant(trace: Trace, x: Tensor, values: Array, adding: bool) -> Operand:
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
    if axes and (norm := with_absorbed(x, values.ravel(), axes[0], adding)) is not None:
        return trace.add(norm, *x.sources)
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


@reads("LpNormalization")
def lp_normalization(trace: Trace, x: Operand, *, axis: int = -1, p: int = 2) -> Operand:
    return divide(trace, x, _magnitude(tensor(x), [axis], p, 1 / p))


@reads("ReduceL1", keepdims=(1,), noop_with_empty_axes=(0,))
def reduce_l1(trace: Trace, x: Operand, axes: Integers | None = None) -> Operand:
    return _magnitude(tensor(x), axes, 1)


@reads("ReduceL2", keepdims=(1,), noop_with_empty_axes=(0,))
def reduce_l2(trace: Trace, x: Operand, axes: Integers | None = None) -> Operand:
    return _magnitude(tensor(x), axes, 2, 0.5)


@reads("ReduceSum", noop_with_empty_axes=(0,))
def reduce_sum(
    trace: Trace, x: Operand, axes: Integers | None = None, keepdims: int = 1
) -> Operand:
    x, p = tensor(x), 1.0
    if not keepdims:
        if (bag := _bag(x, _axes(x, axes), "sum")) is None:
            raise FormatError("without keepdims it is supported only over a row's embeddings")
        return trace.add(bag, *x.sources)
    if isinstance(x.layer, nn.Power) and (x.layer.scale, x.layer.shift) == (1, 0):
        p, x = x.layer.power, x.sources[0]
    if _is_absolute(x):
        x = x.sources[0]
    elif p % 2:
        raise FormatError("it is supported only as the sum of |x|^p in a normalization")
    return _magnitude(x, axes, p)


@reads("ReduceMax", noop_with_empty_axes=(0,))
def reduce_max(
    trace: Trace, x: Operand, axes: Integers | None = None, keepdims: int = 1
) -> Operand:
    x = tensor(x)
    if _is_absolute(x) and keepdims:
        return _magnitude(x.sources[0], axes, math.inf)
    return _pooled(trace, nn.GlobalMaxPool(bool(keepdims)), x, axes)


@reads("ReduceMean", noop_with_empty_axes=(0,))
def reduce_mean(
    trace: Trace, x: Operand, axes: Integers | None = None, keepdims: int = 1
) -> Operand:
    x = tensor(x)
    over = _axes(x, axes)
    if not keepdims and (bag := _bag(x, over, "mean")) is not None:
        return trace.add(bag, *x.sources)
    if keepdims and len(over) != x.rank - 2:
        y = trace.add_step(
            "ReduceMean", f"{_ONE_AXIS_LEFT}, or be part of a normalization", x, over
        )
    else:
        y = _pooled(trace, nn.GlobalAvgPool(bool(keepdims)), x, over)
    y.mean_of = (x, over) if keepdims else None
    return y


def _bag(x: Tensor, axes: Shape, pooling: str) -> nn.Embedding | None:
    """An Embedding that also pools, if `x` is a list of embeddings that nothing else reads."""
    layer = x.layer
    if not isinstance(layer, nn.Embedding) or (x.rank, axes) != (3, (1,)) or x.readers > 1:
        return None
    return nn.Embedding(layer.num_embeddings, layer.dim, pooling, weight_init=layer.weight)


def _is_absolute(x: Tensor) -> bool:
    return isinstance(x.layer, nn.LeakyReLU) and x.layer.negative_slope == -1


def _axes(x: Tensor, axes: Integers | None) -> Shape:
    listed = () if axes is None else integers(axes)
    return tuple(sorted({x.axis(axis) for axis in listed or range(x.rank)}))


def _magnitude(x: Tensor, axes: Integers | None, p: float, exponent: float = 1.0) -> Magnitude:
    return Magnitude(x, _axes(x, axes), p, exponent)


def _pooled(
    trace: Trace, pool: nn.GlobalAvgPool | nn.GlobalMaxPool, x: Tensor, axes: Integers | None
) -> Tensor:
    """Pool over `axes`. The pooling layers keep axis 1, so the axis to keep is moved there."""
    over = _axes(x, axes)
    if len(over) != x.rank - 2:
        raise FormatError(_ONE_AXIS_LEFT)
    if 1 not in over:
        return trace.add(pool, x)
    order = [*(axis for axis in range(x.rank) if axis not in over), *over]
    y = trace.add(pool, trace.add(nn.Permute(order), x))
    return trace.add(nn.Permute(np.argsort(order).tolist()), y) if pool.keepdims else y
