"""A classifier's labels: finding the classes, numbering and weighing them, and naming them back."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.frames.reader import invalid_message
from sparknorm.spark.columns.sources import Source, column_spec, find, is_number, type_of
from sparknorm.spark.platform.remote_errors import plain_errors

MOST_CLASSES = 25_000
BALANCED = "balanced"

# Whole numbers below this are class numbers however many of them the table lacks.
_FEW_CLASSES = 32
_SQL_TYPES = {str: "string", bool: "boolean", int: "bigint", float: "double"}


def class_weights(value: object) -> object:
    """The check of `classWeights`. Keys become text, as JSON has no others."""
    if isinstance(value, str) and value == BALANCED:
        return value
    if not isinstance(value, Mapping):
        raise checks.ExpectedError(f'"{BALANCED}", or a dict from a label to its weight')
    return {_as_key(label): checks.number(0)(weight) for label, weight in value.items()}


def _as_key(label: object) -> str:
    is_whole = isinstance(label, float) and label.is_integer()
    return str(label).removesuffix(".0") if is_whole else str(label)


def holds_text(df: DataFrame, label: str) -> bool:
    return isinstance(type_of(df, label), st.StringType)


def count_labels(df: DataFrame, label: str, *, strict: bool = False) -> dict[Any, int]:
    """How many rows have each label, from one job. Null and NaN are errors only if `strict`."""
    column, kind = find(df, label)
    if isinstance(kind, st.StringType):
        column = column.cast("string")  # A collation would merge different texts.
    elif not is_number(kind):
        raise SchemaError(
            f"column {label!r} has the type {kind.simpleString()}; a class label is text, a whole "
            "number or a boolean"
        )
    with plain_errors():
        rows = df.groupBy(column.alias("label")).count().limit(MOST_CLASSES + 3).collect()
    counts = {name: count for name, count in rows if name is not None and name == name}
    if isinstance(kind, st.FractionalType):
        if odd := [name for name in counts if not math.isfinite(name) or name != int(name)]:
            raise DataError(
                f"column {label!r} holds {min(odd)}, which is not a class; to predict a number, "
                "use a regressor"
            )
        counts = {int(name): count for name, count in counts.items()}
    if len(counts) > MOST_CLASSES:
        raise DataError(f"column {label!r} has more than {MOST_CLASSES:,} different labels")
    if not counts:
        raise DataError(f"column {label!r} has no valid rows to train on")
    if strict and len(counts) < len(rows):
        has_null = any(name is None for name, _ in rows)
        raise DataError(invalid_message(label, "has a null row" if has_null else "holds NaN"))
    return counts


def classes_among(labels: Sequence[Any]) -> tuple[Any, ...]:
    """The sorted labels. Class numbers stay what they are, as in MLlib, even with some missing."""
    names = sorted(labels)
    if type(names[0]) is int and names[0] >= 0 and names[-1] < max(2 * len(names), _FEW_CLASSES):
        return tuple(range(names[-1] + 1))
    return tuple(names)


def label_index(df: DataFrame, label: str, classes: Sequence[Any]) -> Column:
    """Each row's place in `classes`, as a double. A label that is not among them comes last."""
    column, kind = find(df, label)
    if is_number(kind) and are_words(classes):
        classes = range(len(classes))
    if isinstance(classes[0], str) or not is_number(kind):
        column, classes = column.cast("string"), [str(name) for name in classes]
    elif isinstance(kind, st.FractionalType):
        column, classes = column.cast("double"), [float(name) for name in classes]
        column = sf.when(~sf.isnan(column), column)
    else:
        column, classes = column.cast("bigint"), [int(name) for name in classes]
    # In Spark 3.5, Python's own array_position takes no column as the value.
    place = sf.call_function("array_position", constants(classes), column)
    return sf.when(place == 0, len(classes)).otherwise(place - 1).cast("double")


def frame_label_index(labels: Any, classes: Sequence[Any]) -> Array:
    """`label_index` for a pandas series."""
    found = labels.astype(object)
    present = found[found.notna()]
    if not any(isinstance(label, str) for label in present):
        if are_words(classes):
            classes = range(len(classes))
        classes, present = (
            [int(name) if isinstance(name, bool | np.bool_) else name for name in names]
            for names in (classes, present)
        )
    places = {_as_key(name): place for place, name in enumerate(classes)}
    index = np.full(len(labels), np.nan)
    index[found.notna()] = [places.get(_as_key(label), len(classes)) for label in present]
    return index


def are_words(classes: Sequence[Any]) -> bool:
    """Whether the names are such that a label which is a number must mean a class number."""
    return any(isinstance(name, str) and not name.lstrip("-").isdigit() for name in classes)


def by_class(values: Sequence[Any], index: Column) -> Column:
    """The value of each row's class, or null for a class past the last value."""
    known = index.between(0, len(values) - 1)
    return sf.when(known, sf.get(constants(values), sf.when(known, index).cast("int")))


def constants(values: Sequence[Any]) -> Column:
    """An array as one literal, which Spark parses once. A call for each value would be slow."""
    return sf.from_json(sf.lit(json.dumps(list(values))), f"array<{_SQL_TYPES[type(values[0])]}>")


def weights_by_class(
    choice: str | Mapping[str, float], classes: Sequence[Any], counts: Mapping[Any, int]
) -> list[float]:
    """One weight for each class. Balanced ones give all classes the same total."""
    if isinstance(choice, str):
        share = sum(counts.values()) / len(counts)
        return [share / counts.get(name, share) for name in classes]
    known = [_as_key(name) for name in classes]
    for unknown in sorted(choice.keys() - set(known)):
        hint = checks.suggestion(unknown, known)
        raise ConfigError(f"classWeights: no row has the label {unknown!r}; {hint}")
    return [choice.get(name, 1.0) for name in known]


def computed(name: str, column: Column, handle_invalid: str) -> Source:
    """A column of doubles that messages call `name`."""
    spec = column_spec([name], None, None, handle_invalid, np.float64)
    return Source(spec, (column,), (st.DoubleType(),))
