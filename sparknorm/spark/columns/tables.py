"""The raw columns that a TableEncoder reads, in forms that every route carries unchanged."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.core.signature import TABLE
from sparknorm.errors import SchemaError
from sparknorm.frames.reader import ColumnSpec
from sparknorm.spark.columns.for_pandas import packed
from sparknorm.spark.columns.sources import (
    Reference,
    Source,
    as_column,
    element_of,
    is_number,
    refer_to,
    scratch_name,
    vector_parts,
)

_TIMES = (st.DateType, st.TimestampType, st.TimestampNTZType, st.DayTimeIntervalType)
_TEXTS = (st.StringType, st.CharType, st.VarcharType, st.NullType)


@dataclass(frozen=True)
class TableColumns(Source):
    """No row is invalid, as a null is information."""

    @property
    def is_scalar(self) -> bool:
        return False

    @property
    def is_vector(self) -> bool:
        return False

    def sent(self) -> list[Reference]:
        """Each column as an encoder reads it."""
        return list(map(_as_sent, self.references, self.types))

    def converted(self, *, for_pandas: bool = False) -> list[Column]:
        return list(map(as_column, self.sent()))

    def column(self, *, for_pandas: bool = False) -> Column:
        if for_pandas:
            return packed(self.converted(), self.types)
        if len(self.types) == 1:
            return self.converted()[0]
        # The reader takes the fields by their places, so their names need only differ.
        fields = (it if isinstance(it, str) else it.alias(scratch_name()) for it in self.sent())
        return sf.struct(*fields)


def table_source(
    df: DataFrame,
    names: Sequence[str],
    dtype: type[np.floating] | None = None,
    zoned: Container[str] = (),
) -> TableColumns:
    """Find the columns, and check that their types can be encoded.

    The `zoned` columns held instants in the fit. Without a zone they are in that of the session.
    """
    columns, types = [], []
    for name in names:
        column, kind = refer_to(df, name)
        if name in zoned and kind == st.TimestampNTZType():
            column, kind = as_column(column).cast("timestamp"), st.TimestampType()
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
    return TableColumns(
        ColumnSpec(tuple(names), dtype=dtype, kind=TABLE), tuple(columns), tuple(types)
    )


def _as_sent(column: Reference, kind: st.DataType) -> Reference:
    element, depth = element_of(kind)
    if isinstance(kind, VectorUDT):
        return vector_parts(as_column(column))
    if isinstance(element, _TEXTS) and element != st.StringType():
        return as_column(column).cast("array<" * depth + "string" + ">" * depth)
    return column
