"""Arrow columns as NumPy batches. Dense float data is viewed, not copied."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array, Shape
from sparknorm.core.context import Value
from sparknorm.core.signature import FLOAT
from sparknorm.errors import DataError, SchemaError, invalid_message
from sparknorm.foreign.image_options import ImageOptions

# Small enough for a tile and its output to stay in the cache until Spark has read them.
TILE_BYTES = 1 << 20
_FEWEST_ROWS = 8
VECTOR_FIELDS = ["type", "size", "indices", "values"]


class Tile(NamedTuple):
    """A run of rows: `x` holds the valid ones, and the mask `valid` says which they were."""

    x: Value
    valid: Array


@dataclass(frozen=True)
class ColumnSpec:
    """How to read one input: a column, or several scalar ones packed in a struct."""

    names: tuple[str, ...]
    shape: Shape | None = None
    image: ImageOptions | None = None
    strict: bool = True
    dtype: type[np.floating] | None = None
    # If set, batches only say where the rows lie, and this reads them from those files.
    fetch: Callable[[Iterable[pa.Array]], Iterable[pa.Array]] | None = None
    # If set, a row with an invalid value stays in its tile, with NaN or infinity in that cell.
    keeps_invalid_cells: bool = False
    # The `TensorType.kind` that the net takes, and whether its rows may differ in length.
    kind: str = FLOAT
    varies: bool = False
    # If set, Vectors of this size are read as the (place, value) of each entry that they store.
    sparse_size: int | None = None
    # For a net with several inputs: the spec of each. They arrive as the fields of a struct.
    parts: "tuple[ColumnSpec, ...]" = ()

    @property
    def label(self) -> str:
        """The input as messages name it."""
        if self.parts:
            return " and ".join(part.label for part in self.parts)
        if len(self.names) == 1:
            return f"column {self.names[0]!r}"
        return f"columns {self.names[0]!r} to {self.names[-1]!r}"


class Reader:
    """Reads Arrow columns as floats, and holds all their rows to one shape."""

    def __init__(self, spec: ColumnSpec, *, from_pandas: bool = False) -> None:
        self._spec = spec
        self._nan_cause = "holds NaN or a null" if from_pandas else "holds NaN"
        self._list_lengths: list[int] = []  # those of the first row, from the outside in
        self._width = math.prod(spec.shape) if spec.shape else 0

    def stream(self, columns: Iterable[pa.Array]) -> Iterator[Tile]:
        """The tiles of all the Arrow columns that Spark sends to a task."""
        fetch = self._spec.fetch
        for column in columns if fetch is None else fetch(columns):
            yield from self.tiles(column)

    def tiles(self, column: pa.Array) -> Iterator[Tile]:
        """One Arrow column, cut into tiles of about `TILE_BYTES`."""
        start = 0
        while start < len(column):
            width = self.row_width(column.slice(start))
            rows = max(TILE_BYTES // (4 * width), _FEWEST_ROWS) if width else len(column)
            yield self.read(column.slice(start, rows))
            start += rows

    def row_width(self, column: pa.Array) -> int:
        """How many values a row has once it is read, or 0 if no row has told that yet."""
        if not self._width and len(first := np.flatnonzero(present_rows(column))[:1]):
            self.read(column.slice(first[0], 1))
        return self._width

    def read(self, column: pa.Array) -> Tile:
        """One Arrow column as one tile.

        An invalid row is an error if the spec is `strict`. A row of the wrong length always is.
        """
        valid = present_rows(column)
        if not valid.all():
            self._reject("has a null row")
            column = column.filter(pa.array(valid))
        if not len(column):
            return Tile(np.empty(0), valid)
        x = self._shaped(self._values(column))
        self._width = math.prod(x.shape[1:])
        if self._spec.keeps_invalid_cells:
            return Tile(x, valid)
        # One BLAS pass checks every row: half its mean is finite only if all its values are.
        with np.errstate(invalid="ignore"):
            shares = np.full(self._width, 0.5 / self._width, x.dtype)
            finite = np.isfinite(x.reshape(len(x), -1) @ shares)
        if not finite.all():
            row = x[np.argmin(finite)].reshape(-1)
            place = int(np.argmin(np.isfinite(row)))
            self._reject(self._nan_cause if np.isnan(row[place]) else "holds infinity", place)
            valid[valid] = finite
            x = x[finite]
        return Tile(x, valid)

    def _reject(self, cause: str, place: int = 0) -> None:
        if self._spec.strict:
            names = self._spec.names
            raise DataError(invalid_message(names[place if len(names) > 1 else 0], cause))

    def _values(self, column: pa.Array) -> Array:
        """The rows as floats, with NaN for a null element or an unreadable image."""
        kind = column.type
        if self._spec.image is not None:
            return self._images(column, self._spec.image)
        if pa.types.is_struct(kind):
            if is_vector(kind):
                return self._vectors(*column.flatten())
            columns = [self._numbers(part, place) for place, part in enumerate(column.flatten())]
            return np.stack(columns, axis=1)
        return self._lists(column, 0) if is_list(kind) else self._numbers(column)[:, None]

    def _numbers(self, values: pa.Array, place: int = 0) -> Array:
        kind = values.type
        numeric = (
            pa.types.is_integer,
            pa.types.is_floating,
            pa.types.is_decimal,
            pa.types.is_boolean,
        )
        if not (pa.types.is_null(kind) or any(test(kind) for test in numeric)):
            raise SchemaError(f"{self._spec.label} holds {kind} values, not numbers")
        if values.null_count:
            scalar = not self._list_lengths
            self._reject("has a null row" if scalar else "has a null element", place)
        dtype = self._spec.dtype or float_type_for(kind)
        cast = values.cast(pa.from_numpy_dtype(dtype), safe=False)
        return np.asarray(cast.to_numpy(zero_copy_only=False))

    def _lists(self, lists: pa.Array, depth: int) -> Array:
        if not is_list(lists.type):
            return self._numbers(lists)
        if lists.null_count:
            self._reject("has a null element")
            present = present_rows(lists)
            if not present.any():
                return np.full((len(lists), *self._list_lengths[depth:]), np.nan)
            found = self._lists(lists.filter(pa.array(present)), depth)
            padded = np.full((len(lists), *found.shape[1:]), np.nan, found.dtype)
            padded[present] = found
            return padded
        length = self._common_length(
            pc.list_value_length(lists).to_numpy(), depth, is_list(lists.type.value_type)
        )
        values = self._lists(lists.flatten(), depth + 1)
        return values.reshape(len(lists), length, *values.shape[1:])

    def _vectors(
        self, kinds: pa.Array, sizes: pa.Array, indices: pa.Array, values: pa.Array
    ) -> Array:
        dense = kinds.to_numpy() == 1
        counts = np.diff(values.offsets.to_numpy())
        lengths = np.where(dense, counts, sizes.fill_null(0).to_numpy())
        length = self._common_length(lengths, 0, nested=False)
        numbers = self._numbers(values.flatten())
        if dense.all():
            return numbers.reshape(len(dense), length)
        x = np.zeros((len(dense), length), numbers.dtype)
        in_dense = np.repeat(dense, counts)
        x[dense] = numbers[in_dense].reshape(-1, length)
        rows = np.repeat(np.flatnonzero(~dense), counts[~dense])
        x[rows, indices.filter(pa.array(~dense)).flatten().to_numpy()] = numbers[~in_dense]
        return x

    def _images(self, files: pa.Array, options: ImageOptions) -> Array:
        # Stored channels last, which is how convolutions want them.
        channels, height, width = options.shape
        x = np.empty((len(files), height, width, channels), self._spec.dtype or np.float32)
        x = x.transpose(0, 3, 1, 2)
        for row, file in zip(x, files, strict=True):
            pixels = options.read(file.as_py())
            if pixels is None:
                self._reject("holds a file that is not a readable image")
            row[...] = np.nan if pixels is None else pixels
        return x

    def _common_length(self, lengths: Array, depth: int, nested: bool) -> int:
        if depth == len(self._list_lengths):
            whole_row = self._spec.shape is not None and depth == 0 and not nested
            self._list_lengths.append(
                math.prod(self._spec.shape or ()) if whole_row else int(lengths[0])
            )
        expected = self._list_lengths[depth]
        wrong = lengths[lengths != expected]
        if wrong.size:
            what = "an inner array" if depth else "a row"
            raise wrong_length(self._spec, wrong[0], expected, what)
        if expected == 0:
            raise DataError(f"{self._spec.label} has an array of length 0")
        return expected

    def _shaped(self, x: Array) -> Array:
        shape = self._spec.shape
        if shape is None or shape == x.shape[1:]:
            return x
        if not np.isfinite(x).any():  # Null inner arrays only, which tell nothing of the shape.
            return np.full((len(x), *shape), np.nan)
        if math.prod(x.shape[1:]) != math.prod(shape):
            raise DataError(
                f"{self._spec.label} has a row of length {math.prod(x.shape[1:])}, "
                f"where {math.prod(shape)} is expected for the shape {shape}"
            )
        return x.reshape(len(x), *shape)


def wrong_length(spec: ColumnSpec, found: int, expected: int, what: str = "a row") -> DataError:
    return DataError(f"{spec.label} has {what} of length {found}, where {expected} is expected")


def present_rows(column: pa.Array) -> Array:
    """A writable mask of the rows that are not null."""
    if not column.null_count:
        return np.ones(len(column), bool)
    return np.array(column.is_valid().to_numpy(zero_copy_only=False))


def float_type_for(kind: pa.DataType) -> type[np.floating]:
    """The narrower float type if it holds all the numbers of such a column, as with image files."""
    while is_list(kind):
        kind = kind.value_type
    narrow = pa.float32(), pa.int16(), pa.int8(), pa.bool_(), pa.binary(), pa.large_binary()
    return np.float32 if kind in narrow else np.float64


def is_vector(kind: pa.DataType) -> bool:
    """Whether this is the struct behind Spark's Vector."""
    return pa.types.is_struct(kind) and [field.name for field in kind] == VECTOR_FIELDS


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
