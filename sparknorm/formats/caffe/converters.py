"""One small function for each type of Caffe layer, from its `Site` to modules."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.formats.caffe import batch_norm_dialects
from sparknorm.formats.caffe.fillers import read_filler
from sparknorm.formats.caffe.message import Message, enum, flag, integer, number, positive
from sparknorm.formats.caffe.shapes import MAX_AXES
from sparknorm.formats.caffe.site import Site, UnsupportedError

T = TypeVar("T")

# Several modules run one after another. Exactly one has the layer's name.
Modules = nn.Module | list[nn.Module]

_MIXES_ROWS = "it changes the batch axis, which would mix rows"
_CUDNN_HINTS = (
    "force_nd_im2col",
    "cudnn_math_override",
    "cudnn_convolution_algo_seeker",
    "conv_algos_override",
    "cudnn_workspace_limit",
    "cudnn_workspace_allow_on_groups",
    "cudnn_worspace_allow_on_groups",  # MyCaffe's spelling
    "cudnn_enable_tensor_cores",
)


def _pair(block: Message, name: str, stem: str, kind: Callable[[str], T]) -> tuple[T, T] | None:
    """(height, width) from one or two `name` fields, or from `stem`_h and `stem`_w."""
    both = block.all(name, kind)
    height, width = (block.get(f"{stem}_{axis}", kind, None) for axis in "hw")
    if height is None and width is None:
        if len(both) > 2:
            raise UnsupportedError(
                f"{name} has {len(both)} axes, and only 2-D images are supported"
            )
        return (both[0], both[-1]) if both else None
    if both:
        raise block.error(f"give {name}, or {stem}_h and {stem}_w, but not both", name)
    if stem != "pad" and (height is None or width is None):
        raise block.missing(f"{stem}_h" if height is None else f"{stem}_w")
    return height or kind("0"), width or kind("0")


def _window(block: Message) -> tuple[tuple[int, int] | None, tuple[int, int], tuple[int, int]]:
    return (
        _pair(block, "kernel_size", "kernel", positive),
        _pair(block, "stride", "stride", positive) or (1, 1),
        _pair(block, "pad", "pad", integer) or (0, 0),
    )


def _convolution(site: Site) -> Modules:
    block = site.param("convolution_param")
    block.ignore(*_CUDNN_HINTS)
    kernel, stride, pad = _window(block)
    outputs, groups = block.require("num_output", positive), block.get("group", positive, 1)
    if kernel is None:
        raise block.missing("kernel_size")
    if block.get("axis", integer, 1) != 1:
        raise UnsupportedError("its channels must be on axis 1")
    inputs = site.width(slice(1, 2), outputs * math.prod(kernel), groups)
    if inputs % groups or outputs % groups:
        raise ConfigError(f"{groups} groups do not divide {inputs} inputs and {outputs} outputs")
    transposed = site.layer.type == "Deconvolution"
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    has_bias, bias_filler = block.get("bias_term", flag, True), read_filler(block, "bias_filler")
    return site.learning(
        (nn.Deconvolution if transposed else nn.Convolution)(
            inputs,
            outputs,
            kernel,
            stride,
            pad,
            _pair(block, "dilation", "dilation", positive) or 1,
            groups,
            has_bias,
            weight_init=site.take((*channels, *kernel), read_filler(block, "weight_filler")),
            bias_init=site.take((outputs,), bias_filler) if has_bias else None,
            name=site.name,
        )
    )


def _inner_product(site: Site) -> Modules:
    block = site.param("inner_product_param")
    outputs, axis = block.require("num_output", positive), site.axis(block.get("axis", integer, 1))
    inputs = site.width(slice(axis, None), outputs)
    filler, bias_filler = read_filler(block, "weight_filler"), read_filler(block, "bias_filler")
    if block.get("transpose", flag, False):
        weight = site.take((inputs, outputs), filler).T
    else:
        weight = site.take((outputs, inputs), filler)
    has_bias = block.get("bias_term", flag, True)
    bias = site.take((outputs,), bias_filler) if has_bias else None
    linear = nn.Linear(
        inputs, outputs, has_bias, weight_init=weight, bias_init=bias, name=site.name
    )
    is_flat = axis == len(site.shapes[0] or ()) - 1
    return [site.learning(linear)] if is_flat else [nn.Flatten(axis), site.learning(linear)]


def _pooling(site: Site) -> Modules:
    block = site.param("pooling_param")
    method = block.get("pool", enum("MAX", "AVE", "STOCHASTIC"), "MAX")
    if method == "STOCHASTIC":
        raise UnsupportedError("only MAX and AVE pooling are supported")
    kernel, stride, pad = _window(block)
    mode, ceil = (
        block.get("round_mode", enum("CEIL", "FLOOR"), "CEIL"),
        block.get("ceil_mode", flag, True),
    )
    if block.get("global_pooling", flag, False):
        if any(pad):
            raise block.error("global pooling cannot have padding")
        return (nn.GlobalMaxPool if method == "MAX" else nn.GlobalAvgPool)(name=site.name)
    if kernel is None:
        raise block.missing("kernel_size")
    rounding = "caffe" if ceil and mode == "CEIL" else "floor"
    pool = nn.MaxPool if method == "MAX" else nn.AvgPool
    return pool(kernel, stride, pad, rounding=rounding, name=site.name)


def _scale(site: Site) -> Modules:
    block = site.param("scale_param")
    axis, axes = block.get("axis", integer, 1), block.get("num_axes", integer, 1)
    has_bias = block.get("bias_term", flag, False)
    filler, bias_filler = read_filler(block, "filler", 1.0), read_filler(block, "bias_filler")
    if len(site.shapes) == 2:
        if axis != 0 or has_bias:
            raise UnsupportedError("with two bottoms it needs axis: 0 and no bias_term")
        return _gate(site)
    if axes != 1:
        raise UnsupportedError("only num_axes: 1 is supported")
    axis = site.axis(axis)
    size = site.width(slice(axis, axis + 1 or None))
    weight = site.take((size,), filler)
    bias = site.take((size,), bias_filler) if has_bias else None
    return site.learning(
        nn.Scale(size, has_bias, axis, weight_init=weight, bias_init=bias, name=site.name)
    )


def _gate(site: Site) -> Modules:
    """The first bottom times the second, whose axes line up with its first ones."""
    values, gate = site.shape(0), site.shape(1)
    if gate[1:] != values[1 : len(gate)]:
        raise ConfigError(f"shape {gate} is not the start of shape {values}")
    stretched = nn.Reshape((0,) * (len(gate) - 1) + (1,) * (len(values) - len(gate)))
    graph = nn.Graph(["values", "gate"], name=site.name).add(stretched, "gate", "stretched")
    return graph.add(nn.Multiply(), ["values", "stretched"])


def _normalize(site: Site) -> Modules:
    is_mycaffe = site.layer.type == "Normalization2"
    block = site.param("normalization2_param" if is_mycaffe else "norm_param")
    size = 1 if block.get("channel_shared", flag, True) else site.channels()
    return site.learning(
        nn.Normalize(
            eps=block.get("esp" if is_mycaffe and "esp" in block else "eps", number, 1e-10),
            across_spatial=block.get("across_spatial", flag, True),
            scale=site.take((size,), read_filler(block, "scale_filler", 1.0)),
            name=site.name,
        )
    )


def _power(site: Site) -> Modules:
    block = site.param("power_param")
    power, scale = block.get("power", number, 1.0), block.get("scale", number, 1.0)
    if (shift := block.get("shift", number, 0.0)) == 0 and power == 1:
        return nn.MulConstant(scale, name=site.name)
    return nn.Power(power, scale, shift, name=site.name)


def _log(site: Site) -> Modules:
    block = site.param("log_param")
    scale, shift = block.get("scale", number, 1.0), block.get("shift", number, 0.0)
    if (base := block.get("base", number, -1.0)) != -1 and (base <= 0 or base == 1):
        raise block.error("base must be -1 for e, or positive and not 1", "base")
    before = [] if (scale, shift) == (1, 0) else [nn.Power(1, scale, shift)]
    after = [] if base == -1 else [nn.MulConstant(1 / math.log(base))]
    return [*before, nn.Log(name=site.name), *after]


def _relu(site: Site) -> Modules:
    slope = site.param("relu_param").get("negative_slope", number, 0.0)
    return nn.LeakyReLU(slope, name=site.name) if slope else nn.ReLU(name=site.name)


def _prelu(site: Site) -> Modules:
    block = site.param("prelu_param")
    size = 1 if block.get("channel_shared", flag, False) else site.channels()
    slopes = site.take((size,), read_filler(block, "filler", 0.25))
    return site.learning(nn.PReLU(size, weight_init=slopes, name=site.name))


def _plain(module: type[nn.Module], block: str) -> Callable[[Site], Modules]:
    def convert(site: Site) -> Modules:
        site.param(block)
        return module(name=site.name)

    return convert


def _softmax(site: Site) -> Modules:
    return nn.Softmax(
        site.axis(site.param("softmax_param").get("axis", integer, 1)), name=site.name
    )


def _lrn(site: Site) -> Modules:
    block = site.param("lrn_param")
    region = block.get("norm_region", enum("ACROSS_CHANNELS", "WITHIN_CHANNEL"), None)
    within, k = region == "WITHIN_CHANNEL", block.get("k", number, 1.0)
    return nn.LRN(
        block.get("local_size", positive, 5),
        block.get("alpha", number, 1.0),
        block.get("beta", number, 0.75),
        1.0 if within else k,  # Caffe uses k only across channels
        within_channel=within,
        name=site.name,
    )


def _dropout(site: Site) -> Modules:
    return nn.Dropout(site.param("dropout_param").get("dropout_ratio", number, 0.5), name=site.name)


def _eltwise(site: Site) -> Modules:
    block = site.param("eltwise_param")
    block.ignore("stable_prod_grad")
    operation = block.get("operation", enum("PROD", "SUM", "MAX"), "SUM")
    coefficients = block.all("coeff", number)
    if coefficients and (operation != "SUM" or len(coefficients) != len(site.shapes)):
        raise block.error("coeff needs the operation SUM, and one value for each bottom", "coeff")
    if operation == "SUM":
        return nn.Add(coefficients or None, name=site.name)
    return (nn.Multiply if operation == "PROD" else nn.Maximum)(name=site.name)


def _concat(site: Site) -> Modules:
    block = site.param("concat_param")
    axis = block.get("axis", integer, block.get("concat_dim", integer, 1))
    return nn.Concat(site.axis(axis), name=site.name)


def _slice(site: Site) -> Modules:
    block, parts = site.param("slice_param"), len(site.layer.tops)
    axis = site.axis(block.get("axis", integer, block.get("slice_dim", integer, 1)))
    cuts = block.all("slice_point", positive)
    if len(cuts) not in (0, parts - 1):
        raise block.error(f"{parts} tops need {parts - 1} slice points, or none", "slice_point")
    return (
        nn.Slice(cuts or parts, axis, name=site.name) if parts > 1 else nn.Identity(name=site.name)
    )


def _split(site: Site) -> Modules:
    """The loader gives every top this one result."""
    return nn.Identity(name=site.name)


def _crop(site: Site) -> Modules:
    block = site.param("crop_param")
    axis = site.axis(block.get("axis", integer, 2))
    return nn.Crop(axis, block.all("offset", integer) or 0, name=site.name)


def _flatten(site: Site) -> Modules:
    block = site.param("flatten_param")
    start, end = site.axis(block.get("axis", integer, 1)), block.get("end_axis", integer, -1)
    return nn.Flatten(start, end, name=site.name)


def _reshape(site: Site) -> Modules:
    block = site.param("reshape_param")
    sizes = block.child("shape").all("dim", integer)
    if len(sizes) > MAX_AXES:
        raise ConfigError(f"a blob may have at most {MAX_AXES} axes")
    start, replaced = block.get("axis", integer, 0), block.get("num_axes", integer, -1)
    if start < 0:
        start += len(site.shape()) + 1
    if start and not 0 < start <= len(site.shape()):
        raise ConfigError(f"shape {site.shape()} has no such axis")
    kept = site.shape()[start + replaced :] if replaced >= 0 else ()
    sizes = [*[0] * start, *sizes, *kept]
    # Files also spell the batch size as -1, or as the number that they declare.
    if not sizes or (sizes[0] not in (0, -1) and sizes[0] != site.shape()[0]):
        raise UnsupportedError(_MIXES_ROWS)
    if sizes[0] == -1 and (shape := site.shapes[0]):
        row = [size or math.prod(shape[i : i + 1]) for i, size in enumerate(sizes)][1:]
        if math.prod(row) != math.prod(shape[1:]):
            raise UnsupportedError(_MIXES_ROWS)
    return nn.Reshape(sizes[1:], name=site.name)


def _permute(site: Site) -> Modules:
    order = site.param("permute_param").all("order", integer)
    if any(order[:1]):
        raise UnsupportedError(_MIXES_ROWS)
    return nn.Permute(order, name=site.name)


def _prior_box(site: Site) -> Modules:
    block = site.param("prior_box_param")
    step, image = _pair(block, "step", "step", number), _pair(block, "img_size", "img", integer)
    return nn.PriorBox(
        # SSD declares these as floats, but drops their fractions.
        [int(size) for size in block.all("min_size", number)],
        [int(size) for size in block.all("max_size", number)],
        block.all("aspect_ratio", number),
        flip=block.get("flip", flag, True),
        clip=block.get("clip", flag, False),
        variances=block.all("variance", number) or [0.1],
        step=step if step and any(step) else None,
        offset=block.get("offset", number, 0.5),
        image_size=image if image and any(image) else None,
        name=site.name,
    )


def _detection_output(site: Site) -> Modules:
    site.layer.message.ignore("transform_param")  # only for drawing the boxes
    block = site.param("detection_output_param")
    block.ignore("save_output_param", "save_file", "visualize", "visualize_threshold")
    nms = block.child("nms_param")
    nms.ignore("option", "active")
    classes, top_k = block.require("num_classes", positive), nms.get("top_k", integer, -1)
    background = block.get("background_label_id", integer, 0)
    if (keep := block.get("keep_top_k", integer, -1)) < 0:
        if top_k < 0:
            raise UnsupportedError("it needs keep_top_k, so that all rows have the same size")
        keep = top_k * (classes - (0 <= background < classes))
    code_type = block.get(
        "code_type", enum("CORNER", "CENTER_SIZE", "CORNER_SIZE", first=1), "CORNER"
    )
    return nn.DetectionOutput(
        classes,
        keep,
        confidence_threshold=block.get("confidence_threshold", number, None),
        nms_threshold=nms.get("nms_threshold", number, 0.3),
        top_k=None if top_k < 0 else top_k,
        eta=nms.get("eta", number, 1.0),
        background_label=None if background < 0 else background,
        share_location=block.get("share_location", flag, True),
        code_type=code_type.lower(),
        variance_encoded_in_target=block.get("variance_encoded_in_target", flag, False),
        clip=block.get("clip", flag, False),
        name=site.name,
    )


class Converter(NamedTuple):
    build: Callable[[Site], Modules]
    bottoms: tuple[int, float] = (1, 1)  # the fewest and the most
    most_tops: float = 1


CONVERTERS = {
    "BatchNorm": Converter(batch_norm_dialects.convert),
    "Concat": Converter(_concat, (1, math.inf)),
    "Convolution": Converter(_convolution),
    "Crop": Converter(_crop, (2, 2)),
    "Deconvolution": Converter(_convolution),
    "DetectionOutput": Converter(_detection_output, (3, 3)),
    "Dropout": Converter(_dropout),
    "Eltwise": Converter(_eltwise, (2, math.inf)),
    "Flatten": Converter(_flatten),
    "InnerProduct": Converter(_inner_product),
    "LRN": Converter(_lrn),
    "Log": Converter(_log),
    "Normalization2": Converter(_normalize),
    "Normalize": Converter(_normalize),
    "PReLU": Converter(_prelu),
    "Permute": Converter(_permute),
    "Pooling": Converter(_pooling),
    "Power": Converter(_power),
    "PriorBox": Converter(_prior_box, (2, 2)),
    "ReLU": Converter(_relu),
    "Reshape": Converter(_reshape),
    "Scale": Converter(_scale, (1, 2)),
    "Sigmoid": Converter(_plain(nn.Sigmoid, "sigmoid_param")),
    "Slice": Converter(_slice, most_tops=math.inf),
    "Softmax": Converter(_softmax),
    "Split": Converter(_split, most_tops=math.inf),
    "TanH": Converter(_plain(nn.Tanh, "tanh_param")),
}


def convert(site: Site) -> list[nn.Module]:
    """The modules that do a layer's work."""
    layer = site.layer
    if layer.type not in CONVERTERS:
        raise UnsupportedError("this type is not supported")
    build, (fewest, most), most_tops = CONVERTERS[layer.type]
    if not (fewest <= len(layer.bottoms) <= most and 1 <= len(layer.tops) <= most_tops):
        raise UnsupportedError(
            f"it cannot have {len(layer.bottoms)} bottoms and {len(layer.tops)} tops"
        )
    modules = build(site)
    site.check_all_taken()
    return modules if isinstance(modules, list) else [modules]
