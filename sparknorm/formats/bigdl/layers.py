"""Our layer for each of BigDL's. Its dimensions start at 1, and its kernels give width first."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.formats.bigdl.saved import SavedModule
from sparknorm.formats.guards import check_window

_NHWC = 1
_MAX_AXES = 32


def _is_channels_last(saved: SavedModule) -> bool:
    return _NHWC in (saved.attributes.get("format"), saved.attributes.get("dataFormat"))


def _in_saved_format(saved: SavedModule, layer: nn.Module) -> nn.Module:
    if not _is_channels_last(saved):
        return layer
    return nn.Sequential(nn.Permute((0, 3, 1, 2)), layer, nn.Permute((0, 2, 3, 1)))


def _pair(saved: SavedModule, prefix: str) -> tuple[int, int]:
    pair = saved[f"{prefix}H"], saved[f"{prefix}W"]
    check_window(pair)
    return pair


def _padding(saved: SavedModule) -> tuple[int, int] | str:
    return "same" if _pair(saved, "pad") == (-1, -1) else _pair(saved, "pad")


def _linear(saved: SavedModule) -> nn.Module:
    weight, bias = saved.weight_and_bias(saved["withBias"])
    outputs, inputs = weight.shape
    return nn.Linear(inputs, outputs, bias is not None, weight_init=weight, bias_init=bias)


def _batch_norm(saved: SavedModule) -> nn.Module:
    mean = saved.array("runningMean")
    weight, bias = saved.weight_and_bias() if saved["affine"] else (None, None)
    layer = nn.BatchNorm(
        mean.size,
        saved["eps"],
        saved["momentum"],
        saved["affine"],
        channel_axis=-1 if _is_channels_last(saved) else 1,
        weight_init=weight,
        bias_init=bias,
    )
    layer.running_mean, layer.running_var = mean, saved.array("runningVar")
    return layer


def _filtering(
    kind: Callable[..., nn.Module],
    channels: Sequence[int],
    weight: Array,
    bias: Array | None,
    **window: Any,
) -> nn.Module:
    """A convolution or its transpose. BigDL's axis of groups is merged into the next."""
    weight = weight.reshape(-1, *weight.shape[-3:])
    return kind(
        *channels,
        weight.shape[2:],
        bias=bias is not None,
        weight_init=weight,
        bias_init=bias,
        **window,
    )


def _convolution(saved: SavedModule) -> nn.Module:
    weight, bias = saved.weight_and_bias(saved.attributes.get("withBias", True))
    if _is_channels_last(saved):
        weight = weight.transpose(0, 4, 3, 1, 2)
    channels = saved["nInputPlane"], saved["nOutputPlane"]
    window = {
        "stride": _pair(saved, "stride"),
        "padding": _padding(saved),
        "groups": saved["nGroup"],
    }
    return _in_saved_format(saved, _filtering(nn.Convolution, channels, weight, bias, **window))


def _dilated_convolution(saved: SavedModule) -> nn.Module:
    return _filtering(
        nn.Convolution,
        (saved["nInputPlane"], saved["nOutputPlane"]),
        *saved.weight_and_bias(),
        stride=_pair(saved, "d"),
        padding=_padding(saved),
        dilation=_pair(saved, "dilation"),
    )


def _full_convolution(saved: SavedModule) -> nn.Module:
    inputs, outputs, *window, groups = saved["intParams"]
    check_window(window)
    stride_w, stride_h, pad_w, pad_h, extra_w, extra_h = window[2:]
    if not (0 <= extra_w <= pad_w and 0 <= extra_h <= pad_h):
        raise FormatError("adjW and adjH are supported up to padW and padH")
    return _filtering(
        nn.Deconvolution,
        (inputs, outputs),
        *saved.weight_and_bias(not saved["noBias"]),
        stride=(stride_h, stride_w),
        padding=(pad_h, pad_w, pad_h - extra_h, pad_w - extra_w),
        groups=groups,
    )


def _pooling(saved: SavedModule, ceil: bool) -> dict[str, Any]:
    padding = _padding(saved)
    return {
        "kernel_size": _pair(saved, "k"),
        "stride": _pair(saved, "d"),
        "padding": padding,
        "rounding": "caffe" if ceil and padding != "same" else "floor",
    }


