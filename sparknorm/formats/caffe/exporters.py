"""One small function for each of our layers that Caffe can express."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.core.layer import Layer
from sparknorm.core.plus import Plus
from sparknorm.formats.caffe.batch_norm_dialects import bvlc_blobs
from sparknorm.formats.caffe.batch_norm_parameter import BatchNormParameter, complement
from sparknorm.formats.caffe.draft import LayerWriter
from sparknorm.formats.caffe.layer_reader import UnsupportedError
from sparknorm.formats.caffe.message import Word
from sparknorm.formats.caffe.shapes import output_shapes
from sparknorm.nn.layers.sliding import Sliding


def _sizes(name: str, stem: str, pair: Sequence[float] | None, default: int = 0) -> dict[str, Any]:
    if pair is None or tuple(pair) == (default, default):
        return {}
    return {name: pair[0]} if pair[0] == pair[1] else {f"{stem}_h": pair[0], f"{stem}_w": pair[1]}


def _pad(m: Sliding, out: LayerWriter) -> list[int]:
    image = out.shape()[2:] if m.padding == "same" and m.stride != (1, 1) else (1, 1)
    sides = [m.pads(axis, size) for axis, size in enumerate(image)]
    if any(before != after for before, after in sides):
        raise UnsupportedError("Caffe pads both sides of an axis alike")
    return [before for before, _ in sides]


def _window(m: Sliding, out: LayerWriter) -> dict[str, Any]:
    return (
        _sizes("kernel_size", "kernel", m.kernel_size)
        | _sizes("stride", "stride", m.stride, 1)
        | _sizes("pad", "pad", _pad(m, out))
    )


def _convolution(m: nn.Convolution | nn.Deconvolution, out: LayerWriter) -> None:
    settings = {
        "num_output": m.out_channels,
        "bias_term": None if m.use_bias else False,
        **_window(m, out),
        "dilation": None if m.dilation == (1, 1) else m.dilation,
        "group": None if m.groups == 1 else m.groups,
    }
    out.learn(type(m).__name__, convolution_param=settings)


def _linear(m: nn.Linear, out: LayerWriter) -> None:
    settings = {
        "num_output": m.out_features,
        "bias_term": None if m.use_bias else False,
        "axis": None if out.axis(-1) == 1 else out.axis(-1),
    }
    out.learn("InnerProduct", inner_product_param=settings)


def _pool(m: nn.MaxPool | nn.AvgPool, out: LayerWriter) -> None:
    pad = _pad(m, out)
    if m.dilation != (1, 1) or any(np.greater_equal(pad, m.kernel_size)):
        raise UnsupportedError("Caffe's pooling has no dilation, and less padding than kernel")
    if isinstance(m, nn.AvgPool) and not m.count_include_pad and any(pad):
        raise UnsupportedError("Caffe's average always counts the padding")
    method = Word("MAX" if isinstance(m, nn.MaxPool) else "AVE")
    ceil_mode = None if _rounds_as_caffe(m, out, pad) else False
    out.write("Pooling", pooling_param={"pool": method, **_window(m, out), "ceil_mode": ceil_mode})


def _rounds_as_caffe(m: nn.MaxPool | nn.AvgPool, out: LayerWriter, pad: list[int]) -> bool:
    """Whether Caffe's own rounding gives the layer's size. If not, it needs `ceil_mode: false`."""
    has_gaps = any(np.greater(m.stride, m.kernel_size))
    if m.rounding == "caffe" or m.stride == (1, 1) or (m.rounding == "ceil" and not has_gaps):
        return True
    if m.rounding == "floor" and out.bottoms[0].shape is None:
        return False
    for rounding in ("caffe", "floor"):
        like = nn.MaxPool(m.kernel_size, m.stride, pad, rounding=rounding)
        if output_shapes(like, [out.shape()]) == output_shapes(m, [out.shape()]):
            return rounding == "caffe"
    raise UnsupportedError("no rounding of Caffe's gives its output size")


def _global_pool(m: nn.GlobalMaxPool | nn.GlobalAvgPool, out: LayerWriter) -> None:
    if out.bottoms[0].shape and len(out.shape()) != 4:
        raise UnsupportedError("Caffe pools only (N, C, H, W) images")
    method = Word("MAX" if isinstance(m, nn.GlobalMaxPool) else "AVE")
    out.write("Pooling", pooling_param={"pool": method, "global_pooling": True})
    if not m.keepdims:
        out.write("Flatten", "flatten")


def _batch_norm(m: nn.BatchNorm, out: LayerWriter) -> None:
    """Write the layer in BVLC's dialect, which all the forks read."""
    order: list[int] = []
    axis = 1 if m.channel_axis == 1 else m.channel_axis % len(out.shape())
    if axis != 1:
        order = [0, axis, *(other for other in range(1, len(out.shape())) if other != axis)]
        out.write("Permute", "channels_first", permute_param={"order": order})
    # OpenCV takes false at its word even in inference, where `predict` does not.
    stored = True if m.use_global_stats or (m.frozen and m.use_global_stats is None) else None
    settings = BatchNormParameter(stored, complement(m.momentum), m.eps)
    out.write(
        "BatchNorm", arrays=bvlc_blobs(m), batch_norm_param=settings.prototxt_fields() or None
    )
    if m.affine:
        out.learn("Scale", "scale", scale_param={"bias_term": True})
    if m.fuse_relu:
        out.write("ReLU", "relu")
    if order:
        out.write("Permute", "channels_back", permute_param={"order": np.argsort(order).tolist()})


