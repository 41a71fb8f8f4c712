"""Operators that move values: folded on constants and sizes, layers on a batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.errors import FormatError
from sparknorm.formats.guards import check_window
from sparknorm.formats.onnx.operators import operator
from sparknorm.formats.onnx.tensors import dtype_of
from sparknorm.formats.onnx.values import (
    PROBES,
    Magnitude,
    Tensor,
    Trace,
    Value,
    integers,
    is_known,
    probed,
    scalar,
    sizes,
    tensor,
)

Integers = Value | Sequence[int]


@operator("Constant")
def constant_node(
    trace: Trace,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    return np.array(value_floats if value_float is None else value_float, np.float32)


@operator("Identity")
def identity(trace: Trace, x: Value) -> Value:
    return x


@operator("Shape")
def shape_of(trace: Trace, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    shapes = [probed(x, probe).shape for probe in PROBES] if is_known(x) else tensor(x).shapes
    return sizes([np.array(shape[start:end], np.int64) for shape in shapes])


@operator("Cast")
def cast(trace: Trace, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(trace, x, dtype_of(to))  # the other attributes concern 8-bit floats only


@operator("CastLike")
def cast_like(
    trace: Trace, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return _cast(trace, x, probed(like, 0).dtype if is_known(like) else np.dtype(np.float32))


def _cast(trace: Trace, x: Value, dtype: np.dtype) -> Value:
    if is_known(x):
        return trace.fold(lambda array: array.astype(dtype), x)
    if dtype not in (np.float32, np.float64):
        raise FormatError(f"a batch cannot be cast to {dtype}")
    return x


@operator("Equal")
def equal(trace: Trace, a: Value, b: Value) -> Value:
    return fold_elementwise(trace, np.equal, a, b)


def fold_elementwise(trace: Trace, function: Callable[..., Any], *values: Value) -> Value:
    def paid_for(*arrays: Array) -> Any:
        trace.budget.spend(np.broadcast(*arrays).size)
        return function(*arrays)

    return trace.fold(paid_for, *_sizes_only(*values))


def _sizes_only(*values: Value) -> tuple[Value, ...]:
    if not is_known(*values):
        raise FormatError("it is supported on constants and shapes only")
    return values


@operator("Gather")
def gather(trace: Trace, x: Value, indices: Value, *, axis: int = 0) -> Value:
    def take(array: Array, chosen: Array) -> Any:
        trace.budget.spend(chosen.size * math.prod(np.delete(array.shape, axis).tolist()))
        return np.take(array, chosen, axis)

    return trace.fold(take, *_sizes_only(x, indices))


@operator("Slice")
def slice_of(
    trace: Trace,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    count = len(integers(starts))
    ranges = map(
        slice, integers(starts), integers(ends), (1,) * count if steps is None else integers(steps)
    )
    for axis, part in zip(range(count) if axes is None else integers(axes), ranges, strict=True):
        x = _slice_axis(trace, x, axis, part)
    return x


def _slice_axis(trace: Trace, x: Value, axis: int, part: slice) -> Value:
    if is_known(x):
        return trace.fold(lambda array: array.swapaxes(0, axis)[part].swapaxes(0, axis), x)
    axis = tensor(x).axis(axis)
    size = tensor(x).row[axis - 1]
    if size is None or part.step != 1 or not (kept := range(size)[part]):
        raise FormatError("it needs a step of 1, an axis of fixed size, and something to keep")
    cuts = [cut for cut in (kept.start, kept.stop) if 0 < cut < size]
    if not cuts:
        return x
    names = ["before"] * (kept.start > 0) + ["kept"] + ["after"] * (kept.stop < size)
    return trace.add(nn.Graph(outputs="kept").add(nn.Slice(cuts, axis), outputs=names), x)


@operator("ConstantOfShape")
def constant_of_shape(trace: Trace, shape: Value, *, value: Array | None = None) -> Value:
    return expand(trace, np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@operator("Expand")
def expand(trace: Trace, x: Value, shape: Value) -> Value:
    def expanded(array: Array, target: Array) -> Array:
        return np.broadcast_to(array, np.broadcast_shapes(array.shape, integers(target)))

    if isinstance(x, Magnitude) and all(
        integers(probed(shape, probe)) == x.source.shapes[probe] for probe in PROBES
    ):
        return x
    return trace.fold(expanded, *_sizes_only(x, shape))


@operator("Concat")
def concat(trace: Trace, *parts: Value, axis: int) -> Value:
    def joined(*arrays: Array) -> Array:
        trace.budget.spend(sum(array.size for array in arrays))
        return np.concatenate(arrays, axis)

    if is_known(*parts):
        return trace.fold(joined, *parts)
    return trace.add(nn.Concat(tensor(parts[0]).axis(axis)), *parts)


@operator("Transpose")
def transpose(trace: Trace, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    if is_known(x):
        return trace.fold(lambda array: array.transpose(perm), x)
    order = tuple(reversed(range(tensor(x).rank))) if perm is None else integers(perm)
    if order[0] != 0:
        raise FormatError("it moves the batch axis")
    return trace.add(nn.Permute(order), x)


@operator("Reshape")
def reshape(trace: Trace, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    def target(before: Shape, probe: int) -> Shape:
        wanted = integers(probed(shape, probe))
        after = [
            before[i] if size == 0 and not allowzero else size for i, size in enumerate(wanted)
        ]
        if -1 in after:
            after[after.index(-1)] = math.prod(before) // -math.prod(after)
        return tuple(after)

    return reshaped(trace, x, target)


@operator("Flatten")
def flatten(trace: Trace, x: Value, *, axis: int = 1) -> Value:
    return reshaped(
        trace, x, lambda before, _: (math.prod(before[:axis]), math.prod(before[axis:]))
    )


@operator("Squeeze")
def squeeze(trace: Trace, x: Value, axes: Integers | None = None) -> Value:
    def target(before: Shape, probe: int) -> Shape:
        if axes is None:
            kept = 0 if is_known(x) else 1  # a batch of one row is still a batch
            return before[:kept] + tuple(size for size in before[kept:] if size != 1)
        return tuple(np.delete(before, integers(axes)).tolist())

    return reshaped(trace, x, target)


@operator("Unsqueeze")
def unsqueeze(trace: Trace, x: Value, axes: Integers) -> Value:
    def target(before: Shape, probe: int) -> Shape:
        return np.expand_dims(np.broadcast_to(False, before), integers(axes)).shape

    return reshaped(trace, x, target)


def reshaped(trace: Trace, x: Value, target: Callable[[Shape, int], Shape]) -> Value:
    """`target` gives the new shape from the old one and the probe."""
    if is_known(x):
        shapes = [np.array(target(probed(x, probe).shape, probe), np.int64) for probe in PROBES]
        return trace.fold(lambda array, shape: array.reshape(integers(shape)), x, sizes(shapes))
    x = tensor(x)
    wanted = Tensor(tuple(target(shape, probe) for probe, shape in enumerate(x.shapes)))
    for before, after in zip(x.shapes, wanted.shapes, strict=True):
        if math.prod(before) != math.prod(after) or min(after, default=1) < 1:
            raise FormatError(f"shape {before} does not fit {after}")
        if after[:1] != before[:1]:
            raise FormatError("it changes the batch axis")
    if wanted.shapes == x.shapes:
        return x
    if wanted.rank == 2:
        return trace.add(nn.Flatten() if x.rank > 1 else nn.Reshape((1,)), x)

    def free_size(axis: int) -> int:
        pairs = zip(x.shapes, wanted.shapes, strict=True)
        return 0 if axis < x.rank and all(old[axis] == new[axis] for old, new in pairs) else -1

    row = [free_size(axis) if size is None else size for axis, size in enumerate(wanted.row, 1)]
    return trace.add(nn.Reshape(row), x)


@operator("Pad", mode=("constant",))
def pad(
    trace: Trace,
    x: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Integers | None = None,
) -> Value:
    rank = tensor(x).rank
    amounts = np.zeros((2, rank), np.int64)
    amounts[:, list(range(rank) if axes is None else integers(axes))] = np.reshape(
        integers(pads), (2, -1)
    )
    if not amounts.any():
        return x
    if (
        rank != 4
        or amounts[:, :2].any()
        or amounts.min() < 0
        or (value is not None and scalar(value))
    ):
        raise FormatError("it supports only zeros around the height and width of images")
    check_window(amounts.ravel().tolist())
    return trace.add(nn.AvgPool(1, padding=amounts[:, 2:].ravel().tolist()), x)