def _max_pool(saved: SavedModule) -> nn.Module:
    return _in_saved_format(saved, nn.MaxPool(**_pooling(saved, saved["ceil_mode"])))


def _average_pool(saved: SavedModule) -> nn.Module:
    window = _pooling(saved, saved["ceilMode"])
    layer: nn.Module
    if saved["globalPooling"]:
        if window["padding"] != (0, 0) or not saved["divide"]:
            raise FormatError("globalPooling is supported only with divide and without padding")
        layer = nn.GlobalAvgPool()
    elif saved["divide"]:
        layer = nn.AvgPool(**window, count_include_pad=saved["countIncludePad"])
    elif saved["ceilMode"]:
        raise FormatError("divide=false is not supported with ceilMode")
    else:
        layer = nn.Sequential(
            nn.AvgPool(**window), nn.MulConstant(math.prod(window["kernel_size"]))
        )
    return _in_saved_format(saved, layer)


def _channel_axis(values: Array) -> int:
    """The axis that the values lie along. (C, 1, 1) omits the batch axis, and (1, C) has it."""
    if values.size not in values.shape:
        raise FormatError(f"its size {values.shape} must be 1 on all axes but one")
    axis = values.shape.index(values.size)
    return axis - values.ndim if axis else 1


def _scale(weight: Array, bias: Array | None = None) -> nn.Module:
    if weight.size == 1:
        return nn.Power(scale=weight.item(), shift=0 if bias is None else bias.item())
    return nn.Scale(
        weight.size,
        bias is not None,
        _channel_axis(weight),
        weight_init=weight.ravel(),
        bias_init=None if bias is None else bias.ravel(),
    )


def _shift(saved: SavedModule) -> nn.Module:
    (bias,) = saved.parameters(1)
    if bias.size == 1:
        return nn.Power(shift=bias.item())
    layer = nn.Scale(bias.size, axis=_channel_axis(bias), bias_init=bias.ravel())
    return layer.set_multipliers("weight", lr_mult=0, decay_mult=0)


def _normalize(saved: SavedModule, scale: Array | None = None) -> nn.Module:
    p = math.inf if saved["p"] == sys.float_info.max else saved["p"]
    return nn.Normalize(p, saved["eps"], scale=scale)


def _normalize_scale(saved: SavedModule) -> nn.Module:
    (scale,) = saved.parameters(1)
    if _channel_axis(scale) % max(scale.ndim, 2) != 1:
        raise FormatError(f"its size {scale.shape} must be one value, or one per channel")
    return _normalize(saved, scale.ravel())


def _cross_map_lrn(saved: SavedModule) -> nn.Module:
    return _in_saved_format(saved, nn.LRN(saved["size"], saved["alpha"], saved["beta"], saved["k"]))


def _within_channel_lrn(saved: SavedModule) -> nn.Module:
    return nn.LRN(saved["size"], saved["alpha"], saved["beta"], within_channel=True)


def _prelu(saved: SavedModule) -> nn.Module:
    (weight,) = saved.parameters(1)
    return nn.PReLU(weight.size, weight_init=weight)


def _threshold(saved: SavedModule) -> nn.Module:
    if saved["th"] != saved["v"]:
        raise FormatError("it is supported only with equal th and v")
    return nn.Clip(low=saved["th"])


def _dropout(saved: SavedModule) -> nn.Module:
    layer = nn.Dropout(saved["initP"])
    return layer if saved["scale"] else nn.Sequential(layer, nn.MulConstant(1 - layer.p))


def _reshape(saved: SavedModule) -> nn.Module:
    if saved["batchMode"] == 1:  # Some(false)
        raise FormatError("batchMode=false would change the batch axis")
    return nn.Reshape(saved["size"])


def _view(saved: SavedModule) -> nn.Module:
    sizes = saved["sizes"]
    if -1 not in sizes or saved["numInputDims"]:
        return nn.Reshape(sizes)
    if sizes[0] != -1 or len(sizes) == 1:
        raise FormatError(f"the sizes {sizes} would change the batch axis")
    return nn.Reshape(sizes[1:])


