"""The ONNX nodes of each layer. A rule gives the name of its output, or a list of them."""

import math
import sys
from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.core.layer import Layer
from sparknorm.core.plus import Plus
from sparknorm.core.signature import INTEGER
from sparknorm.errors import FormatError
from sparknorm.formats.onnx.builder import Builder, Wire
from sparknorm.formats.onnx.rules import writes
from sparknorm.kernels.norms import channel_axis
from sparknorm.nn.layers.sliding import Sliding

# Runtimes fold batch norm into x * a + b, which cancels badly for a mean of this many deviations.
_FAR_MEAN = 100


def _one_node(kind: type[Layer], operator: str, **fields: str) -> None:
    """Export `kind` as a single node. `fields` names the layer's field for each attribute."""

    @writes(kind)
    def write(out: Builder, layer: Layer, *inputs: Wire) -> str:
        attributes = {key: getattr(layer, field) for key, field in fields.items()}
        return out.node(operator, *inputs, **attributes)


_one_node(nn.Identity, "Identity")
_one_node(nn.ReLU, "Relu")
_one_node(nn.LeakyReLU, "LeakyRelu", alpha="negative_slope")
_one_node(nn.Exp, "Exp")
_one_node(nn.Sigmoid, "Sigmoid")
_one_node(nn.HardSigmoid, "HardSigmoid", alpha="alpha", beta="beta")
_one_node(nn.HardSwish, "HardSwish")
_one_node(nn.Log, "Log")
_one_node(nn.Tanh, "Tanh")
_one_node(nn.Softmax, "Softmax", axis="axis")
_one_node(nn.LogSoftmax, "LogSoftmax", axis="axis")
_one_node(Plus, "Add")
_one_node(nn.Maximum, "Max")
_one_node(nn.Concat, "Concat", axis="axis")


def _along(values: Array, axis: int, x: Wire) -> Array:
    """`values`, reshaped to broadcast along one axis of x."""
    return values.reshape(-1, *[1] * (x.rank - 1 - axis % x.rank))


def _times(out: Builder, x: str, factor: float) -> str:
    return x if factor == 1 else out.node("Mul", x, out.constant("factor", factor))


@writes(nn.MulConstant)
def _mul_constant(out: Builder, layer: nn.MulConstant, x: Wire) -> str:
    return _times(out, x.name, layer.constant)


@writes(nn.Power)
def _power(out: Builder, layer: nn.Power, x: Wire) -> str:
    y = _times(out, x.name, layer.scale)
    if layer.shift:
        y = out.node("Add", y, out.constant("shift", layer.shift))
    return y if layer.power == 1 else out.node("Pow", y, out.constant("power", layer.power))


@writes(nn.Scale)
def _scale(out: Builder, layer: nn.Scale, x: Wire) -> str:
    y = out.node("Mul", x, out.constant("weight", _along(layer.weight, layer.axis, x)))
    if layer.bias is None:
        return y
    return out.node("Add", y, out.constant("bias", _along(layer.bias, layer.axis, x)))


@writes(nn.PReLU)
def _prelu(out: Builder, layer: nn.PReLU, x: Wire) -> str:
    slope = _along(layer.weight, channel_axis(x.rank), x)
    return out.node("PRelu", x, out.constant("weight", slope))


@writes(nn.Clip)
def _clip(out: Builder, layer: nn.Clip, x: Wire) -> str:
    return out.node("Clip", x, out.constant("low", layer.low), out.constant("high", layer.high))


@writes(nn.Dropout)
def _dropout(out: Builder, layer: nn.Dropout, x: Wire) -> str:
    return out.node("Dropout", x, out.constant("ratio", layer.p))


@writes(nn.Flatten, nn.Reshape)
def _reshape(out: Builder, layer: Layer, x: Wire) -> str:
    return _reshaped(out, x.name)


def _reshaped(out: Builder, x: str) -> str:
    return out.node(
        "Reshape", x, out.integers("shape", (size or -1 for size in out.output_shapes[0]))
    )


@writes(nn.Permute)
def _permute(out: Builder, layer: nn.Permute, x: Wire) -> str:
    rest = [axis for axis in range(x.rank) if axis not in layer.order]
    return out.node("Transpose", x, perm=[*layer.order, *rest])


