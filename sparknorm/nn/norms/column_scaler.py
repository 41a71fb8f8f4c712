"""The module within a `ScalerModel`: it scales columns, and keeps the sums of its data."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from sparknorm.arrays import Array, Shape, is_frame
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value
from sparknorm.core.fields import buffer, config
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, DataError, SchemaError, ShapeError
from sparknorm.internal import internal
from sparknorm.summaries.summary import IMPUTATIONS, METHODS, Packed, Recipe, Summary

# A group's value in each group column. A date counts its days since 1970, and None is null.
Key: TypeAlias = tuple[Any, ...]
# A double keeps NaN apart from null, as this text. Scalers stored with "float" took it for null.
NAN_KEY = "NaN"
KEY_KINDS = ("integer", "double", "float", "text", "boolean", "date")
UNSEEN = checks.one_of("global", "error")

_NAMES = checks.sequence(checks.text)
# A buffer holds float64s, and each of those any six bytes as a whole number.
_BYTES_PER_VALUE = 6


class ColumnScaler(Module):
    """y = (x - center) / scale for each column, in float64. `sparknorm.ml.Scaler` fits it.

    NaN is a gap. It stays one, or first becomes its column's fill. `predict` takes a pandas frame
    with the `columns` and `group_columns`, or a matrix if there are no groups.

    Args:
        table: The center, scale and fill of each column, for the whole table and then for each of
            the `keys`. Where a group has NaN, the whole table's value holds.
        columns: The scalar columns, or the one array or Vector column, that it was fitted on.
        types: Spark's name for the type of each column and group column.
        keys: The groups, or None if they are too many to leave Spark.
    """

    keeps_shape = True

    table: Array = buffer()
    method: str = config(checks.one_of(*METHODS), default="standard")
    impute: str | None = config(checks.optional(checks.one_of(*IMPUTATIONS)), default=None)
    ddof: int = config(checks.integer(0), default=1)
    handle_unseen: str = config(UNSEEN, default="global")
    columns: tuple[str, ...] = config(_NAMES, default=())
    group_columns: tuple[str, ...] = config(_NAMES, default=())
    key_kinds: tuple[str, ...] = config(checks.sequence(checks.one_of(*KEY_KINDS)), default=())
    types: Mapping[str, str] = config(checks.mapping(checks.text), default={})
    keys: tuple[Key, ...] | None = config(default=())
    stored_summaries: Array | None = buffer(default=None)

    def validate(self) -> None:
        if self.table.ndim != 3 or self.table.shape[:2] != (1 + len(self.keys or ()), 3):
            raise ConfigError(
                f"{self.label}: table must have the shape (1 + keys, 3, columns), "
                f"got {self.table.shape}"
            )

    def __repr__(self) -> str:
        count = "many" if self.keys is None else len(self.keys)
        groups = f", {count} groups by {list(self.group_columns)}" if self.group_columns else ""
        return f"ColumnScaler({self.method!r}, {list(self.columns) or self.width}{groups})"

    @property
    def width(self) -> int:
        return int(self.table.shape[2])

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.method, self.impute, self.ddof)

    @property
    def takes_scalars(self) -> bool:
        """Whether the `columns` hold single numbers, and not an array or a Vector."""
        return not any(self.types.get(c, "").startswith(("array", "vector")) for c in self.columns)

    @property
    def value_names(self) -> list[str]:
        """A name for each of the `width` values, such as "x[2]" within an array."""
        if self.takes_scalars and self.columns:
            return list(self.columns)
        return [f"{''.join(self.columns)}[{i}]" for i in range(self.width)]

    def check_shape(self, shape: Shape) -> None:
        if len(shape) != 2 or shape[1] != self.width:
            raise ShapeError(f"{self.label}: expected rows of {self.width} values, got {shape}")

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        if self.group_columns:
            raise ConfigError(
                f"{self.label} scales by {', '.join(self.group_columns)}, so it takes a pandas "
                "frame with those columns, or a DataFrame through a ScalerModel"
            )
        self.check_shape(x.shape)
        center, scale, fill = self.table[0]
        y = _scaled(x, center, scale, fill).astype(x.dtype, copy=False)
        return y, lambda g: np.where(np.isnan(x), 0, g / scale).astype(g.dtype)

    def predict(self, x: Value) -> Value:
        if not (is_frame(x) and self.columns):
            return super().predict(x)
        x = (
            x.to_pandas(integer_object_nulls=True)
            if type(x).__module__.startswith("pyarrow")
            else x
        )
        values = self._values_in(x)
        own = self.table[self._groups_in(x)] if self.group_columns else self.table[:1]
        center, scale, fill = np.where(np.isnan(own), self.table[0], own).transpose(1, 0, 2)
        return _scaled(values, center, scale, fill).astype(values.dtype, copy=False)

    def _values_in(self, frame: Any) -> Array:
        found = [_frame_column(frame, name) for name in self.columns]
        try:
            if self.takes_scalars:
                return np.column_stack([c.to_numpy(np.float64, na_value=np.nan) for c in found])
            present = ~found[0].isna().to_numpy()
            rows = [np.asarray(getattr(r, "toArray", r.copy)()) for r in found[0][present]]
            matrix = np.array(rows).reshape(len(rows), self.width)
            dtype = np.float32 if matrix.dtype == np.float32 else np.float64
            values = np.full((len(present), self.width), np.nan, dtype)
            values[present] = matrix
            return values
        except (AttributeError, TypeError, ValueError) as error:
            raise DataError(
                f"{', '.join(self.columns)} must hold {self.width} numbers a row: {error}"
            ) from None

    def _groups_in(self, frame: Any) -> Array:
        """The row of `table` for each row of the frame."""
        if self.keys is None:
            raise ConfigError(
                f"{self.label} has too many groups to hold them; use ScalerModel.transform"
            )
        by_column = [self._keys_in(frame, place) for place in range(len(self.group_columns))]
        rows = {key: row for row, key in enumerate(self.keys, 1)}
        keys = list(zip(*by_column, strict=True))
        found = np.array([rows.get(key, 0) for key in keys], np.int64)
        if self.handle_unseen == "error" and not found.all():
            key = ", ".join(map(str, keys[found.argmin()]))
            raise DataError(unseen_message(self.group_columns).format(key))
        return found

    def _keys_in(self, frame: Any, place: int) -> list[Any]:
        """Each row's value in one group column, as it is in a `Key`."""
        name, kind = self.group_columns[place], self.key_kinds[place]
        column = _frame_column(frame, name)
        codes, distinct = column.factorize()
        known = [_key_value(value, kind, name) for value in distinct.tolist()]
        keys = np.array([*known, None], object)[codes]
        gaps = np.flatnonzero(codes < 0)
        fitted = {key[place] for key in self.keys or ()} if kind == "double" else set()
        if len(gaps) and NAN_KEY in fitted:
            # A column of NumPy's floats has NaN for null too.
            if None in fitted and isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
                raise DataError(
                    f"the group column {name!r} has NaN, which may be the fitted group NaN or "
                    "null; give it the dtype object, with None for null"
                )
            is_nan = [isinstance(value, float) for value in column.iloc[gaps].tolist()]
            keys[gaps[is_nan]] = NAN_KEY
        return list(keys)

    # What `update` and `drift` go on from.

    @internal
    def summaries(self) -> list[Packed]:
        """That of the whole table, and then those of the `keys` unless a table holds them."""
        if self.stored_summaries is None:
            raise ConfigError(f"{self.label} was not fitted by a Scaler, so it has no counts")
        # The number of parts, where each ends, and then their bytes.
        count, stored = int(self.stored_summaries[0]), self.stored_summaries[1:].astype("<i8")
        data = stored[count:].view(np.uint8).reshape(-1, 8)[:, :_BYTES_PER_VALUE].tobytes()
        parts = [data[start:stop] for start, stop in pairwise([0, *stored[:count].tolist()])]
        return list(map(Packed, parts[::2], parts[1::2]))

    @internal
    def fitted(self, whole: Packed, groups: Mapping[Key, Packed] | None) -> ColumnScaler:
        """A scaler like this one for these summaries. Equal data gives equal modules."""
        keys = _sorted(groups or ())
        summary = Summary.unpack([whole, *((groups or {})[key] for key in keys)])
        parts = [part for sample in summary.pack() for part in sample]
        data = b"".join(parts)
        padded = np.frombuffer(data + bytes(-len(data) % _BYTES_PER_VALUE), np.uint8)
        words = np.zeros((len(padded) // _BYTES_PER_VALUE, 8), np.uint8)
        words[:, :_BYTES_PER_VALUE] = padded.reshape(-1, _BYTES_PER_VALUE)
        fitted = self.without_groups()
        fitted.keys = None if groups is None else tuple(keys)
        fitted.table = self.recipe.parameters(summary)
        ends = [len(parts), *np.cumsum([len(part) for part in parts])]
        fitted.stored_summaries = np.concatenate([ends, words.view("<i8")[:, 0]], dtype=np.float64)
        return fitted

    @internal
    def with_parameters(self, groups: Mapping[Key, Array]) -> ColumnScaler:
        """A copy of a scaler that has no `keys`, with these groups' rows in its `table`."""
        copy, keys = self.clone(), _sorted(groups)
        copy.keys, copy.table = tuple(keys), np.array([self.table[0], *map(groups.get, keys)])
        return copy

    @internal
    def without_groups(self) -> ColumnScaler:
        """Only the parameters of the whole table, which are light to send."""
        return ColumnScaler(
            self.table[:1],
            **self.recipe._asdict(),
            handle_unseen=self.handle_unseen,
            columns=self.columns,
            group_columns=self.group_columns,
            key_kinds=self.key_kinds,
            types=self.types,
        ).evaluate()


def unseen_message(group_columns: Sequence[str]) -> str:
    """The error for an unseen group, with {} for its key."""
    names = ", ".join(group_columns).replace("{", "{{").replace("}", "}}")
    return (
        f"the scaler has not seen the group {names} = {{}}; update it with such rows, or "
        "set handleUnseen to global"
    )


def key_of(values: Iterable[Any]) -> Key:
    """The key of a group that has these values in a Spark row."""
    return tuple(NAN_KEY if value != value else value for value in values)


def _sorted(keys: Iterable[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: [(v is not None, isinstance(v, str), v) for v in key])


def _scaled(x: Array, center: Array, scale: Array, fill: Array) -> Array:
    with np.errstate(over="ignore"):
        filled = x if np.isnan(fill).all() else np.where(np.isnan(x), fill, x)
        return np.asarray((filled - center) / scale)


def _frame_column(frame: Any, name: str) -> Any:
    """A pandas frame's column. As in Spark, the letter case of its name does not matter."""
    names = [c for c in frame.columns if c == name]
    names = names or [c for c in frame.columns if str(c).lower() == name.lower()]
    if len(names) > 1:
        raise SchemaError(f"{len(names)} columns are named {name!r}")
    if not names:
        hint = checks.suggestion(name, map(str, frame.columns))
        raise SchemaError(f"there is no column {name!r}; {hint}")
    return frame[names[0]]


def _key_value(value: Any, kind: str, name: str) -> Any:
    """A frame's value as it is in a `Key`. A gap makes floats of a frame's integers."""
    if kind == "date" and isinstance(value, datetime.date):
        if not isinstance(value, datetime.datetime) or value.time() == datetime.time():
            return value.toordinal() - datetime.date(1970, 1, 1).toordinal()
    elif kind == "integer" and isinstance(value, float):
        if abs(value) >= 2**53:
            raise DataError(
                f"the group column {name!r} holds floats, which round integers as large as "
                f"{value:.0f}; give it the dtype Int64"
            )
        if value.is_integer():
            return int(value)
    elif kind != "date" and (isinstance(value, str) if kind == "text" else hasattr(value, "real")):
        return key_of([value])[0]
    raise SchemaError(f"the group column {name!r} must hold {kind} values, but has {value!r:.40}")
