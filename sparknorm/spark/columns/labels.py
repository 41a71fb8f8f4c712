"""A classifier's labels in Spark SQL: counting them, numbering them, and naming them back."""

import json
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.errors import SchemaError
from sparknorm.optim.fitting.labels import Label, as_compared
from sparknorm.spark.columns.sources import find, is_number
from sparknorm.spark.platform.remote_errors import plain_errors

_SQL_TYPES = {str: "string", bool: "boolean", int: "bigint", float: "double"}


def text_label(column: Column) -> Column:
    """A label as plain text, since a collation would merge different ones. Blank text is null."""
    text = column.cast("string")
    return sf.when(sf.trim(text) != "", text)


def label_counts(df: DataFrame, label: str, most: int) -> list[tuple[Label | float | None, int]]:
    """Up to `most` different labels, each with its number of rows. It takes one job."""
    column, kind = find(df, label)
    if isinstance(kind, st.StringType):
        column = text_label(column)
    elif not is_number(kind):
        raise SchemaError(
            f"column {label!r} has the type {kind.simpleString()}; a class label is text, a whole "
            "number or a boolean"
        )
    with plain_errors():
        rows = df.groupBy(column.alias("label")).count().limit(most).collect()
    return [(value, count) for value, count in rows]


def label_index(df: DataFrame, label: str, classes: Sequence[Label]) -> Column:
    """Each row's place in `classes`, as a double. A label that is not among them comes last."""
    column, kind = find(df, label)
    compared: Sequence[Label | float] = as_compared(classes, with_text=not is_number(kind))
    if isinstance(kind, st.FractionalType):
        column, compared = column.cast("double"), [float(name) for name in compared]
        column = sf.when(~sf.isnan(column), column)
    else:
        column = column.cast("bigint") if is_number(kind) else text_label(column)
    # In Spark 3.5, Python's own array_position takes no column as the value.
    place = sf.call_function("array_position", constants(compared), column)
    return sf.when(place == 0, len(classes)).otherwise(place - 1).cast("double")


def by_class(values: Sequence[Label | float], index: Column) -> Column:
    """The value of each row's class, or null for a class past the last value."""
    known = index.between(0, len(values) - 1)
    return sf.when(known, sf.get(constants(values), sf.when(known, index).cast("int")))


def constants(values: Sequence[Label | float]) -> Column:
    """An array as one literal, which Spark parses once. A call for each value would be slow."""
    return sf.from_json(sf.lit(json.dumps(list(values))), f"array<{_SQL_TYPES[type(values[0])]}>")