def _cut(out: Builder, x: str, axes: Iterable[int], starts: Array, sizes: Array) -> str:
    bounds = {"starts": starts, "ends": starts + sizes, "axes": axes}
    return out.node("Slice", x, *(out.integers(role, values) for role, values in bounds.items()))


@writes(nn.Slice)
def _slice(out: Builder, layer: nn.Slice, x: Wire) -> list[str]:
    sizes = np.array([[shape[layer.axis]] for shape in out.output_shapes])
    starts = sizes.cumsum(axis=0) - sizes
    return [_cut(out, x.name, [layer.axis], *part) for part in zip(starts, sizes, strict=True)]


@writes(nn.Crop)
def _crop(out: Builder, layer: nn.Crop, x: Wire, reference: Wire) -> str:
    sizes = np.array(reference.shape[layer.axis :])
    starts = np.broadcast_to(layer.offset, sizes.shape)
    return _cut(out, x.name, range(x.rank)[layer.axis :], starts, sizes)


@writes(nn.PriorBox)
def _prior_box(out: Builder, layer: nn.PriorBox, *inputs: Wire) -> str:
    """The boxes are a constant. A column of ones, as x^0, repeats it for each row."""
    boxes = layer.predict(tuple(np.zeros((1, *x.shape[1:]), np.float32) for x in inputs))
    first = _cut(out, out.node("Flatten", inputs[0].name), [1], np.array([0]), np.array([1]))
    ones = out.node("Pow", first, out.constant("zero", 0))
    return _reshaped(out, out.node("MatMul", ones, out.constant("boxes", boxes.reshape(1, -1))))


@writes(nn.Add)
def _add(out: Builder, layer: nn.Add, *inputs: Wire) -> str:
    factors = layer.coefficients or (1.0,) * len(inputs)
    terms = [_times(out, x.name, factor) for x, factor in zip(inputs, factors, strict=True)]
    return reduce(partial(out.node, "Add"), terms)


@writes(nn.Multiply)
def _multiply(out: Builder, layer: nn.Multiply, *inputs: Wire) -> str:
    return reduce(partial(out.node, "Mul"), [x.name for x in inputs])


def _bias(out: Builder, bias: Array | None) -> list[str]:
    return [] if bias is None else [out.constant("bias", bias)]


@writes(nn.Linear)
def _linear(out: Builder, layer: nn.Linear, x: Wire) -> str:
    if x.rank == 2:
        weight = out.constant("weight", layer.weight)
        return out.node("Gemm", x, weight, *_bias(out, layer.bias), transB=1)
    y = out.node("MatMul", x, out.constant("weight", layer.weight.T))
    return reduce(partial(out.node, "Add"), _bias(out, layer.bias), y)


def _columns(out: Builder, x: Wire, start: int, count: int) -> str:
    return _cut(out, x.name, [1], np.array([start]), np.array([count]))


