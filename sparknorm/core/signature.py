"""The types of what a net takes and gives."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from sparknorm.arrays import Array, Shape, as_float, is_frame
from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError, DataError, ShapeError
from sparknorm.internal import internal

FLOAT, INTEGER, TEXT, BYTES, TABLE = _KINDS = ("float", "integer", "text", "bytes", "table")

_SHAPE = checks.optional(checks.sequence(checks.optional(checks.integer(0))))
_PYTHON_TYPES = {TEXT: str, BYTES: bytes}


@dataclass(frozen=True, repr=False)
class TensorType(Record):
    """What one row of an input or an output holds.

    A batch of floats is a float32 or float64 array, and one of integers an int64 array. Text,
    bytes, and rows whose lengths differ come as an object array with an item for each row. A
    "table" has named columns of any types, and its batch is a pandas frame or an Arrow table.

    Args:
        kind: "float", "integer", "text", "bytes" or "table".
        shape: The shape of one row, in which None is a length that may vary by row. Without it
            the data decides, and all rows agree. Text and bytes have one value a row.
        first_axis: 0, except after a layer that moves the batch axis: then it is the length of
            the first axis, and a 0 in `shape` marks where the batch axis went.
        id_count: For integers, the largest value plus 1, where a fit has seen them all.
        columns: For a table, the names of the columns that are read.
    """

    kind: str = setting(checks.one_of(*_KINDS), FLOAT)
    shape: tuple[int | None, ...] | None = setting(_SHAPE, None)
    _: dataclasses.KW_ONLY
    first_axis: int = setting(checks.integer(0), 0)
    id_count: int | None = setting(checks.optional(checks.integer(0)), None)
    columns: tuple[str, ...] = setting(checks.sequence(checks.text), ())

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in (FLOAT, INTEGER):
            if self.shape:
                raise ConfigError(f"TensorType: {self.kind} has one value a row, so give no shape")
            object.__setattr__(self, "shape", ())

    def to_json(self) -> dict[str, Any]:
        """Only a table lists `columns`, so that stored nets keep their fingerprints."""
        return {k: v for k, v in super().to_json().items() if k != "columns" or self.columns}

    def __repr__(self) -> str:
        if self.kind == TABLE:
            return f"TensorType({TABLE!r}, columns={self.columns})"
        return f"TensorType({self.kind!r}{f', {self.shape}' if self.shape is not None else ''})"

    @classmethod
    def of(cls, batch: Array) -> "TensorType":
        """The type of a batch. An empty object array tells nothing, and counts as text."""
        if batch.dtype.kind != "O":
            kind = {"f": FLOAT, "U": TEXT, "S": BYTES}.get(batch.dtype.kind, INTEGER)
            return cls(kind, batch.shape[1:])
        first = batch[0] if len(batch) else ""
        if isinstance(first, str | bytes):
            return cls(TEXT if isinstance(first, str) else BYTES)
        return cls(cls.of(first).kind, (None, *first.shape[1:]))

    @property
    def varies(self) -> bool:
        """Whether rows may differ in length."""
        return None in (self.shape or ())

    @property
    def batch_shape(self) -> Shape:
        """The shape of a whole batch, with 0 for the number of rows."""
        if self.shape is None or self.varies:
            raise ShapeError(f"{self} has no fixed shape")
        return (self.first_axis, *(size or 0 for size in self.shape))

    def reshaped(self, batch_shape: Shape) -> "TensorType":
        """The same kind of values, with this `batch_shape`."""
        return dataclasses.replace(self, shape=batch_shape[1:], first_axis=batch_shape[0])

    @internal
    def with_length(self, length: int) -> "TensorType":
        """The type of those rows in which whatever may vary has this length."""
        if not self.varies:
            return self
        sizes = tuple(length if size is None else size for size in self.shape or ())
        return dataclasses.replace(self, shape=sizes)

    @internal
    def no_rows(self) -> Array:
        """A batch of this type with no rows."""
        if self.varies or self.kind not in (FLOAT, INTEGER):
            return np.empty(0, object)
        return np.empty(self.batch_shape, np.float32 if self.kind == FLOAT else np.int64)

    def batch(self, values: Any) -> Any:
        """A caller's rows, as the array that layers get."""
        if self.kind == TABLE:
            return values
        # Iterating over a mapping or a frame would give its keys in place of its rows.
        if isinstance(values, Mapping):
            raise ShapeError(f"expected rows of {self.kind} values, got a mapping")
        if self.kind in _PYTHON_TYPES:
            return self._strings(values)
        if self.varies and is_frame(values):
            values = np.asarray(values)
            if values.dtype == object and values.shape[1] == 1:
                values = values[:, 0]
        convert = as_float if self.kind == FLOAT else as_integers
        if self.varies and getattr(values, "dtype", object) == object:  # noqa: E721
            return object_array([convert(row) for row in values])
        array = convert(values)
        if array.ndim == 0:
            raise ShapeError("expected an array with at least one axis, got a single number")
        return array

    def _strings(self, values: Any) -> Array:
        if isinstance(values, str | bytes):
            raise ShapeError(f"expected {self.kind} for each row, got one value; put it in a list")
        if is_frame(values):
            values = np.asarray(values)
        if isinstance(values, np.ndarray) and values.ndim == 2:
            if (width := values.shape[1]) != 1:
                raise ShapeError(f"expected one column of {self.kind}, got {width}; select one")
            values = values[:, 0]
        rows = object_array(values.to_pylist() if hasattr(values, "to_pylist") else list(values))
        for row in rows:
            if not isinstance(row, _PYTHON_TYPES[self.kind]):
                raise DataError(f"expected {self.kind} for each row, got {row!r:.80}")
        return rows


class Signature(NamedTuple):
    """A net's inputs and outputs: a `TensorType` for each, by name and in order."""

    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]


class Meaning(Enum):
    """What the numbers that a classifier gives stand for."""

    SCORES = "scores"
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    UNCLEAR = "numbers computed from probabilities"


def as_type(value: object) -> Any:
    """A check that takes a `TensorType`, its JSON, just a kind, or the shape of a row of floats."""
    if isinstance(value, str):
        return TensorType(value)
    if isinstance(value, list | tuple):
        return TensorType(FLOAT, checks.sequence(checks.optional(checks.integer(1)))(value))
    return TensorType.parse(value)


def as_integers(values: Any) -> Array:
    """Whole numbers as int64. Any that would change on the way are an error."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise DataError(f"expected integers of up to 64 bits, got an array of {array.dtype}")
    if array.dtype.kind in "uf":
        # Past this a float may already be a rounded neighbour of the integer that was meant.
        limit = 2 ** (np.finfo(array.dtype).nmant + 1) if array.dtype.kind == "f" else 2**63
        with np.errstate(invalid="ignore"):
            wrong = ~(np.abs(array) < limit) | (array % 1 != 0)
        if wrong.any():
            raise DataError(f"expected exact integers, got the {array.dtype} {array[wrong][0]}")
    return array.astype(np.int64, copy=False)


def object_array(rows: Any) -> Array:
    """One item for each row, also where NumPy would have stacked rows of equal length."""
    return np.fromiter(rows, object, len(rows))
