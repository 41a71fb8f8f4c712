"""The operators that normalize within each row."""

import math

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.formats.onnx.patterns import RowNorm
from sparknorm.formats.onnx.read_shapes import reshaped
from sparknorm.formats.onnx.rules import reads
from sparknorm.formats.onnx.values import Operand, Tensor, Trace, constant, tensor

Norm = nn.LayerNorm | nn.RMSNorm | nn.GroupNorm


@reads("LayerNormalization", stash_type=(1,))
def layer_normalization(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Operand:
    return normalized(trace, _from_axis(nn.LayerNorm, tensor(x), axis, epsilon), weight, bias)


@reads("RMSNormalization", stash_type=(1,))
def rms_normalization(
    trace: Trace, x: Operand, weight: Operand, *, axis: int = -1, epsilon: float = 1e-5
) -> Operand:
    return normalized(trace, _from_axis(nn.RMSNorm, tensor(x), axis, epsilon), weight)


def _from_axis(kind: type[nn.LayerNorm | nn.RMSNorm], x: Tensor, axis: int, eps: float) -> RowNorm:
    return RowNorm(kind, x, tuple(range(x.axis(axis), x.rank)), eps)


def normalized(
    trace: Trace, norm: RowNorm, weight: Operand | None = None, bias: Operand | None = None
) -> Operand:
    """Add the norm. Its layer works on the last axis, so other axes are moved there and merged."""
    kind, x, axes, eps = norm
    sizes = [x.row[axis - 1] or 0 for axis in axes]
    if 0 in sizes:
        raise FormatError("it normalizes over an axis of free size")
    layer: Norm = kind(math.prod(sizes), eps, affine=False)
    if weight is not None:
        trace.budget.spend(2 * math.prod(sizes))
        arrays = [_spread(constant(part), sizes) for part in (weight, bias) if part is not None]
        layer = with_weights(layer, *arrays)
    order = (*(axis for axis in range(x.rank) if axis not in axes), *axes)
    moves = order != tuple(range(x.rank))
    moved = trace.add(nn.Permute(order), x) if moves else x
    y: Operand = trace.add(layer, trace.add(nn.Flatten(-len(axes)), moved) if axes[1:] else moved)
    if axes[1:]:
        y = reshaped(trace, y, lambda _, probe: moved.shapes[probe])
    return trace.add(nn.Permute(np.argsort(order).tolist()), y) if moves else y


def _spread(values: Array, sizes: list[int]) -> Array:
    if math.prod(values.shape[: -len(sizes)]) != 1:
        raise FormatError(f"weights of shape {values.shape} must fit the normalized axes, {sizes}")
    return np.broadcast_to(values.reshape(values.shape[-len(sizes) :]), sizes).ravel()


def with_weights(plain: Norm, weight: Array, bias: Array | None = None) -> Norm:
    """The affine form of a norm. A bias that the model lacks stays 0 in training."""
    if isinstance(plain, nn.RMSNorm):
        return nn.RMSNorm(plain.num_features, plain.eps, weight_init=weight)
    size, eps = plain.num_features, plain.eps
    layer = (
        nn.GroupNorm(plain.groups, size, eps, weight_init=weight, bias_init=bias)
        if isinstance(plain, nn.GroupNorm)
        else nn.LayerNorm(size, eps, weight_init=weight, bias_init=bias)
    )
    return layer.set_multipliers("bias", lr_mult=0, decay_mult=0) if bias is None else layer


def with_absorbed(x: Tensor, values: Array, axis: int, adding: bool) -> Norm | None:
    """The norm that gives `x`, with `values` on `axis` as the weight or the bias that it lacks."""
    norm = x.layer
    if not isinstance(norm, Norm) or x.readers > 1 or values.size != norm.num_features:
        return None
    if axis != (1 if isinstance(norm, nn.GroupNorm) else x.rank - 1):
        return None
    if norm.weight is None:
        return None if adding else with_weights(norm, values)
    return with_weights(norm, norm.weight, values) if adding and norm.multipliers else None


@reads("GroupNormalization", stash_type=(1,))
def group_normalization(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
) -> Operand:
    channels = _channels(tensor(x))
    plain = nn.GroupNorm(num_groups, channels, epsilon, affine=False)
    repeats = channels // num_groups if trace.opset < 21 else 1  # those have a value a group
    trace.budget.spend(2 * constant(weight).size * repeats)
    arrays = (np.repeat(constant(part), repeats) for part in (weight, bias))
    return trace.add(with_weights(plain, *arrays), x)


@reads("InstanceNormalization")
def instance_normalization(
    trace: Trace, x: Operand, weight: Operand, bias: Operand, *, epsilon: float = 1e-5
) -> Operand:
    channels = _channels(tensor(x))
    plain = nn.GroupNorm(channels, channels, epsilon, affine=False)
    return trace.add(with_weights(plain, constant(weight), constant(bias)), x)


def _channels(x: Tensor) -> int:
    if (channels := x.row[x.axis(1) - 1]) is None:
        raise FormatError("its number of channels is a free size")
    return channels
