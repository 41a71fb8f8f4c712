"""Caffe's layers that move values without changing them."""

import math

from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.formats.caffe.layer_reader import LayerReader, Modules, UnsupportedError
from sparknorm.formats.caffe.message import integer, positive
from sparknorm.formats.caffe.shapes import MAX_AXES

_MIXES_ROWS = "it changes the batch axis, which would mix rows"


def concat(reader: LayerReader) -> Modules:
    block = reader.param("concat_param")
    axis = block.get("axis", integer, block.get("concat_dim", integer, 1))
    return nn.Concat(reader.axis(axis), name=reader.name)


def slices(reader: LayerReader) -> Modules:
    block, parts = reader.param("slice_param"), len(reader.layer.tops)
    axis = reader.axis(block.get("axis", integer, block.get("slice_dim", integer, 1)))
    cuts = block.all("slice_point", positive)
    if len(cuts) not in (0, parts - 1):
        raise block.error(f"{parts} tops need {parts - 1} slice points, or none", "slice_point")
    return (
        nn.Slice(cuts or parts, axis, name=reader.name)
        if parts > 1
        else nn.Identity(name=reader.name)
    )


def crop(reader: LayerReader) -> Modules:
    block = reader.param("crop_param")
    axis = reader.axis(block.get("axis", integer, 2))
    return nn.Crop(axis, block.all("offset", integer) or 0, name=reader.name)


def flatten(reader: LayerReader) -> Modules:
    block = reader.param("flatten_param")
    start, end = reader.axis(block.get("axis", integer, 1)), block.get("end_axis", integer, -1)
    return nn.Flatten(start, end, name=reader.name)


def reshape(reader: LayerReader) -> Modules:
    block = reader.param("reshape_param")
    sizes = block.child("shape").all("dim", integer)
    if len(sizes) > MAX_AXES:
        raise ConfigError(f"a blob may have at most {MAX_AXES} axes")
    start, replaced = block.get("axis", integer, 0), block.get("num_axes", integer, -1)
    if start < 0:
        start += len(reader.shape()) + 1
    if start and not 0 < start <= len(reader.shape()):
        raise ConfigError(f"shape {reader.shape()} has no such axis")
    kept = reader.shape()[start + replaced :] if replaced >= 0 else ()
    sizes = [*[0] * start, *sizes, *kept]
    # Files also spell the batch size as -1, or as the number that they declare.
    if not sizes or (sizes[0] not in (0, -1) and sizes[0] != reader.shape()[0]):
        raise UnsupportedError(_MIXES_ROWS)
    if sizes[0] == -1 and (shape := reader.shapes[0]):
        row = [size or math.prod(shape[i : i + 1]) for i, size in enumerate(sizes)][1:]
        if math.prod(row) != math.prod(shape[1:]):
            raise UnsupportedError(_MIXES_ROWS)
    return nn.Reshape(sizes[1:], name=reader.name)


def permute(reader: LayerReader) -> Modules:
    order = reader.param("permute_param").all("order", integer)
    if any(order[:1]):
        raise UnsupportedError(_MIXES_ROWS)
    return nn.Permute(order, name=reader.name)
