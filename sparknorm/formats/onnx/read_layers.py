"""Operators that are one layer each."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.formats.guards import check_window
from sparknorm.formats.onnx.patterns import ERF
from sparknorm.formats.onnx.read_shapes import reshaped
from sparknorm.formats.onnx.rules import reads
from sparknorm.formats.onnx.values import Operand, Trace, constant, scalar, tensor

Pair = Sequence[int]


class _Pairs:
    """Allows an attribute with one value for height and one for width."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Sequence) and len(value) == 2


_PLANAR = _Pairs()


def _plain(kind: type[nn.Module], trace: Trace, x: Operand) -> Operand:
    return trace.add(kind(), x)


reads("Relu")(partial(_plain, nn.ReLU))
reads("Sigmoid")(partial(_plain, nn.Sigmoid))
reads("Log")(partial(_plain, nn.Log))
reads("Exp")(partial(_plain, nn.Exp))
reads("Tanh")(partial(_plain, nn.Tanh))
reads("HardSwish")(partial(_plain, nn.HardSwish))
reads("GlobalAveragePool")(partial(_plain, nn.GlobalAvgPool))
reads("GlobalMaxPool")(partial(_plain, nn.GlobalMaxPool))


@reads("Gelu")
def gelu(trace: Trace, x: Operand, *, approximate: str = "none") -> Operand:
    return trace.add(nn.GELU(approximate), x)


@reads("Erf")
def erf(trace: Trace, x: Operand) -> Operand:
    return trace.add_step(ERF, "it is supported only as part of a GELU", tensor(x))


@reads("LeakyRelu")
def leaky_relu(trace: Trace, x: Operand, *, alpha: float = 0.01) -> Operand:
    return trace.add(nn.LeakyReLU(alpha), x)


@reads("HardSigmoid")
def hard_sigmoid(trace: Trace, x: Operand, *, alpha: float = 0.2, beta: float = 0.5) -> Operand:
    return trace.add(nn.HardSigmoid(alpha, beta), x)


