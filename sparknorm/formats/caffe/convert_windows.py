"""Caffe's layers that slide a window over images."""

import math
from collections.abc import Callable
from typing import TypeVar

from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.formats.caffe.fillers import read_filler
from sparknorm.formats.caffe.layer_reader import LayerReader, Modules, UnsupportedError
from sparknorm.formats.caffe.message import Message, enum, flag, integer, positive

T = TypeVar("T")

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


def pair(block: Message, name: str, stem: str, kind: Callable[[str], T]) -> tuple[T, T] | None:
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
        pair(block, "kernel_size", "kernel", positive),
        pair(block, "stride", "stride", positive) or (1, 1),
        pair(block, "pad", "pad", integer) or (0, 0),
    )


def convolution(reader: LayerReader) -> Modules:
    block = reader.param("convolution_param")
    block.ignore(*_CUDNN_HINTS)
    kernel, stride, pad = _window(block)
    outputs, groups = block.require("num_output", positive), block.get("group", positive, 1)
    if kernel is None:
        raise block.missing("kernel_size")
    if block.get("axis", integer, 1) != 1:
        raise UnsupportedError("its channels must be on axis 1")
    inputs = reader.width(slice(1, 2), outputs * math.prod(kernel), groups)
    if inputs % groups or outputs % groups:
        raise ConfigError(f"{groups} groups do not divide {inputs} inputs and {outputs} outputs")
    transposed = reader.layer.type == "Deconvolution"
    channels = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    has_bias, bias_filler = block.get("bias_term", flag, True), read_filler(block, "bias_filler")
    return reader.with_multipliers(
        (nn.Deconvolution if transposed else nn.Convolution)(
            inputs,
            outputs,
            kernel,
            stride,
            pad,
            pair(block, "dilation", "dilation", positive) or 1,
            groups,
            has_bias,
            weight_init=reader.take((*channels, *kernel), read_filler(block, "weight_filler")),
            bias_init=reader.take((outputs,), bias_filler) if has_bias else None,
            name=reader.name,
        )
    )


def pooling(reader: LayerReader) -> Modules:
    block = reader.param("pooling_param")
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
        return (nn.GlobalMaxPool if method == "MAX" else nn.GlobalAvgPool)(name=reader.name)
    if kernel is None:
        raise block.missing("kernel_size")
    rounding = "caffe" if ceil and mode == "CEIL" else "floor"
    pool = nn.MaxPool if method == "MAX" else nn.AvgPool
    return pool(kernel, stride, pad, rounding=rounding, name=reader.name)
