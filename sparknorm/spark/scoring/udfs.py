"""A `Scorer` as a UDF, on Arrow arrays or on pandas series. Other columns stay in the JVM."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st
from pyspark.sql.pandas import functions as udfs

from sparknorm.frames.from_pandas import to_arrow
from sparknorm.frames.outputs import TENSOR_TYPES, Output
from sparknorm.frames.scorer import Scorer
from sparknorm.spark.columns.outputs import from_array, from_travel_type, travel_type
from sparknorm.spark.columns.sources import Source, scratch_name
from sparknorm.spark.platform.shipping import ship


def through_udf(
    df: DataFrame, source: Source, scorer: Scorer, *, pandas: bool, skip: bool
) -> tuple[DataFrame, list[Column]]:
    """`df` with scratch columns, and the outputs in terms of them.

    Spark copies a UDF into any later filter on its result, and may move that filter below a join,
    onto rows that the join removes. So the result depends on a gate, which is always true but
    comes out of a generator of one row. Only filters on other columns pass a generator. Marking
    the UDF as nondeterministic would stop those too, and with them the pruning of partitions.

    The generator also feeds the UDF rows, as `internals.fed_by_rows` does.
    """
    gate, name = scratch_name(), scratch_name()
    gated = df.select("*", sf.stack(sf.lit(1), sf.lit(True)).alias(gate))
    udf = udf_of(scorer, pandas=pandas, spark=df.sparkSession)
    result = sf.when(sf.col(gate), udf(source.column(for_pandas=pandas)))
    if skip:
        # Otherwise the filter that drops invalid rows would run the net a second time.
        result = sf.stack(sf.lit(1), result)
    scored = gated.select("*", result.alias(name))
    return scored, output_columns(sf.col(name), scorer.outputs, pandas=pandas)


def udf_of(scorer: Scorer, *, pandas: bool, spark: SparkSession | None = None) -> Any:
    """A UDF of one column. It gives the scorer's only output, or several in a struct."""
    return _pandas_udf(scorer, spark) if pandas else _arrow_udf(scorer, spark)


def output_columns(result: Column, outputs: Sequence[Output], *, pandas: bool) -> list[Column]:
    """The columns that the user gets, from what the UDF returned."""
    parts = [result] if len(outputs) == 1 else [result[f"c{i}"] for i in range(len(outputs))]
    return list(map(_from_pandas if pandas else from_travel_type, outputs, parts))


def _from_pandas(output: Output, arrived: Column) -> Column:
    """Within an array, Spark takes pandas' NaN for null. This puts it back."""
    if output.kind not in TENSOR_TYPES:
        return from_array(output, arrived)
    nan = sf.lit(math.nan).cast("float")
    # A search that finds nothing gives null if the array holds a null. It is cheaper than a lambda.
    has_nulls = sf.array_contains(arrived, nan).isNull()
    mended = sf.transform(arrived, lambda value: sf.coalesce(value, nan))
    return from_array(output, sf.when(has_nulls, mended).otherwise(arrived))


def _result_type(outputs: Sequence[Output], *, pandas: bool) -> st.DataType:
    kinds = [travel_type(out, contains_null=pandas) for out in outputs]
    fields = [st.StructField(f"c{i}", kind) for i, kind in enumerate(kinds)]
    return kinds[0] if len(kinds) == 1 else st.StructType(fields)


def _arrow_udf(scorer: Scorer, spark: SparkSession | None) -> Any:
    receive = ship(scorer, spark)

    def sparknorm_arrow(columns: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for arrays in receive().stream(columns):
            names = [f"c{i}" for i in range(len(arrays))]
            yield arrays[0] if len(arrays) == 1 else pa.StructArray.from_arrays(arrays, names)

    return udfs.arrow_udf(sparknorm_arrow, _result_type(scorer.outputs, pandas=False))  # type: ignore[call-overload]


@dataclasses.dataclass
class _PandasScorer:
    scorer: Scorer

    def __call__(self, columns: Iterator[Any]) -> Iterator[Any]:
        for arrays in self.scorer.stream(map(to_arrow, columns), from_pandas=True):
            series = {f"c{i}": _to_series(array) for i, array in enumerate(arrays)}
            yield series["c0"] if len(series) == 1 else pd.DataFrame(series)


def _pandas_udf(scorer: Scorer, spark: SparkSession | None) -> Any:
    scorer = dataclasses.replace(scorer, outputs=[out.as_array for out in scorer.outputs])
    receive = ship(_PandasScorer(scorer), spark)

    def sparknorm_pandas(columns: Iterator[pd.Series]) -> Iterator[pd.Series]:
        yield from receive()(columns)

    return udfs.pandas_udf(sparknorm_pandas, _result_type(scorer.outputs, pandas=True))  # type: ignore[call-overload]


def _to_series(array: pa.Array) -> pd.Series:
    """An Arrow column as a series. A column of numbers keeps NaN apart from null."""
    nulls = array.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_integer(array.type):
        return pd.Series(pd.arrays.IntegerArray(array.fill_null(0).to_numpy(), nulls))
    if not pa.types.is_floating(array.type):
        return array.to_pandas()
    return pd.Series(pd.arrays.FloatingArray(array.to_numpy(zero_copy_only=False), nulls))
