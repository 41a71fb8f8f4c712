"""Group columns: their values as keys, small tables of them, and joining rows with their group."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.arrays import Array
from sparknorm.errors import SchemaError
from sparknorm.spark.columns.sources import find, scratch_name, type_of

# Spark's type for each kind of key.
_KEY_TYPES = {
    "integer": "bigint",
    "double": "double",
    "float": "double",
    "text": "string",
    "boolean": "boolean",
    "date": "int",
}
# A group with more than one in so many rows is joined without a shuffle.
_HEAVY_ONE_IN = 1000


def key_kind(df: DataFrame, name: str) -> str:
    """The kind of key that a column gives, or an error if it cannot name groups."""
    kind = type_of(df, name)
    collation = getattr(kind, "collation", None)
    if collation not in (None, "UTF8_BINARY"):
        raise SchemaError(
            f"the group column {name!r} has the collation {collation}, but a scaler tells texts "
            "apart by their bytes; give each group one spelling, as lower() does, and collate the "
            "result as UTF8_BINARY"
        )
    is_whole = isinstance(kind, st.DecimalType) and kind.scale == 0 and kind.precision <= 18
    if isinstance(kind, st.IntegralType) or is_whole:
        return "integer"
    for found, types in {
        "double": (st.FloatType, st.DoubleType),
        "text": (st.StringType, st.CharType, st.VarcharType),
        "boolean": (st.BooleanType,),
        "date": (st.DateType,),
    }.items():
        if isinstance(kind, types):
            return found
    raise SchemaError(
        f"the group column {name!r} has the type {kind.simpleString()}; cast it to text, "
        "an integer, a double, a boolean or a date"
    )


def key_names(kinds: Sequence[str]) -> list[str]:
    """What the key columns are called in our own tables."""
    return [f"key{i}" for i in range(len(kinds))]


def key_schema(kinds: Sequence[str]) -> list[str]:
    return [f"{name} {_KEY_TYPES[k]}" for name, k in zip(key_names(kinds), kinds, strict=True)]


def key_columns(df: DataFrame, names: Sequence[str], kinds: Sequence[str]) -> list[Column]:
    """The keys of the rows of `df`, which are equal where Spark's groupBy takes them to be."""
    keys = []
    for name, kind in zip(names, kinds, strict=True):
        column, found = find(df, name)
        is_null = isinstance(found, st.NullType)
        if not is_null and _KEY_TYPES[key_kind(df, name)] != _KEY_TYPES[kind]:
            raise SchemaError(
                f"the group column {name!r} has the type {found.simpleString()}, but the scaler "
                f"was fitted on {kind} values"
            )
        if isinstance(found, st.IntegralType | st.BooleanType):
            keys.append(column)  # Unchanged, so that workers can read it from files.
        elif kind == "date":
            keys.append(sf.unix_date(column))
        elif kind in ("double", "float"):  # Adding 0 makes 0.0 of -0.0.
            nan = sf.lit(np.nan if kind == "double" else None)
            keys.append(sf.nanvl(column.cast("double") + 0.0, nan))
        else:
            keys.append(column.cast(_KEY_TYPES[kind]))
    return keys


def as_stored(key: pa.Array, kind: str) -> pa.Array:
    """One of the `key_columns` in the type of the `key_schema`."""
    return key.cast(pa.int64()) if kind == "integer" else key


def as_given(key: Column, kind: str, type_name: str) -> Column:
    """A key in the type of the user's column."""
    if kind == "date":
        return sf.date_from_unix_date(key)
    return key if kind == "text" else key.cast(type_name)


def group_codes(keys: Sequence[pa.Array]) -> Array:
    """A number for each row of some Arrow arrays, from 0 up, which is equal for equal keys."""
    codes = np.zeros(len(keys[0]), np.int64)
    for place, key in enumerate(keys):
        encoded = pc.dictionary_encode(key, null_encoding="encode")
        codes = codes * len(encoded.dictionary) + encoded.indices.to_numpy()
        if place:
            codes = pc.dictionary_encode(codes).indices.to_numpy().astype(np.int64)
    return codes


def run_edges(codes: Array) -> Array:
    """Where each run of equal codes begins, and then their number."""
    return np.flatnonzero(np.diff(codes, prepend=-1, append=-1))


def local_table(
    spark: SparkSession, schema: Sequence[str], rows: Sequence[Sequence[object]]
) -> DataFrame:
    """Rows of the driver as a DataFrame. From pandas, Spark 4 needs no Python worker for it."""
    frame = pd.DataFrame(list(rows), columns=[field.split()[0] for field in schema], dtype=object)
    return spark.createDataFrame(frame, ", ".join(schema))


def keyed_table(
    spark: SparkSession,
    kinds: Sequence[str],
    schema: Sequence[str],
    rows: Sequence[Sequence[object]],
) -> DataFrame:
    """`local_table` for rows that begin with a scaler's `Key`, and go on as `schema` says."""
    if "double" not in kinds:
        return local_table(spark, [*key_schema(kinds), *schema], rows)
    # Doubles travel as text, since Spark takes a NaN from pandas for null.
    doubles = [place for place, kind in enumerate(kinds) if kind == "double"]
    texts = [
        [str(v) if at in doubles and v is not None else v for at, v in enumerate(row)]
        for row in rows
    ]
    table = keyed_table(spark, ["text" if k == "double" else k for k in kinds], schema, texts)
    names = [table.columns[place] for place in doubles]
    return table.withColumns({name: sf.col(name).cast("double") for name in names})


def broadcast_join(df: DataFrame, keys: Sequence[Column], table: DataFrame) -> DataFrame:
    """`left_join` with a small table, without a shuffle."""
    return left_join(df, keys, sf.broadcast(table))


def shuffled_join(
    df: DataFrame, keys: Sequence[Column], table: DataFrame, salt: Column, all_rows: int
) -> DataFrame:
    """`left_join` with a table of any size. Its last column counts each group's rows.

    A shuffle would send all rows of a large group to one task. So those groups are broadcast, and
    their rows go through the shuffle under keys that match nothing and are spread by `salt`.
    """
    values, rows = table.columns[len(keys) :], sf.col(table.columns[-1])
    heavy = table.where(rows > all_rows // _HEAVY_ONE_IN)
    early = {name: f"{name}_heavy" for name in values}
    df = broadcast_join(df, keys, heavy.toDF(*table.columns[: len(keys)], *early.values()))
    spread = sf.when(sf.col(early[values[-1]]).isNotNull(), salt.bitwiseOR(1)).otherwise(0)
    # Were this a literal 0, Spark would make a filter of it, and shuffle by the keys alone.
    zero = sf.least(rows, sf.lit(0)).cast("int").alias("zero")
    df = left_join(df, [spread, *keys], table.select(zero, "*").hint("merge"))
    either = {name: sf.coalesce(heavy_name, name) for name, heavy_name in early.items()}
    return df.withColumns(either).drop(*early.values())


def left_join(df: DataFrame, keys: Sequence[Column], table: DataFrame) -> DataFrame:
    """`df` with the other columns of `table`, whose first ones are the keys, or with nulls."""
    prefix = scratch_name()
    ours, theirs = ([f"{prefix}_{side}{i}" for i in range(len(keys))] for side in "ab")
    df = df.withColumns(dict(zip(ours, keys, strict=True)))
    table = table.toDF(*theirs, *table.columns[len(keys) :])
    equal = " AND ".join(f"{a} <=> {b}" for a, b in zip(ours, theirs, strict=True))
    return df.join(table, sf.expr(equal), "left").drop(*ours, *theirs)
