"""Frames as Arrow, which is the one form in which sparknorm reads a table. No value is lost."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from sparknorm.arrays import is_frame
from sparknorm.core import checks
from sparknorm.errors import DataError, SchemaError

if TYPE_CHECKING:
    import pandas as pd

Columnar: TypeAlias = "pd.DataFrame | pa.Table | pa.RecordBatch | Mapping[str, Any]"

TEXT = pa.large_string()
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def column_names(table: Columnar) -> list[str]:
    if isinstance(table, pa.Table | pa.RecordBatch):
        return list(table.schema.names)
    if isinstance(table, Mapping) or is_frame(table):
        return [str(name) for name in table]
    raise DataError(
        "a TableEncoder takes a pandas DataFrame, a pyarrow Table or a dict of columns, "
        f"not {type(table).__name__}"
    )


def matching(names: Sequence[str], name: str) -> list[str]:
    """The columns that `name` may mean: itself, or else those that differ only in case."""
    exact = [own for own in names if own == name]
    return exact or [own for own in names if own.lower() == name.lower()]


def as_table(table: Columnar, wanted: Sequence[str] | None = None) -> pa.Table:
    """All columns, or the `wanted` ones under those names."""
    names = column_names(table) if wanted is None else list(wanted)
    return pa.table(arrays_named(table, names), names)


def arrays_named(table: Columnar, wanted: Sequence[str]) -> list[pa.Array]:
    """The named columns, wherever they stand. A name that is absent may be in another case."""
    names = column_names(table)
    if isinstance(table, pa.Table | pa.RecordBatch):
        stored = table.columns
    else:
        stored = [values for _, values in table.items()]
        # A column that pandas has made an index is still a column in a Parquet file.
        index = getattr(table, "index", None)
        if index is not None:
            levels = [level for level in index.names if level in wanted and level not in names]
            names += levels
            stored += map(index.get_level_values, levels)
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name.lower(), []).append(place)
    found = []
    for name in map(str, wanted):
        loose = places.get(name.lower(), [])
        # Where "a" and "A" are both wanted, neither can stand in for the other.
        chosen = [at for at in loose if names[at] == name] or [
            at for at in loose if names[at] not in wanted
        ]
        if not chosen:
            raise SchemaError(f"there is no column {name!r}; {checks.suggestion(name, names)}")
        if len(chosen) > 1:
            spelt = " or ".join(sorted({repr(names[at]) for at in chosen}))
            raise SchemaError(f"{len(chosen)} columns are named {spelt}")
        found.append(_as_arrow(name, stored[chosen[0]]))
    lengths = sorted({len(column) for column in found})
    if len(lengths) > 1:
        raise DataError(f"the columns have {lengths[0]} and {lengths[-1]} rows")
    return found


def _as_arrow(name: str, values: Any) -> pa.Array:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise DataError(f"column {name!r} needs a value for each row; put one value in a list")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _plain(values)
    try:
        array = _plain(pa.array(values, from_pandas=True))
    except (pa.ArrowException, OverflowError, TypeError):
        return _from_objects(name, list(values))
    # Arrow takes the type of the first date for all, and would drop the time of the others.
    are_dates = pa.types.is_date(array.type) and getattr(values, "dtype", "O") == "O"
    drops_times = are_dates and any(issubclass(kind, datetime) for kind in set(map(type, values)))
    if drops_times or isinstance(array.type, pa.BaseExtensionType):
        return _from_objects(name, list(values))
    return array


def _plain(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """In one chunk, and in a type that Arrow can compute with."""
    if isinstance(array, pa.ChunkedArray):
        array = array.cast(TEXT) if pa.types.is_string(array.type) else array
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_float16(array.type):
        return pa.array(array.to_numpy(zero_copy_only=False).astype(np.float32), from_pandas=True)
    if pa.types.is_time(array.type) or str(array.type) == "string_view":
        return array.cast(TEXT)
    return array


def _from_objects(name: str, items: list[Any]) -> pa.Array:
    """Spark's Vectors, nested arrays, or single values of mixed types. The last resort is text."""
    items = [None if _is_missing(item) else item for item in items]
    present = [item for item in items if item is not None]
    if any(hasattr(item, "toArray") for item in present):
        return pa.array([None if item is None else _vector(item) for item in items], VECTOR)
    if all(isinstance(item, list | np.ndarray) for item in present):
        return pa.array([None if item is None else np.ravel(item).tolist() for item in items])
    for item in present:
        if isinstance(item, Mapping | list | np.ndarray | set):
            raise SchemaError(f"column {name!r} holds {item!r:.60}, which cannot be encoded")
    texts = [None if item is None else str(item) for item in items]
    if all(isinstance(item, Real | Decimal) for item in present):
        with suppress(ArithmeticError, TypeError, pa.ArrowException):
            return pa.array([None if text is None else Decimal(text) for text in texts])
    if all(isinstance(item, date) for item in present):
        return pa.array([text and datetime.fromisoformat(text) for text in texts])
    return pa.array(texts, TEXT)


def _is_missing(item: object) -> bool:
    is_nan = isinstance(item, float | np.floating | Decimal | np.datetime64) and item != item
    return item is None or bool(is_nan) or type(item).__name__ in ("NAType", "NaTType")


def _vector(item: Any) -> dict[str, Any]:
    if hasattr(item, "indices"):
        return {"type": 0, "size": item.size, "indices": item.indices, "values": item.values}
    return {"type": 1, "values": np.asarray(item, np.float64)}