@reads("LRN")
def lrn(
    trace: Trace,
    x: Operand,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Operand:
    return trace.add(nn.LRN(size, alpha, beta, bias), x)


@reads("PRelu")
def prelu(trace: Trace, x: Operand, slope: Operand) -> Operand:
    slope, rank = constant(slope), tensor(x).rank
    shape = (1,) * (rank - slope.ndim) + slope.shape
    if len(shape) > rank or slope.size not in (1, *shape[1:2]):
        raise FormatError(f"it needs one slope, or one per channel on axis 1, not {slope.shape}")
    return trace.add(nn.PReLU(slope.size, weight_init=slope.ravel()), x)


def _softmax(
    kind: Callable[[int], nn.Module], trace: Trace, x: Operand, *, axis: int | None = None
) -> Operand:
    x = tensor(x)
    flattens = trace.opset < 13  # these opsets merge `axis` with all the axes after it
    axis = x.axis((1 if flattens else -1) if axis is None else axis)
    if not flattens or axis == x.rank - 1:
        return trace.add(kind(axis), x)
    y = trace.add(kind(axis), trace.add(nn.Flatten(axis), x))
    return reshaped(trace, y, lambda _, probe: x.shapes[probe])


reads("Softmax")(partial(_softmax, nn.Softmax))
reads("LogSoftmax")(partial(_softmax, nn.LogSoftmax))


@reads("Dropout")
def dropout(
    trace: Trace,
    x: Operand,
    ratio: Operand | float | None = None,
    training: Operand | None = None,
    *,
    seed: int = 0,
) -> Operand:
    if training is not None and scalar(training):
        raise FormatError("it is in training mode; export the model in evaluation mode")
    return trace.add(nn.Dropout(0.5 if ratio is None else scalar(ratio)), x)


@reads("BatchNormalization", training_mode=(0,), spatial=(1,))
def batch_normalization(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand,
    mean: Operand,
    variance: Operand,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Operand:
    layer = nn.BatchNorm(
        len(_vector(weight)),
        epsilon,
        round(1 - momentum, 7),  # ONNX weights the old value
        weight_init=_vector(weight),
        bias_init=_vector(bias),
    )
    layer.running_mean, layer.running_var = _vector(mean), _vector(variance)
    return trace.add(layer, x)


def _vector(value: Operand) -> Array:
    if constant(value).ndim != 1:
        raise FormatError(f"expected one value per channel, got shape {constant(value).shape}")
    return constant(value)


@reads("MatMul")
@reads("Gemm", transa=(0,))
def gemm(
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transb: int = 0,
) -> Operand:
    tensor(x).axis(-1)
    matrix = constant(weight) if transb else constant(weight).T
    if matrix.ndim != 2:
        raise FormatError(f"its weight must be a matrix, not of shape {constant(weight).shape}")
    outputs, inputs = matrix.shape
    if bias is not None:
        if constant(bias).shape not in ((), (1,), (1, 1), (outputs,), (1, outputs)):
            raise FormatError("its bias must be the same for every row")
        bias = np.broadcast_to(constant(bias).ravel(), outputs) * beta
    layer = nn.Linear(inputs, outputs, bias is not None, weight_init=matrix * alpha, bias_init=bias)
    return trace.add(layer, x)


def _padding(
    x: Operand, auto_pad: str, pads: Pair, kernel: Pair, strides: Pair, dilations: Pair
) -> Any:
    if tensor(x).rank != 4 or len(pads) != 4:
        raise FormatError("it supports only images of shape (N, C, H, W)")
    check_window([*pads, *kernel, *strides, *dilations])
    if auto_pad != "SAME_LOWER":
        return {"NOTSET": pads, "VALID": 0, "SAME_UPPER": "same"}[auto_pad]
    if None in tensor(x).row[1:]:
        raise FormatError("auto_pad=SAME_LOWER needs images of a fixed size")
    axes = zip(tensor(x).shapes[0][2:], kernel, strides, dilations, strict=True)
    totals = [
        max((size - 1) // stride * stride + (taps - 1) * dilation + 1 - size, 0)
        for size, taps, stride, dilation in axes
    ]
    # SAME_LOWER puts an odd pixel before the image.
    return [total - total // 2 for total in totals] + [total // 2 for total in totals]


def _convolution(
    kind: type[nn.Convolution | nn.Deconvolution],
    trace: Trace,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Pair = (1, 1),
    group: int = 1,
    output_padding: Pair = (0, 0),
    pads: Pair = (0, 0, 0, 0),
    strides: Pair = (1, 1),
) -> Operand:
    shape = constant(weight).shape
    if len(shape) != 4:
        raise FormatError("it supports only two-dimensional kernels")
    channels = shape[1] * group, shape[0]
    if kind is nn.Convolution:
        padding = _padding(x, auto_pad, pads, shape[2:], strides, dilations)
    else:
        top, left, bottom, right = _padding(x, "NOTSET", pads, shape[2:], strides, dilations)
        padding = top, left, bottom - output_padding[0], right - output_padding[1]
        if min(padding) < 0 or min(output_padding) < 0:
            raise FormatError("its output_padding must be from 0 to its pads")
        channels = channels[::-1]
    window = shape[2:], strides, padding, dilations
    biases = None if bias is None else _vector(bias)
    layer = kind(
        *channels, *window, group, bias is not None, weight_init=constant(weight), bias_init=biases
    )
    return trace.add(layer, x)


def _pool(
    kind: Callable[..., nn.Module],
    trace: Trace,
    x: Operand,
    *,
    kernel_shape: Pair,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Pair = (1, 1),
    pads: Pair = (0, 0, 0, 0),
    strides: Pair = (1, 1),
) -> Operand:
    padding = _padding(x, auto_pad, pads, kernel_shape, strides, dilations)
    layer = kind(
        kernel_shape, strides, padding, dilations, rounding="ceil" if ceil_mode else "floor"
    )
    if isinstance(layer, nn.AvgPool):
        layer.count_include_pad = bool(count_include_pad)
    return trace.add(layer, x)


reads("Conv", kernel_shape=_PLANAR)(partial(_convolution, nn.Convolution))
reads("ConvTranspose", kernel_shape=_PLANAR, auto_pad=("NOTSET", "VALID"))(
    partial(_convolution, nn.Deconvolution)
)
reads("MaxPool", kernel_shape=_PLANAR, storage_order=(0, 1))(partial(_pool, nn.MaxPool))
reads("AveragePool", kernel_shape=_PLANAR)(partial(_pool, nn.AvgPool))
