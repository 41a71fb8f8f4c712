"""Caffe's layers that move values without changing them."""

import math

from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.formats.caffe.message import integer, positive
from sparknorm.formats.caffe.shapes import MAX_AXES
from sparknorm.formats.caffe.site import Modules, Site, UnsupportedError

_MIXES_ROWS = "it changes the batch axis, which would mix rows"


def concat(site: Site) -> Modules:
    block = site.param("concat_param")
    axis = block.get("axis", integer, block.get("concat_dim", integer, 1))
    return nn.Concat(site.axis(axis), name=site.name)


def slices(site: Site) -> Modules:
    block, parts = site.param("slice_param"), len(site.layer.tops)
    axis = site.axis(block.get("axis", integer, block.get("slice_dim", integer, 1)))
    cuts = block.all("slice_point", positive)
    if len(cuts) not in (0, parts - 1):
        raise block.error(f"{parts} tops need {parts - 1} slice points, or none", "slice_point")
    return (
        nn.Slice(cuts or parts, axis, name=site.name) if parts > 1 else nn.Identity(name=site.name)
    )


def crop(site: Site) -> Modules:
    block = site.param("crop_param")
    axis = site.axis(block.get("axis", integer, 2))
    return nn.Crop(axis, block.all("offset", integer) or 0, name=site.name)


def flatten(site: Site) -> Modules:
    block = site.param("flatten_param")
    start, end = site.axis(block.get("axis", integer, 1)), block.get("end_axis", integer, -1)
    return nn.Flatten(start, end, name=site.name)


def reshape(site: Site) -> Modules:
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


def permute(site: Site) -> Modules:
    order = site.param("permute_param").all("order", integer)
    if any(order[:1]):
        raise UnsupportedError(_MIXES_ROWS)
    return nn.Permute(order, name=site.name)
