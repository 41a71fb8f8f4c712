"""Readers for what is not one float tensor a row: integers, text, free lengths, several inputs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.core.signature import FLOAT, INTEGER, TABLE, TEXT, as_integers, object_array
from sparknorm.errors import DataError, SchemaError
from sparknorm.frames.reader import (
    ColumnSpec,
    Reader,
    Tile,
    is_list,
    is_vector,
    present_rows,
)
from sparknorm.nn.tables.raw import RawColumn

TEXT_FOR_INTEGERS = (
    "holds text, but the net takes integers there; turn the text into ids first, as StringIndexer "
    "or a tokenizer does, or train a net that begins with a TableEncoder"
)

# An id or a character grows into many floats within a net, so it counts as this many.
_GROWTH = 16
_LEAST_TEXT_WIDTH = 64
# Even a tiny file may be decoded into a large image.
_LEAST_FILE_WIDTH = 1 << 15
# Coding a column has a fixed cost, so a tile of a table has up to 16,384 rows or 8 MiB.
_LEAST_TABLE_WIDTH, _TABLE_BYTES_PER_VALUE = 16, 32


def reader_for(spec: ColumnSpec, *, from_pandas: bool = False) -> Reader:
    """The reader that gives batches of the type that `spec` asks for."""
    by_kind = {FLOAT: Reader, INTEGER: _Integers, TABLE: _Table}.get(spec.kind, _Strings)
    chosen = _Several if spec.parts else _Lists if spec.varies else by_kind
    chosen = _Entries if spec.sparse_size else chosen
    return chosen(spec, from_pandas=from_pandas)


def as_sent(spec: ColumnSpec, columns: Iterator[pa.Array]) -> pa.Array:
    """The next of `columns`, put together as `Source.column` would send them to a UDF."""
    parts = [as_sent(part, columns) for part in spec.parts] or [next(columns) for _ in spec.names]
    if len(parts) == 1 and not spec.parts:
        return parts[0]
    return pa.StructArray.from_arrays(parts, [f"c{i}" for i in range(len(parts))])


class _Integers(Reader):
    """Rows are checked as floats, and then the valid ones are taken again with all their bits.

    A single scalar column gives one integer a row, not a vector of one.
    """

    def __init__(self, spec: ColumnSpec, *, from_pandas: bool) -> None:
        super().__init__(replace(spec, dtype=np.float64), from_pandas=from_pandas)

    def row_width(self, column: pa.Array) -> int:
        return _GROWTH * super().row_width(column)

    def read(self, column: pa.Array) -> Tile:
        # pyarrow refuses to cast Vectors with a null among them, even to their own type.
        if (kind := _without_text(column.type)) != column.type:
            try:
                column = column.cast(kind)
            except pa.ArrowInvalid:
                raise SchemaError(f"{self._spec.label} {TEXT_FOR_INTEGERS}") from None
        floats, valid = super().read(column)
        if not len(floats):
            return Tile(floats, valid)
        column = column.filter(pa.array(valid))
        is_struct = pa.types.is_struct(column.type)
        try:
            if not is_struct:
                x = _exact(column).reshape(floats.shape)
            elif is_vector(column.type):
                x = as_integers(floats)
            else:
                x = np.stack([_exact(part) for part in column.flatten()], 1).reshape(floats.shape)
        except DataError as error:
            raise DataError(f"{self._spec.label}: {error}") from None
        is_scalar = not (is_struct or is_list(column.type) or self._spec.shape)
        return Tile(x[:, 0] if is_scalar else x, valid)


def _without_text(kind: pa.DataType) -> pa.DataType:
    """Through pandas, 64-bit integers travel as text, or else a null would turn them to floats."""
    if is_list(kind):
        return pa.large_list(_without_text(kind.value_type))
    if pa.types.is_struct(kind) and not is_vector(kind):
        return pa.struct([(field.name, _without_text(field.type)) for field in kind])
    return pa.int64() if kind in (pa.string(), pa.large_string()) else kind


def _exact(values: pa.Array) -> Array:
    while is_list(values.type):
        values = values.flatten()
    if pa.types.is_decimal(values.type):
        try:
            values = values.cast(pa.int64())
        except pa.ArrowInvalid:
            raise DataError(f"expected exact integers, got other {values.type} values") from None
    return as_integers(values.to_numpy(zero_copy_only=False))


class _Strings(Reader):
    def row_width(self, column: pa.Array) -> int:
        size = int(column.nbytes) // max(len(column), 1) + 1
        if self._spec.kind == TEXT:
            # The more texts a tile has, the more of them are equally long and can run together.
            return max(size, _LEAST_TEXT_WIDTH)
        return max(_GROWTH * size, _LEAST_FILE_WIDTH)

    def read(self, column: pa.Array) -> Tile:
        plain = "string" if self._spec.kind == TEXT else "binary"
        # By name, since older versions of pyarrow have no views.
        if str(column.type) not in (plain, f"large_{plain}", f"{plain}_view", "null"):
            raise SchemaError(f"{self._spec.label} holds {column.type}, not {self._spec.kind}")
        if not (valid := present_rows(column)).all():
            self._reject("has a null row")
        return Tile(object_array([row for row in column.to_pylist() if row is not None]), valid)


class _Table(Reader):
    """Raw columns under their own names, for a TableEncoder to read."""

    def row_width(self, column: pa.Array) -> int:
        return max(
            int(column.nbytes) // max(len(column), 1) // _TABLE_BYTES_PER_VALUE, _LEAST_TABLE_WIDTH
        )

    def read(self, column: pa.Array) -> Tile:
        names = list(self._spec.names)
        columns = column.flatten() if len(names) > 1 else [column]
        return Tile(pa.table(columns, names), np.ones(len(column), bool))


class _Entries(Reader):
    """Vectors as the (place, value) of each entry that is not 0, however they are stored."""

    def row_width(self, column: pa.Array) -> int:
        return _GROWTH * (int(column.nbytes) // max(len(column), 1) // 8 + 1)

    def read(self, column: pa.Array) -> Tile:
        entries, size = RawColumn(self._spec.names[0], column).entries(), self._spec.sparse_size
        if not (valid := entries.lengths >= 0).all():
            self._reject("has a null row")
        if (wrong := entries.lengths[valid & (entries.lengths != size)]).size:
            raise DataError(
                f"{self._spec.label} has a row of length {wrong[0]}, where {size} is expected"
            )
        with np.errstate(over="ignore"):
            pairs = np.column_stack([entries.places, entries.values]).astype(self._spec.dtype)
        if (unusable := ~np.isfinite(pairs[:, 1])).any():
            self._reject(self._nan_cause if np.isnan(pairs[unusable][0, 1]) else "holds infinity")
            valid[entries.rows[unusable]] = False
        kept = pairs[:, 1] != 0
        ends = np.cumsum(np.bincount(entries.rows[kept], minlength=len(valid)))
        return Tile(object_array(np.split(pairs[kept], ends)[:-1])[valid], valid)


class _Lists(Reader):
    """Arrays of any length. Their items are read as if each were a row."""

    def __init__(self, spec: ColumnSpec, *, from_pandas: bool) -> None:
        super().__init__(spec, from_pandas=from_pandas)
        self._fixed = reader_for(replace(spec, varies=False), from_pandas=from_pandas)

    def row_width(self, column: pa.Array) -> int:
        if not is_list(column.type):
            return self._fixed.row_width(column)
        return _GROWTH * (len(column.flatten()) // max(len(column), 1) + 1)

    def read(self, column: pa.Array) -> Tile:
        if not is_list(column.type):  # Vectors and scalars have one length after all.
            return self._fixed.read(column)
        if not (valid := present_rows(column)).all():
            self._reject("has a null row")
            column = column.filter(pa.array(valid))
        items = column.flatten()
        if items.null_count:
            self._reject("has a null element")
        values, usable = self._fixed.read(items)
        if not len(values):
            values = np.empty(0, np.int64 if self._spec.kind == INTEGER else self._spec.dtype)
        elif not is_list(items.type):
            values = values.reshape(-1)
        ends = np.cumsum([0, *pc.list_value_length(column).to_pylist()])
        usable_ends = np.concatenate([[0], np.cumsum(usable)])[ends]
        valid[valid] = complete = np.diff(usable_ends) == np.diff(ends)
        rows = object_array([values[start:stop] for start, stop in pairwise(usable_ends)])
        return Tile(rows[complete], valid)


class _Several(Reader):
    """A row is valid if each of its inputs is."""

    def __init__(self, spec: ColumnSpec, *, from_pandas: bool) -> None:
        super().__init__(spec, from_pandas=from_pandas)
        self._readers = [reader_for(part, from_pandas=from_pandas) for part in spec.parts]

    def _pairs(self, column: pa.Array) -> Iterator[tuple[Reader, pa.Array]]:
        return zip(self._readers, column.flatten(), strict=True)

    def row_width(self, column: pa.Array) -> int:
        return sum(reader.row_width(part) for reader, part in self._pairs(column))

    def read(self, column: pa.Array) -> Tile:
        tiles = [reader.read(part) for reader, part in self._pairs(column)]
        valid = np.logical_and.reduce([tile.valid for tile in tiles])
        return Tile(tuple(t.x if valid.all() else t.x[valid[t.valid]] for t in tiles), valid)
