"""Operators that move values: folded on constants and sizes, layers on a batch."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.core.signature import FLOAT, INTEGER
from sparknorm.errors import FormatError
from sparknorm.formats.guards import check_window
from sparknorm.formats.onnx.patterns import as_group_norm
from sparknorm.formats.onnx.rules import reads
from sparknorm.formats.onnx.tensors import dtype_of
from sparknorm.formats.onnx.values import (
    COMPUTED,
    FIXED,
    MAX_ROW_VALUES,
    PROBES,
    PRODUCT,
    Magnitude,
    Operand,
    Tensor,
    Trace,
    constant,
    integers,
    is_known,
    origins_of,
    probed,
    scalar,
    sizes,
    tensor,
)

Integers = Operand | Sequence[int]


@reads("Constant")
def constant_node(
    trace: Trace,
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Operand:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    return np.array(value_floats if value_float is None else value_float, np.float32)


@reads("Identity")
def identity(trace: Trace, x: Operand) -> Operand:
    return x


@reads("Shape")
def shape_of(trace: Trace, x: Operand, *, start: int = 0, end: int | None = None) -> Operand:
    if is_known(x):
        return np.array(probed(x, 0).shape[start:end], np.int64)
    arrays = [np.array(shape[start:end], np.int64) for shape in tensor(x).shapes]
    return sizes(arrays, np.array(tensor(x).origins[start:end], np.int64))


@reads("Cast")
def cast(
    trace: Trace, x: Operand, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    return _cast(trace, x, dtype_of(to))  # the other attributes concern 8-bit floats only


@reads("CastLike")
def cast_like(
    trace: Trace, x: Operand, like: Operand, *, saturate: int = 1, round_mode: str = "up"
) -> Operand:
    if is_known(like):
        return _cast(trace, x, probed(like, 0).dtype)
    return _cast(trace, x, np.dtype(np.int64 if _holds_integers(like) else np.float32))


def _holds_integers(x: Operand) -> bool:
    return isinstance(x, Tensor) and x.kind == INTEGER


def _cast(trace: Trace, x: Operand, dtype: np.dtype) -> Operand:
    if is_known(x):
        # A size stays the same size in either of the usual integer types.
        apply = trace.rearrange if dtype in (np.int32, np.int64) else trace.fold
        return apply(lambda array: array.astype(dtype), x)
    if dtype not in (np.float32, np.float64, np.int64):
        raise FormatError(f"a batch cannot be cast to {dtype}")
    if (dtype == np.int64) == _holds_integers(x):
        return x
    if tensor(x).truncated:
        raise FormatError("floats may be cast to integers only to look up an embedding")
    # An Embedding also takes whole floats, and an input comes as floats if any layer needs them.
    y = trace.add(nn.Identity(), x)
    y.kind, y.truncated = (INTEGER, True) if dtype == np.int64 else (FLOAT, False)
    return y


@reads("Equal")
def equal(trace: Trace, a: Operand, b: Operand) -> Operand:
    return fold_elementwise(trace, np.equal, a, b)


def fold_elementwise(trace: Trace, function: Callable[..., ArrayLike], *values: Operand) -> Operand:
    return trace.fold(function, *_sizes_only(*values))


def _sizes_only(*values: Operand) -> tuple[Operand, ...]:
    if not is_known(*values):
        raise FormatError("it is supported on constants and shapes only")
    return values


@reads("Gather")
def gather(trace: Trace, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    if isinstance(indices, Tensor):
        table = constant(x)
        if table.ndim != 2 or axis not in (0, -2) or table.dtype.kind != "f":
            raise FormatError("ids can only choose rows of a matrix of floats")
        return trace.add(nn.Embedding(len(table), table.shape[1], weight_init=table), indices)
    chosen = constant(indices)
    if not is_known(x):
        return _picked(trace, tensor(x), tensor(x).axis(axis), chosen)

    def take(array: Array) -> Array:
        trace.budget.spend(chosen.size * math.prod(np.delete(array.shape, axis).tolist()))
        return np.take(array, chosen, axis)

    return trace.rearrange(take, x)


def _picked(trace: Trace, x: Tensor, axis: int, places: Array) -> Operand:
    """Index a batch with constants, as in x[:, 0] or x[:, [0, 2]]."""
    size = x.row[axis - 1]
    if size is None or places.ndim > 1:
        raise FormatError("it needs an axis of fixed size, and one place or a list of them")
    starts = [range(size)[place] for place in integers(places)]
    parts = [_slice_axis(trace, x, axis, slice(start, start + 1, 1)) for start in starts]
    if places.ndim == 0:
        return squeeze(trace, parts[0], [axis])
    return trace.add(nn.Concat(axis), *parts)


@reads("Slice")
def slice_of(
    trace: Trace,
    x: Operand,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Operand:
    count = len(integers(starts))
    ranges = map(
        slice, integers(starts), integers(ends), (1,) * count if steps is None else integers(steps)
    )
    for axis, part in zip(range(count) if axes is None else integers(axes), ranges, strict=True):
        x = _slice_axis(trace, x, axis, part)
    return x


def _slice_axis(trace: Trace, x: Operand, axis: int, part: slice) -> Operand:
    if is_known(x):
        return trace.rearrange(lambda array: array.swapaxes(0, axis)[part].swapaxes(0, axis), x)
    if (part.start, part.step) == (0, 1) and part.stop >= MAX_ROW_VALUES - 1:
        return x  # how exporters write ":", also for the batch axis
    axis = tensor(x).axis(axis)
    size = tensor(x).row[axis - 1]
    kept = range(size or 0)[part] if part.step == 1 else None
    if not kept or size is None:
        raise FormatError("it needs a step of 1, an axis of fixed size, and something to keep")
    cuts = [cut for cut in (kept.start, kept.stop) if 0 < cut < size]
    if not cuts:
        return x
    names = ["before"] * (kept.start > 0) + ["kept"] + ["after"] * (kept.stop < size)
    return trace.add(nn.Graph(outputs="kept").add(nn.Slice(cuts, axis), outputs=names), x)


@reads("ConstantOfShape")
def constant_of_shape(trace: Trace, shape: Operand, *, value: Array | None = None) -> Operand:
    return expand(trace, np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@reads("Range")
def range_of(trace: Trace, start: Operand, stop: Operand, step: Operand) -> Operand:
    trace.budget.spend(math.ceil((scalar(stop) - scalar(start)) / scalar(step)))
    return np.arange(scalar(start), scalar(stop), scalar(step)).astype(constant(start).dtype)


@reads("Expand")
def expand(trace: Trace, x: Operand, shape: Operand) -> Operand:
    def expanded(array: Array) -> Array:
        return np.broadcast_to(array, np.broadcast_shapes(array.shape, integers(shape)))

    if isinstance(x, Magnitude) and all(
        integers(probed(shape, probe)) == x.source.shapes[probe] for probe in PROBES
    ):
        return x
    _sizes_only(x, shape)
    return trace.rearrange(expanded, x)


@reads("Concat")
def concat(trace: Trace, *parts: Operand, axis: int) -> Operand:
    def joined(*arrays: Array) -> Array:
        trace.budget.spend(sum(array.size for array in arrays))
        return np.concatenate(arrays, axis)

    if is_known(*parts):
        return trace.rearrange(joined, *parts)
    return trace.add(nn.Concat(tensor(parts[0]).axis(axis)), *parts)


@reads("Transpose")
def transpose(trace: Trace, x: Operand, *, perm: Sequence[int] | None = None) -> Operand:
    if is_known(x):
        return trace.rearrange(lambda array: array.transpose(perm), x)
    order = tuple(reversed(range(tensor(x).rank))) if perm is None else integers(perm)
    if order[0] != 0:
        raise FormatError("it moves the batch axis")
    return trace.add(nn.Permute(order), x)


@reads("Reshape")
def reshape(trace: Trace, x: Operand, shape: Operand, *, allowzero: int = 0) -> Operand:
    def target(before: Shape, probe: int) -> Shape:
        wanted = integers(probed(shape, probe))
        after = [
            before[i] if size == 0 and not allowzero else size for i, size in enumerate(wanted)
        ]
        if -1 in after:
            after[after.index(-1)] = math.prod(before) // -math.prod(after)
        return tuple(after)

    if is_known(x):
        constant(shape)
        return reshaped(trace, x, target)
    origins = origins_of(shape)
    if (found := as_group_norm(tensor(x))) is not None:
        norm, source = found
        shapes = tuple(target(before, probe) for probe, before in enumerate(tensor(x).shapes))
        if shapes == source.shapes and np.array_equal(origins[1:], source.origins[1:]):
            return trace.add(norm, source)
    if not np.isin(origins, (FIXED, PRODUCT, *tensor(x).origins)).all():
        # What is left for a -1 then depends on a size that the probes cannot vouch for.
        origins = np.where(probed(shape, 0) == -1, COMPUTED, origins)
    return reshaped(trace, x, target, origins)


@reads("Flatten")
def flatten(trace: Trace, x: Operand, *, axis: int = 1) -> Operand:
    return reshaped(
        trace, x, lambda before, _: (math.prod(before[:axis]), math.prod(before[axis:]))
    )


@reads("Squeeze")
def squeeze(trace: Trace, x: Operand, axes: Integers | None = None) -> Operand:
    def target(before: Shape, probe: int) -> Shape:
        if axes is None:
            if not is_known(x) and None in tensor(x).row:
                raise FormatError("it must name its axes, since a free size may or may not be 1")
            kept = 0 if is_known(x) else 1  # a batch of one row is still a batch
            return before[:kept] + tuple(size for size in before[kept:] if size != 1)
        return tuple(np.delete(before, integers(axes)).tolist())

    return reshaped(trace, x, target)


@reads("Unsqueeze")
def unsqueeze(trace: Trace, x: Operand, axes: Integers) -> Operand:
    def target(before: Shape, probe: int) -> Shape:
        return np.expand_dims(np.broadcast_to(False, before), integers(axes)).shape

    return reshaped(trace, x, target)


def reshaped(
    trace: Trace, x: Operand, target: Callable[[Shape, int], Shape], origins: Array | None = None
) -> Operand:
    """Reshape `x` to what `target` gives for its old shape and the number of the probe.

    Where the model itself supplies the new sizes, `origins` says where each came from.
    """
    if is_known(x):
        return trace.rearrange(lambda array: array.reshape(integers(target(array.shape, 0))), x)
    old = tensor(x)
    shapes = [target(shape, probe) for probe, shape in enumerate(old.shapes)]
    for before, after in zip(old.shapes, shapes, strict=True):
        if math.prod(before) != math.prod(after) or min(after, default=1) < 1:
            raise FormatError(f"shape {before} does not fit {after}")
        if after[:1] != before[:1]:
            raise FormatError("it changes the batch axis")
    rank = len(shapes[0])
    if rank == 2 and old.rank != 2:
        return trace.add(nn.Flatten() if old.rank > 1 else nn.Reshape((1,)), old)

    def is_kept(axis: int) -> bool:
        """Whether the axis keeps its size for every input, and not only for the probes."""
        return (
            axis < old.rank
            and all(old.shapes[probe][axis] == shapes[probe][axis] for probe in PROBES)
            and (origins is None or origins.flat[axis] in (FIXED, old.origins[axis]))
        )

    def size(axis: int) -> int:
        """The size as `nn.Reshape` takes it: 0 keeps the old one, and -1 takes what is left."""
        varies = shapes[0][axis] != shapes[1][axis]
        if not varies and (origins is None or origins.flat[axis] == FIXED):
            return shapes[0][axis]
        return 0 if is_kept(axis) else -1

    row = [size(axis) for axis in range(1, rank)]
    if row.count(-1) > 1:
        raise FormatError(
            "more than one new size is computed from free sizes; export the model with them fixed"
        )
    # If all other axes stay as they are, then so does the one that takes what is left.
    if rank == old.rank and all(row[axis - 1] == -1 or is_kept(axis) for axis in range(1, rank)):
        return old
    return trace.add(nn.Reshape(row), old)


@reads("Pad", mode=("constant",))
def pad(
    trace: Trace,
    x: Operand,
    pads: Integers,
    value: Operand | float | None = None,
    axes: Integers | None = None,
) -> Operand:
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