def _scale(m: nn.Scale, out: LayerWriter) -> None:
    out.learn("Scale", scale_param={"axis": out.axis(m.axis), "bias_term": m.use_bias})


def _normalize(m: nn.Normalize, out: LayerWriter) -> None:
    if m.p != 2:
        raise UnsupportedError("Caffe's Normalize has only p=2")
    shared = m.weight is None or m.weight.size == 1
    settings = {"across_spatial": m.across_spatial, "channel_shared": shared, "eps": m.eps}
    if m.weight is None:
        out.write("Normalize", arrays=[np.ones(1)], norm_param=settings)
    else:
        out.learn("Normalize", norm_param=settings)


def _clamped_normalize(m: nn.ClampedNormalize, out: LayerWriter) -> None:
    raise UnsupportedError("Caffe cannot clamp a norm; nn.Normalize differs only near zero")


def _lrn(m: nn.LRN, out: LayerWriter) -> None:
    if out.bottoms[0].shape and len(out.shape()) != 4:
        raise UnsupportedError("Caffe's LRN takes only (N, C, H, W) images")
    # OpenCV ignores k, and so does Caffe within a channel, so it is factored out.
    region = Word("WITHIN_CHANNEL") if m.within_channel else None
    settings = {"local_size": m.size, "alpha": m.alpha / m.k, "beta": m.beta, "norm_region": region}
    out.write("LRN", lrn_param=settings)
    if m.k != 1:
        _affine(out, "k", m.k**-m.beta)


def _affine(
    out: LayerWriter, part: str, scale: float, shift: float = 0.0, x: str | None = None
) -> str:
    settings = {"scale": scale, "shift": shift or None}
    return out.write("Power", part, bottoms=None if x is None else [x], power_param=settings)


def _clip(out: LayerWriter, low: float, high: float, part: str = "") -> str:
    """x + relu(low - x) - relu(x - high), since OpenCV does not read Caffe's Clip."""
    x = out.tops[0]
    terms = {x: 1}
    for side, sign, bound in (("low", -1, low), ("high", 1, high)):
        if math.isfinite(bound):
            _affine(out, f"{side}_gap", sign, -sign * bound, x)
            terms[out.write("ReLU", f"{side}_excess")] = -sign
    if len(terms) == 1:
        return _affine(out, part, 1.0)
    coefficients = {"coeff": list(terms.values())}
    return out.write("Eltwise", part, bottoms=list(terms), eltwise_param=coefficients)


def _hard_sigmoid(m: nn.HardSigmoid, out: LayerWriter) -> None:
    _affine(out, "affine", m.alpha, m.beta)
    _clip(out, 0, 1)


def _hard_swish(m: nn.HardSwish, out: LayerWriter) -> None:
    x = out.tops[0]
    _affine(out, "affine", 1 / 6, 0.5)
    gate = _clip(out, 0, 1, "gate")
    out.write("Eltwise", bottoms=[x, gate], eltwise_param={"operation": Word("PROD")})


def _softmax(m: nn.Softmax | nn.LogSoftmax, out: LayerWriter) -> None:
    is_log = isinstance(m, nn.LogSoftmax)
    out.write("Softmax", "softmax" if is_log else "", softmax_param={"axis": out.axis(m.axis)})
    if is_log:
        out.write("Log")


def _eltwise(out: LayerWriter, operation: str, coefficients: Sequence[float] | None = None) -> None:
    if len({blob.shape for blob in out.bottoms} - {None}) > 1:
        raise UnsupportedError("Caffe's Eltwise needs inputs of one shape")
    if len(out.tops) == 1:
        _affine(out, "", coefficients[0] if coefficients else 1.0)
    else:
        out.write("Eltwise", eltwise_param={"operation": Word(operation), "coeff": coefficients})


def _multiply(m: nn.Multiply, out: LayerWriter) -> None:
    if len({blob.shape for blob in out.bottoms} - {None}) < 2:
        return _eltwise(out, "PROD")
    by_size = sorted(range(len(out.bottoms)), key=lambda i: -math.prod(out.shape(i)))
    full, product = out.shape(by_size[0]), out.bottoms[by_size[0]].name
    for index in by_size[1:]:
        factor, shape = out.bottoms[index].name, out.shape(index)
        axes = max(axis + 1 for axis, size in enumerate(shape) if size > 1 or axis < 2)
        if shape[:axes] != full[:axes]:
            raise UnsupportedError("Caffe's Scale stretches a factor only along its last axes")
        if axes < len(shape):
            sizes = {"shape": {"dim": [0] * axes}}
            factor = out.write("Reshape", "factor", bottoms=[factor], reshape_param=sizes)
        product = out.write("Scale", bottoms=[product, factor], scale_param={"axis": 0})
    return None