@writes(nn.EnsembleLinear)
def _ensemble_linear(out: Builder, layer: nn.EnsembleLinear, x: Wire) -> str:
    """A product for each member, of its own features and the shared ones."""
    shared = [_columns(out, x, sum(layer.own), layer.shared)] if layer.shared else []
    members = []
    for member, count in enumerate(layer.own):
        start = sum(layer.own[:member])
        outputs = slice(member * layer.out_features, (member + 1) * layer.out_features)
        parts = [_columns(out, x, start, count), *shared] if count else shared
        weight = layer.weight[start : start + count]
        if layer.shared_weight is not None:
            weight = np.vstack([weight, layer.shared_weight[:, outputs]])
        if not parts:  # A member that reads nothing gives its bias.
            parts, weight = [_columns(out, x, 0, 1)], np.zeros((1, layer.out_features))
        read = out.node("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        bias = _bias(out, None if layer.bias is None else layer.bias[outputs])
        members.append(out.node("Gemm", read, out.constant("weight", weight), *bias))
    return out.node("Concat", *members, axis=1)


@writes(nn.EnsembleMean)
def _ensemble_mean(out: Builder, layer: nn.EnsembleMean, x: Wire) -> str:
    count = layer.outputs(x.shape)
    terms = [
        _times(out, _columns(out, x, member * count, count), weight)
        for member, weight in enumerate(layer.weights)
    ]
    return reduce(partial(out.node, "Add"), terms)


@writes(nn.BatchNorm)
def _batch_norm(out: Builder, layer: nn.BatchNorm, x: Wire) -> str:
    y, axis, mean = x.name, layer.channel_axis % x.rank, layer.running_mean
    # Here a constant channel with eps 0 gives its bias; in ONNX it would give NaN.
    varies = layer.running_var + layer.eps != 0
    weight = (1 if layer.weight is None else layer.weight) * varies
    variance = np.where(varies, layer.running_var, 1)
    if (mean**2 > _FAR_MEAN**2 * (variance + layer.eps)).any():
        center = mean.astype(np.float32)
        y, mean = out.node("Sub", y, out.constant("center", _along(center, axis, x))), mean - center
    order = np.insert(np.delete(np.arange(x.rank), axis), 1, axis)
    if axis != 1:
        y = out.node("Transpose", y, perm=order.tolist())
    y = out.node(
        "BatchNormalization",
        y,
        out.constant("weight", weight),
        out.constant("bias", np.zeros_like(mean) if layer.bias is None else layer.bias),
        out.constant("running_mean", mean),
        out.constant("running_var", variance),
        epsilon=layer.eps,
        momentum=1 - layer.momentum,
    )
    if axis != 1:
        y = out.node("Transpose", y, perm=np.argsort(order).tolist())
    return out.node("Relu", y) if layer.fuse_relu else y


@writes(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
def _row_norm(out: Builder, layer: nn.LayerNorm | nn.RMSNorm | nn.GroupNorm, x: Wire) -> str:
    ones = np.ones(layer.num_features)
    weight = out.constant("weight", ones if layer.weight is None else layer.weight)
    if isinstance(layer, nn.RMSNorm):
        out.require_opset(23)
        return out.node("RMSNormalization", x, weight, epsilon=layer.eps)
    bias = out.constant("bias", 0 * ones if layer.bias is None else layer.bias)
    if isinstance(layer, nn.LayerNorm):
        return out.node("LayerNormalization", x, weight, bias, epsilon=layer.eps)
    out.require_opset(21)
    return out.node(
        "GroupNormalization", x, weight, bias, num_groups=layer.groups, epsilon=layer.eps
    )


@writes(nn.GELU)
def _gelu(out: Builder, layer: nn.GELU, x: Wire) -> str:
    out.require_opset(20)
    return out.node("Gelu", x, approximate=layer.approximate)


@writes(nn.Embedding)
def _embedding(out: Builder, layer: nn.Embedding, x: Wire) -> str:
    ids = x.name if x.type.kind == INTEGER else out.node("Cast", x, to=TensorProto.INT64)
    y = out.node("Gather", out.constant("weight", layer.weight), ids)
    if layer.pooling is None or x.rank == 1:
        return y
    reduction = "ReduceSum" if layer.pooling == "sum" else "ReduceMean"
    return out.node(reduction, y, out.integers("axes", [1]), keepdims=0)


@writes(nn.Normalize)
def _normalize(out: Builder, layer: nn.Normalize, x: Wire) -> str:
    axis = channel_axis(x.rank)
    axes = tuple(range(axis, x.rank)) if layer.across_spatial else (axis,)
    y = _divided_by_norm(out, x.name, axes, layer.p, eps=layer.eps)
    if layer.weight is None:
        return y
    return out.node("Mul", y, out.constant("weight", _along(layer.weight, axis, x)))


@writes(nn.ClampedNormalize)
def _clamped_normalize(out: Builder, layer: nn.ClampedNormalize, x: Wire) -> str:
    return _divided_by_norm(out, x.name, (layer.axis,), layer.p, floor=layer.eps)


def _divided_by_norm(
    out: Builder, x: str, axes: Shape, p: float, eps: float = 0.0, floor: float = 0.0
) -> str:
    # Other powers overflow float32 on ordinary values, and without an eps small values underflow.
    wide = p not in (1, 2, math.inf) or (eps < 1e-30 and floor < 1e-15)
    number = partial(out.constant, dtype=np.float64 if wide else np.float32)
    if wide:
        x = out.node("Cast", x, to=TensorProto.DOUBLE)
    has_root = p not in (1, math.inf)
    norm = out.node("Abs", x)
    if has_root:
        norm = out.node("Pow", norm, number("p", p))
    norm = out.node("ReduceMax" if p == math.inf else "ReduceSum", norm, out.integers("axes", axes))
    if eps:
        norm = out.node("Add", norm, number("eps", eps))
    if has_root:
        norm = out.node("Pow", norm, number("root", 1 / p))
    if not eps:
        norm = out.node("Max", norm, number("floor", floor or sys.float_info.min))
    y = out.node("Div", x, norm)
    return out.node("Cast", y, to=TensorProto.FLOAT) if wide else y


@writes(nn.LRN)
def _lrn(out: Builder, layer: nn.LRN, x: Wire) -> str:
    if x.rank != 4 or min(layer.alpha, layer.beta) <= 0:
        raise FormatError(f"{layer.label}: ONNX needs images, and alpha and beta above 0")
    if not layer.within_channel:
        constants = {"alpha": layer.alpha, "beta": layer.beta, "bias": layer.k}
        return out.node("LRN", x, size=layer.size, **constants)
    window = {"kernel_shape": [layer.size] * 2, "pads": [layer.size // 2] * 4}
    mean = out.node("AveragePool", out.node("Mul", x, x), count_include_pad=1, **window)
    base = out.node("Add", _times(out, mean, layer.alpha), out.constant("k", layer.k))
    return out.node("Mul", x, out.node("Pow", base, out.constant("power", -layer.beta)))


@writes(nn.GlobalAvgPool, nn.GlobalMaxPool)
def _global_pool(out: Builder, layer: nn.GlobalAvgPool | nn.GlobalMaxPool, x: Wire) -> str:
    operator = "GlobalMaxPool" if isinstance(layer, nn.GlobalMaxPool) else "GlobalAveragePool"
    y = out.node(operator, x.name)
    return y if layer.keepdims else _reshaped(out, y)


def _window(layer: Sliding) -> dict[str, Any]:
    return {"kernel_shape": layer.kernel_size, "strides": layer.stride, "dilations": layer.dilation}


def _pads(layer: Sliding, x: Wire) -> Array:
    """The padding as [[top, left], [bottom, right]]."""
    return np.array([layer.pads(axis, size) for axis, size in enumerate(x.shape[2:])]).T


@writes(nn.Convolution, nn.Deconvolution)
def _convolution(out: Builder, layer: nn.Convolution | nn.Deconvolution, x: Wire) -> str:
    return out.node(
        "Conv" if isinstance(layer, nn.Convolution) else "ConvTranspose",
        x.name,
        out.constant("weight", layer.weight),
        *_bias(out, layer.bias),
        group=layer.groups,
        pads=_pads(layer, x).ravel().tolist(),
        **_window(layer),
    )


@writes(nn.MaxPool, nn.AvgPool)
def _pool(out: Builder, layer: nn.MaxPool | nn.AvgPool, x: Wire) -> str:
    """Runtimes disagree on `ceil_mode`, so the padding that it implies is written out."""
    y, pads, size = x.name, _pads(layer, x), np.array(x.shape[2:])
    wanted, stride = np.array(out.output_shapes[0][2:]), np.array(layer.stride)
    extent = np.array([layer.extent(0), layer.extent(1)])
    counts_padding = isinstance(layer, nn.AvgPool) and layer.count_include_pad
    reach = (wanted - 1) * stride + extent - size - pads[0]
    pads[1] = np.minimum(pads[1], np.maximum(reach + stride - 1, 0))
    if counts_padding and ((reach > pads[1]).any() or (pads >= layer.kernel_size).any()):
        y, size = _zero_padded(out, y, pads), size + pads.sum(axis=0)
        pads, counts_padding = np.zeros_like(pads), False
    # Windows that start beyond the image give 0.
    filled = np.minimum(wanted, -((size + pads[0]) // -stride))
    reach = (filled - 1) * stride + extent - size - pads[0]
    pads[1] = np.maximum(np.clip(pads[1], reach, reach + stride - 1), 0)
    if (pads >= layer.kernel_size).any() or (size < layer.dilation).any():
        raise FormatError(f"{layer.label}: ONNX needs less padding than the kernel's size")
    attributes = {"pads": pads.ravel().tolist(), **_window(layer)}
    if isinstance(layer, nn.MaxPool):
        y = out.node("MaxPool", y, **attributes)
    else:
        y = out.node("AveragePool", y, count_include_pad=int(counts_padding), **attributes)
    return _zero_padded(out, y, np.array([(0, 0), wanted - filled]))


def _zero_padded(out: Builder, x: str, pads: Array) -> str:
    if not pads.any():
        return x
    return out.node("Pad", x, out.integers("pads", np.pad(pads, ((0, 0), (2, 0))).flat))
