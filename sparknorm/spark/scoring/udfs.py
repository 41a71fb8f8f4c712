"""A `Scorer` as a UDF, on Arrow arrays or on pandas series. Other columns stay in the JVM."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st
from pyspark.sql.pandas import functions as udfs

from sparknorm.frames.from_pandas import to_arrow
from sparknorm.frames.outputs import Output
from sparknorm.frames.scorer import Scorer
from sparknorm.frames.streaming import scored_tiles
from sparknorm.spark.columns.outputs import from_array, from_travel_type, travel_type
from sparknorm.spark.columns.sources import Source, scratch_name
from sparknorm.spark.platform.shipping import ship

# What `scored_tiles` is once it has its scorer.
Score: TypeAlias = Callable[..., Iterator[list[pa.Array]]]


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
    if pandas:
        scorer = dataclasses.replace(scorer, outputs=[out.as_array for out in scorer.outputs])
    fields = [out._replace(name=f"c{i}") for i, out in enumerate(scorer.outputs)]
    return streaming_udf(partial(scored_tiles, scorer), fields, pandas=pandas, spark=spark)


def output_columns(result: Column, outputs: Sequence[Output], *, pandas: bool) -> list[Column]:
    """The columns that the user gets, from what the UDF returned."""
    parts = [result] if len(outputs) == 1 else [result[f"c{i}"] for i in range(len(outputs))]
    return list(map(from_array if pandas else from_travel_type, outputs, parts))


def streaming_udf(
    score: Score,
    outputs: Sequence[Output],
    *,
    pandas: bool,
    spark: SparkSession | None,
) -> Any:
    """A UDF that runs `score` over its batches.

    A UDF that is called with several columns passes each batch as a tuple of them.
    """
    names = [out.name for out in outputs]
    kinds = [travel_type(out) for out in outputs]
    result = kinds[0] if len(kinds) == 1 else st.StructType(list(map(st.StructField, names, kinds)))
    run: Callable[..., Iterator[Any]] = _on_pandas if pandas else _on_arrow
    return iterator_udf(partial(run, score, names), result, pandas=pandas, spark=spark)


def iterator_udf(
    run: Callable[..., Iterator[Any]],
    result: st.DataType,
    *,
    pandas: bool,
    spark: SparkSession | None,
) -> Any:
    """A UDF that gives all the batches of a task to `run`, which is shipped to the workers."""
    receive = ship(run, spark)

    def sparknorm_arrow(columns: Iterator[pa.Array]) -> Iterator[pa.Array]:
        yield from receive()(columns)

    def sparknorm_pandas(columns: Iterator[pd.Series]) -> Iterator[pd.Series]:
        yield from receive()(columns)

    if pandas:
        return udfs.pandas_udf(sparknorm_pandas, result)  # type: ignore[call-overload]
    return udfs.arrow_udf(sparknorm_arrow, result)  # type: ignore[call-overload]


def _on_arrow(score: Score, names: list[str], batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
    for arrays in score(batches):
        yield arrays[0] if len(arrays) == 1 else pa.StructArray.from_arrays(arrays, names)


def _on_pandas(
    score: Score, names: list[str], batches: Iterator[pd.Series]
) -> Iterator[pd.Series | pd.DataFrame]:
    columns = (tuple(map(to_arrow, b)) if isinstance(b, tuple) else to_arrow(b) for b in batches)
    for arrays in score(columns, from_pandas=True):
        series = list(map(to_series, arrays))
        yield series[0] if len(series) == 1 else pd.DataFrame(dict(zip(names, series, strict=True)))


def to_series(array: pa.Array) -> pd.Series:
    """An Arrow column as a series from which Spark reads NaN as NaN, and not as null."""
    nulls = array.is_null().to_numpy(zero_copy_only=False)
    if pa.types.is_integer(array.type):
        return pd.Series(pd.arrays.IntegerArray(array.fill_null(0).to_numpy(), nulls))
    if pa.types.is_floating(array.type):
        return pd.Series(pd.arrays.FloatingArray(array.to_numpy(zero_copy_only=False), nulls))
    rows: pd.Series = array.to_pandas()
    if pa.types.is_list(array.type) and pa.types.is_floating(array.type.value_type):
        is_nan = pc.is_nan(array.flatten())
        if pc.any(is_nan).as_py():
            mended = rows.tolist()
            for row in pc.list_parent_indices(array).filter(is_nan).unique().to_pylist():
                mended[row] = list(array[row])  # Arrow's own scalars pass unchanged.
            return pd.Series(mended, dtype=object)
    return rows