def _slice(m: nn.Slice, out: LayerWriter) -> None:
    cuts = m.sections
    if isinstance(cuts, int):
        # Without slice points OpenCV would make as many parts as other layers read.
        size = out.shape()[m.axis]
        cuts = tuple(range(size // cuts, size, size // cuts))
    settings = {"axis": out.axis(m.axis), "slice_point": cuts}
    out.write("Slice", tops=len(cuts) + 1, slice_param=settings)


def _permute(m: nn.Permute, out: LayerWriter) -> None:
    # OpenCV needs every axis named.
    rest = [axis for axis in range(len(out.bottoms[0].shape or ())) if axis not in m.order]
    out.write("Permute", permute_param={"order": [*m.order, *rest]})


def _prior_box(m: nn.PriorBox, out: LayerWriter) -> None:
    settings = {
        "min_size": m.min_sizes,
        "max_size": m.max_sizes,
        "aspect_ratio": m.aspect_ratios,
        "flip": m.flip,
        "clip": m.clip,
        "variance": m.variances,
        "offset": m.offset,
        **_sizes("step", "step", m.step),
        **_sizes("img_size", "img", m.image_size),
    }
    out.write("PriorBox", prior_box_param=settings)


def _detection_output(m: nn.DetectionOutput, out: LayerWriter) -> None:
    suppression = {"nms_threshold": m.nms_threshold, "top_k": m.top_k}
    settings = {
        "num_classes": m.num_classes,
        "share_location": m.share_location,
        "background_label_id": -1 if m.background_label is None else m.background_label,
        "nms_param": suppression | {"eta": None if m.eta == 1 else m.eta},
        "code_type": Word(m.code_type.upper()),
        "variance_encoded_in_target": m.variance_encoded_in_target,
        "keep_top_k": m.keep_top_k,
        "confidence_threshold": m.confidence_threshold,
        "clip": m.clip or None,
    }
    out.write("DetectionOutput", detection_output_param=settings)


EXPORTERS: dict[type[Layer], Callable[[Any, LayerWriter], object]] = {
    nn.Add: lambda m, out: _eltwise(out, "SUM", m.coefficients),
    nn.AvgPool: _pool,
    nn.BatchNorm: _batch_norm,
    nn.ClampedNormalize: _clamped_normalize,
    nn.Clip: lambda m, out: _clip(out, m.low, m.high),
    nn.Concat: lambda m, out: out.write("Concat", concat_param={"axis": out.axis(m.axis)}),
    nn.Convolution: _convolution,
    nn.Crop: lambda m, out: out.write(
        "Crop", crop_param={"axis": out.axis(m.axis), "offset": m.offset}
    ),
    nn.Deconvolution: _convolution,
    nn.DetectionOutput: _detection_output,
    nn.Dropout: lambda m, out: out.write("Dropout", dropout_param={"dropout_ratio": m.p}),
    nn.Flatten: lambda m, out: out.write(
        "Flatten", flatten_param={"axis": out.axis(m.start_axis), "end_axis": m.end_axis}
    ),
    nn.GlobalAvgPool: _global_pool,
    nn.GlobalMaxPool: _global_pool,
    nn.HardSigmoid: _hard_sigmoid,
    nn.HardSwish: _hard_swish,
    nn.Identity: lambda m, out: out.write("Split") if m.name else None,
    nn.LRN: _lrn,
    nn.LeakyReLU: lambda m, out: out.write("ReLU", relu_param={"negative_slope": m.negative_slope}),
    nn.Linear: _linear,
    nn.Log: lambda m, out: out.write("Log"),
    nn.LogSoftmax: _softmax,
    nn.MaxPool: _pool,
    nn.Maximum: lambda m, out: _eltwise(out, "MAX"),
    nn.MulConstant: lambda m, out: _affine(out, "", m.constant),
    nn.Multiply: _multiply,
    nn.Normalize: _normalize,
    nn.PReLU: lambda m, out: out.learn(
        "PReLU", prelu_param={"channel_shared": m.num_features == 1}
    ),
    nn.Permute: _permute,
    Plus: lambda m, out: _eltwise(out, "SUM"),
    nn.Power: lambda m, out: out.write(
        "Power", power_param={"power": m.power, "scale": m.scale, "shift": m.shift}
    ),
    nn.PriorBox: _prior_box,
    nn.ReLU: lambda m, out: out.write("ReLU"),
    nn.Reshape: lambda m, out: out.write(
        "Reshape", reshape_param={"shape": {"dim": (0, *m.shape)}}
    ),
    nn.Scale: _scale,
    nn.Sigmoid: lambda m, out: out.write("Sigmoid"),
    nn.Slice: _slice,
    nn.Softmax: _softmax,
    nn.Tanh: lambda m, out: out.write("TanH"),
}
