"""The table of Caffe's layer types, and the converters of those that compute on plain values."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.formats.caffe import (
    batch_norm_dialects,
    convert_detection,
    convert_shapes,
    convert_windows,
)
from sparknorm.formats.caffe.fillers import read_filler
from sparknorm.formats.caffe.layer_reader import LayerReader, Modules, UnsupportedError
from sparknorm.formats.caffe.message import enum, flag, integer, number, positive


def _inner_product(reader: LayerReader) -> Modules:
    block = reader.param("inner_product_param")
    outputs, axis = (
        block.require("num_output", positive),
        reader.axis(block.get("axis", integer, 1)),
    )
    inputs = reader.width(slice(axis, None), outputs)
    filler, bias_filler = read_filler(block, "weight_filler"), read_filler(block, "bias_filler")
    if block.get("transpose", flag, False):
        weight = reader.take((inputs, outputs), filler).T
    else:
        weight = reader.take((outputs, inputs), filler)
    has_bias = block.get("bias_term", flag, True)
    bias = reader.take((outputs,), bias_filler) if has_bias else None
    linear = nn.Linear(
        inputs, outputs, has_bias, weight_init=weight, bias_init=bias, name=reader.name
    )
    is_flat = axis == len(reader.shapes[0] or ()) - 1
    return (
        [reader.with_multipliers(linear)]
        if is_flat
        else [nn.Flatten(axis), reader.with_multipliers(linear)]
    )


def _scale(reader: LayerReader) -> Modules:
    block = reader.param("scale_param")
    axis, axes = block.get("axis", integer, 1), block.get("num_axes", integer, 1)
    has_bias = block.get("bias_term", flag, False)
    filler, bias_filler = read_filler(block, "filler", 1.0), read_filler(block, "bias_filler")
    if len(reader.shapes) == 2:
        if axis != 0 or has_bias:
            raise UnsupportedError("with two bottoms it needs axis: 0 and no bias_term")
        return _gate(reader)
    if axes != 1:
        raise UnsupportedError("only num_axes: 1 is supported")
    axis = reader.axis(axis)
    size = reader.width(slice(axis, axis + 1 or None))
    weight = reader.take((size,), filler)
    bias = reader.take((size,), bias_filler) if has_bias else None
    return reader.with_multipliers(
        nn.Scale(size, has_bias, axis, weight_init=weight, bias_init=bias, name=reader.name)
    )


def _gate(reader: LayerReader) -> Modules:
    """The first bottom times the second, whose axes line up with its first ones."""
    values, gate = reader.shape(0), reader.shape(1)
    if gate[1:] != values[1 : len(gate)]:
        raise ConfigError(f"shape {gate} is not the start of shape {values}")
    stretched = nn.Reshape((0,) * (len(gate) - 1) + (1,) * (len(values) - len(gate)))
    graph = nn.Graph(["values", "gate"], name=reader.name).add(stretched, "gate", "stretched")
    return graph.add(nn.Multiply(), ["values", "stretched"])


def _normalize(reader: LayerReader) -> Modules:
    is_mycaffe = reader.layer.type == "Normalization2"
    block = reader.param("normalization2_param" if is_mycaffe else "norm_param")
    size = 1 if block.get("channel_shared", flag, True) else reader.channels()
    return reader.with_multipliers(
        nn.Normalize(
            eps=block.get("esp" if is_mycaffe and "esp" in block else "eps", number, 1e-10),
            across_spatial=block.get("across_spatial", flag, True),
            scale=reader.take((size,), read_filler(block, "scale_filler", 1.0)),
            name=reader.name,
        )
    )


def _power(reader: LayerReader) -> Modules:
    block = reader.param("power_param")
    power, scale = block.get("power", number, 1.0), block.get("scale", number, 1.0)
    shift = block.get("shift", number, 0.0)
    if shift == 0 and power == 1:
        return nn.MulConstant(scale, name=reader.name)
    return nn.Power(power, scale, shift, name=reader.name)


def _log(reader: LayerReader) -> Modules:
    block = reader.param("log_param")
    scale, shift = block.get("scale", number, 1.0), block.get("shift", number, 0.0)
    base = block.get("base", number, -1.0)
    if base != -1 and (base <= 0 or base == 1):
        raise block.error("base must be -1 for e, or positive and not 1", "base")
    before = [] if (scale, shift) == (1, 0) else [nn.Power(1, scale, shift)]
    after = [] if base == -1 else [nn.MulConstant(1 / math.log(base))]
    return [*before, nn.Log(name=reader.name), *after]


def _relu(reader: LayerReader) -> Modules:
    slope = reader.param("relu_param").get("negative_slope", number, 0.0)
    return nn.LeakyReLU(slope, name=reader.name) if slope else nn.ReLU(name=reader.name)


def _prelu(reader: LayerReader) -> Modules:
    block = reader.param("prelu_param")
    size = 1 if block.get("channel_shared", flag, False) else reader.channels()
    slopes = reader.take((size,), read_filler(block, "filler", 0.25))
    return reader.with_multipliers(nn.PReLU(size, weight_init=slopes, name=reader.name))


def _plain(kind: type[nn.Module], reader: LayerReader) -> Modules:
    """A layer without settings. Its block may still name an engine."""
    reader.param(f"{reader.layer.type.lower()}_param")
    return kind(name=reader.name)


def _softmax(reader: LayerReader) -> Modules:
    return nn.Softmax(
        reader.axis(reader.param("softmax_param").get("axis", integer, 1)), name=reader.name
    )


def _lrn(reader: LayerReader) -> Modules:
    block = reader.param("lrn_param")
    region = block.get("norm_region", enum("ACROSS_CHANNELS", "WITHIN_CHANNEL"), None)
    within, k = region == "WITHIN_CHANNEL", block.get("k", number, 1.0)
    return nn.LRN(
        block.get("local_size", positive, 5),
        block.get("alpha", number, 1.0),
        block.get("beta", number, 0.75),
        1.0 if within else k,  # Caffe uses k only across channels
        within_channel=within,
        name=reader.name,
    )


def _dropout(reader: LayerReader) -> Modules:
    return nn.Dropout(
        reader.param("dropout_param").get("dropout_ratio", number, 0.5), name=reader.name
    )


def _eltwise(reader: LayerReader) -> Modules:
    block = reader.param("eltwise_param")
    block.ignore("stable_prod_grad")
    operation = block.get("operation", enum("PROD", "SUM", "MAX"), "SUM")
    coefficients = block.all("coeff", number)
    if coefficients and (operation != "SUM" or len(coefficients) != len(reader.shapes)):
        raise block.error("coeff needs the operation SUM, and one value for each bottom", "coeff")
    if operation == "SUM":
        return nn.Add(coefficients or None, name=reader.name)
    return (nn.Multiply if operation == "PROD" else nn.Maximum)(name=reader.name)


class Converter(NamedTuple):
    build: Callable[[LayerReader], Modules]
    bottoms: tuple[int, float] = (1, 1)  # the fewest and the most
    most_tops: float = 1


CONVERTERS = {
    "BatchNorm": Converter(batch_norm_dialects.convert),
    "Concat": Converter(convert_shapes.concat, (1, math.inf)),
    "Convolution": Converter(convert_windows.convolution),
    "Crop": Converter(convert_shapes.crop, (2, 2)),
    "Deconvolution": Converter(convert_windows.convolution),
    "DetectionOutput": Converter(convert_detection.detection_output, (3, 3)),
    "Dropout": Converter(_dropout),
    "Eltwise": Converter(_eltwise, (2, math.inf)),
    "Flatten": Converter(convert_shapes.flatten),
    "InnerProduct": Converter(_inner_product),
    "LRN": Converter(_lrn),
    "Log": Converter(_log),
    "Normalization2": Converter(_normalize),
    "Normalize": Converter(_normalize),
    "PReLU": Converter(_prelu),
    "Permute": Converter(convert_shapes.permute),
    "Pooling": Converter(convert_windows.pooling),
    "Power": Converter(_power),
    "PriorBox": Converter(convert_detection.prior_box, (2, 2)),
    "ReLU": Converter(_relu),
    "Reshape": Converter(convert_shapes.reshape),
    "Scale": Converter(_scale, (1, 2)),
    "Sigmoid": Converter(partial(_plain, nn.Sigmoid)),
    "Slice": Converter(convert_shapes.slices, most_tops=math.inf),
    "Softmax": Converter(_softmax),
    "Split": Converter(partial(_plain, nn.Identity), most_tops=math.inf),
    "TanH": Converter(partial(_plain, nn.Tanh)),
}


def convert(reader: LayerReader) -> list[nn.Module]:
    """The modules that do a layer's work."""
    layer = reader.layer
    if layer.type not in CONVERTERS:
        raise UnsupportedError("this type is not supported")
    build, (fewest, most), most_tops = CONVERTERS[layer.type]
    if not (fewest <= len(layer.bottoms) <= most and 1 <= len(layer.tops) <= most_tops):
        raise UnsupportedError(
            f"it cannot have {len(layer.bottoms)} bottoms and {len(layer.tops)} tops"
        )
    modules = build(reader)
    reader.check_all_taken()
    return modules if isinstance(modules, list) else [modules]
