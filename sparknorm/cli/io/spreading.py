"""A model's output as the scalar columns of a CSV file."""

import math
from collections.abc import Iterator, Mapping

from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.errors import SchemaError
from sparknorm.spark.columns.sources import find, matching, quoted


def spread(
    df: DataFrame, name: str, top_k: int | None, outputs: Mapping[str, TensorType]
) -> DataFrame:
    """`df` with scalar columns in place of `name`, which holds `outputs` or the `top_k` of them."""
    cells = dict(_cells(quoted(name), name, df.schema[name].dataType, top_k, outputs))
    df_without = df.drop(name)
    for cell in cells:
        if matching(df_without, cell):
            raise SchemaError(f"the output column {cell!r} already exists")
    return df.select(*map(quoted, df_without.columns), *(c.alias(n) for n, c in cells.items()))


def spread_tensors(df: DataFrame, widths: Mapping[str, int]) -> DataFrame:
    """`df` with a column for each value of those of the named columns that are tensors."""
    for name, width in widths.items():
        column, kind = find(df, name)
        if isinstance(kind, VectorUDT):
            df = df.withColumn(name, sf.when(column.isNotNull(), vector_to_array(column)))
        if isinstance(kind, VectorUDT | st.ArrayType):
            df = spread(df, name, None, {name: TensorType(FLOAT, (width,))})
    return df


def _cells(
    column: Column,
    name: str,
    kind: st.DataType,
    top_k: int | None,
    outputs: Mapping[str, TensorType],
) -> Iterator[tuple[str, Column]]:
    """The scalar columns of an output, as far as its type tells how many there are."""
    if top_k:
        scores = next(given for given in outputs.values() if given.kind == FLOAT)
        for place in range(min(top_k, max(_width(scores) or top_k, 2))):
            for field in ("label", "probability"):
                yield f"{field}_{place + 1}", sf.get(column, place)[field]
    elif isinstance(kind, st.StructType):
        for part in kind.fields:
            own = {part.name: outputs[part.name]}
            yield from _cells(column[part.name], part.name, part.dataType, None, own)
    elif isinstance(kind, st.ArrayType) and (width := _width(*outputs.values())):
        yield from ((f"{name}_{place}", sf.get(column, place)) for place in range(width))
    else:
        yield name, column


def _width(kind: TensorType) -> int | None:
    return None if kind.shape is None or kind.varies else math.prod(kind.batch_shape[1:])
