"""The raw columns that a TableEncoder reads, in forms that every route carries unchanged."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import types as st

from sparknorm.core.signature import TABLE
from sparknorm.errors import SchemaError
from sparknorm.frames.reader import ColumnSpec
from sparknorm.spark.columns.for_pandas import packed
from sparknorm.spark.columns.sources import Source, element_of, find, is_number, vector_parts

_TIMES = (st.DateType, st.TimestampType, st.TimestampNTZType, st.DayTimeIntervalType)
_TEXTS = (st.StringType, st.CharType, st.VarcharType, st.NullType)


@dataclass(frozen=True)
class _TableSource(Source):
    """No row is invalid, as a null is information."""

    @property
    def is_scalar(self) -> bool:
        return False

    @property
    def is_vector(self) -> bool:
        return False

    def converted(self, *, for_pandas: bool = False) -> list[Column]:
        pairs = zip(self.columns, self.types, strict=True)
        return [_as_sent(column, kind) for column, kind in pairs]

    def column(self, *, for_pandas: bool = False) -> Column:
        return packed(self.converted(), self.types) if for_pandas else super().column()


def table_source(
    df: DataFrame,
    names: Sequence[str],
    dtype: type[np.floating] | None = None,
    zoned: Container[str] = (),
) -> Source:
    """Find the columns, and check that their types can be encoded.

    The `zoned` columns held instants in the fit. Without a zone they are in that of the session.
    """
    columns, types = [], []
    for name in names:
        column, kind = find(df, name)
        if name in zoned and kind == st.TimestampNTZType():
            column, kind = column.cast("timestamp"), st.TimestampType()
        columns.append(column)
        types.append(kind)
        element, depth = element_of(kind)
        usable = (*_TEXTS, *_TIMES) if depth else (*_TEXTS, *_TIMES, VectorUDT, st.BinaryType)
        if not (is_number(element) or isinstance(element, usable)):
            remedy = "select its fields" if isinstance(kind, st.StructType) else "convert it"
            raise SchemaError(
                f"column {name!r} has the type {kind.simpleString()}, which a TableEncoder cannot "
                f"use; {remedy}, or leave it out of the features"
            )
    return _TableSource(
        ColumnSpec(tuple(names), dtype=dtype, kind=TABLE), tuple(columns), tuple(types)
    )


def _as_sent(column: Column, kind: st.DataType) -> Column:
    element, depth = element_of(kind)
    if isinstance(kind, VectorUDT):
        return vector_parts(column)
    if isinstance(element, _TEXTS):
        return column.cast("array<" * depth + "string" + ">" * depth)
    return column