def _infer_reshape(saved: SavedModule) -> nn.Module:
    size = saved["size"]
    if saved["batchMode"] and 0 not in size:
        return nn.Reshape(size)
    if saved["batchMode"] or size[0] > 0:
        raise FormatError(f"the size {size} would change the batch axis")
    return nn.Reshape(size[1:])


def _transpose(saved: SavedModule) -> nn.Module:
    order, used = list(range(_MAX_AXES)), 1
    for index in range(saved["size"]):
        first, second = sorted(dimension - 1 for dimension in saved[f"permutation_{index}"])
        if first < 1:
            raise FormatError("it moves the batch axis")
        order[first], order[second] = order[second], order[first]
        used = max(used, second + 1)
    return nn.Permute(order[:used])


def concat(dimension: int, row_axes: int = 0) -> nn.Module:
    """A Concat along BigDL's `dimension`, which counts within the last `row_axes` if given."""
    axis = dimension - 1 if dimension > 0 else dimension
    if 0 < dimension <= row_axes:
        axis -= row_axes
    if axis == 0:
        raise FormatError("it joins along the batch axis")
    return nn.Concat(axis)


LAYERS: dict[str, Callable[[SavedModule], nn.Module]] = {
    "Add": _shift,
    "AddConstant": lambda saved: nn.Power(shift=saved["constant_scalar"]),
    "BatchNormalization": _batch_norm,
    "CAdd": _shift,
    "CMul": lambda saved: _scale(*saved.parameters(1)),
    "Clamp": lambda saved: nn.Clip(saved["minV"], saved["maxV"]),
    "Dropout": _dropout,
    "HardSigmoid": lambda saved: nn.HardSigmoid(0.2),
    "HardTanh": lambda saved: nn.Clip(saved["minValue"], saved["maxValue"]),
    "InferReshape": _infer_reshape,
    "LeakyReLU": lambda saved: nn.LeakyReLU(saved["negval"]),
    "Linear": _linear,
    "Log": lambda saved: nn.Log(),
    "LogSoftMax": lambda saved: nn.LogSoftmax(-1),
    "Mul": lambda saved: _scale(*saved.parameters(1)),
    "MulConstant": lambda saved: nn.MulConstant(saved["constant"], saved["inplace"]),
    "Negative": lambda saved: nn.MulConstant(-1),
    "Normalize": _normalize,
    "NormalizeScale": _normalize_scale,
    "PReLU": _prelu,
    "Power": lambda saved: nn.Power(saved["power"], saved["scale"], saved["shift"]),
    "ReLU": lambda saved: nn.ReLU(),
    "ReLU6": lambda saved: nn.Clip(0, 6),
    "Reshape": _reshape,
    "Scale": lambda saved: _scale(*saved.parameters(2)),
    "Sigmoid": lambda saved: nn.Sigmoid(),
    "SoftMax": lambda saved: nn.Softmax(-1),
    "SpatialAveragePooling": _average_pool,
    "SpatialBatchNormalization": _batch_norm,
    "SpatialConvolution": _convolution,
    "SpatialCrossMapLRN": _cross_map_lrn,
    "SpatialDilatedConvolution": _dilated_convolution,
    "SpatialFullConvolution": _full_convolution,
    "SpatialMaxPooling": _max_pool,
    "SpatialShareConvolution": _convolution,
    "SpatialWithinChannelLRN": _within_channel_lrn,
    "Sqrt": lambda saved: nn.Power(0.5),
    "Square": lambda saved: nn.Power(2),
    "Tanh": lambda saved: nn.Tanh(),
    "Threshold": _threshold,
    "Transpose": _transpose,
    "View": _view,
}

# Layers that take a table, from its length.
JOINS: dict[str, Callable[[SavedModule, int], nn.Module]] = {
    "CAddTable": lambda saved, count: nn.Add(),
    "CAveTable": lambda saved, count: nn.Add([1 / count] * count),
    "CMaxTable": lambda saved, count: nn.Maximum(),
    "CMulTable": lambda saved, count: nn.Multiply(),
    "CSubTable": lambda saved, count: nn.Add([1, -1]),
    "JoinTable": lambda saved, count: concat(saved["dimension"], saved["nInputDims"]),
}
