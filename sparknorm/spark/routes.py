"""The ways from a DataFrame into a `Scorer` and back."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st
from pyspark.sql.pandas import functions as udfs

from sparknorm.spark.columns import Source, element_of, scratch_name
from sparknorm.spark.pandas_bridge import to_arrow
from sparknorm.spark.reader import Reader
from sparknorm.spark.scoring import Scorer
from sparknorm.spark.shipping import ship
from sparknorm.spark.writer import VECTOR, Output

# Types that come back from Arrow bit for bit, on every Spark version.
_ROUND_TRIPS = (
    st.BooleanType,
    st.ByteType,
    st.ShortType,
    st.IntegerType,
    st.LongType,
    st.FloatType,
    st.DoubleType,
)


def spark_version(spark: SparkSession) -> tuple[int, ...]:
    return tuple(int(part) for part in spark.version.split(".")[:2])


def has_arrow_udf(spark: SparkSession | None) -> bool:
    return hasattr(udfs, "arrow_udf") and (spark is None or spark_version(spark) >= (4, 1))


def survives_arrow(df: DataFrame) -> bool:
    """Whether every column may travel through Python, as `mapInArrow` makes it."""
    kinds = [element_of(field.dataType)[0] for field in df.schema.fields]
    distinct = len({name.lower() for name in df.columns}) == len(kinds)
    return distinct and not df.isStreaming and all(isinstance(k, _ROUND_TRIPS) for k in kinds)


def _result_type(outputs: list[Output]) -> st.DataType:
    if len(outputs) == 1:
        return outputs[0].spark_type
    return st.StructType([st.StructField(f"c{i}", out.spark_type) for i, out in enumerate(outputs)])


def arrow_udf(scorer: Scorer) -> Any:
    """Zero-copy, and the other columns stay in the JVM. Several outputs come as a struct."""
    receive = ship(scorer)

    def sparknorm_arrow(columns: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for arrays, _ in receive().stream(columns):
            names = [f"c{i}" for i in range(len(arrays))]
            yield arrays[0] if len(arrays) == 1 else pa.StructArray.from_arrays(arrays, names)

    return udfs.arrow_udf(sparknorm_arrow, _result_type(list(scorer.outputs)))  # type: ignore[call-overload]


@dataclasses.dataclass
class _PandasScorer:
    scorer: Scorer

    def __call__(self, columns: Iterator[Any]) -> Iterator[Any]:
        for arrays, _ in self.scorer.stream(map(to_arrow, columns), from_pandas=True):
            series = {f"c{i}": array.to_pandas() for i, array in enumerate(arrays)}
            yield series["c0"] if len(series) == 1 else pd.DataFrame(series)


def pandas_udf(scorer: Scorer) -> Any:
    """Works on every Spark version. Vectors come as arrays, for `finished` to wrap."""
    outputs = [
        out._replace(kind="array<double>") if out.kind == VECTOR else out for out in scorer.outputs
    ]
    receive = ship(_PandasScorer(dataclasses.replace(scorer, outputs=outputs)))

    def sparknorm_pandas(columns: Iterator[pd.Series]) -> Iterator[pd.Series]:
        yield from receive()(columns)

    return udfs.pandas_udf(sparknorm_pandas, _result_type(outputs))  # type: ignore[call-overload]


def unpacked(result: Column, outputs: list[Output], *, from_pandas: bool) -> list[Column]:
    """The output columns within what a UDF returned."""
    parts = [result] if len(outputs) == 1 else [result[f"c{i}"] for i in range(len(outputs))]
    pairs = zip(parts, outputs, strict=True)
    return [as_vector(part) if from_pandas and out.kind == VECTOR else part for part, out in pairs]


def as_vector(array: Column) -> Column:
    return sf.when(array.isNotNull(), array_to_vector(array))


def through_udf(
    df: DataFrame, source: Source, scorer: Scorer, *, pandas: bool, once: bool
) -> tuple[DataFrame, list[Column]]:
    """`df` with a scratch column, and the outputs in terms of it."""
    udf = pandas_udf(scorer) if pandas else arrow_udf(scorer)
    # Spark would run a deterministic UDF a second time for the filter that drops invalid rows.
    udf = udf.asNondeterministic() if once else udf
    name = scratch_name()
    scored = _as_rows(df, source).withColumn(name, udf(source.column()))
    return scored, unpacked(sf.col(name), list(scorer.outputs), from_pandas=pandas)


def _as_rows(df: DataFrame, source: Source) -> DataFrame:
    """Put a filter that keeps every row between a file scan and the UDF.

    Fed columnar batches, Spark 4.3 turns the UDF's results into rows, columns and rows again,
    which doubles the time of the whole job.
    """
    if spark_version(df.sparkSession) < (4, 2):
        return df
    return df.where(sf.hash(source.columns[0].isNull()) != 0)


@dataclasses.dataclass
class _BatchScorer:
    scorer: Scorer
    inputs: list[int]
    names: list[str]

    def __call__(self, batches: Iterator[Any]) -> Iterator[Any]:
        reader = Reader(self.scorer.spec)
        for batch in batches:
            parts = [batch.column(index) for index in self.inputs]
            column = (
                parts[0]
                if len(parts) == 1
                else pa.StructArray.from_arrays(parts, [f"c{i}" for i in range(len(parts))])
            )
            start = 0
            for arrays, valid in self.scorer.tiles(reader, column):
                passed = batch.slice(start, len(valid)).columns
                yield pa.RecordBatch.from_arrays([*passed, *arrays], self.names)
                start += len(valid)


def through_map_in_arrow(
    df: DataFrame, source: Source, scorer: Scorer
) -> tuple[DataFrame, list[Column]]:
    """Zero-copy on any Spark version, but every column makes the trip."""
    added = [st.StructField(scratch_name(), out.spark_type) for out in scorer.outputs]
    schema = st.StructType([*df.schema.fields, *added])
    positions = {name.lower(): index for index, name in enumerate(df.columns)}
    inputs = [positions[name.strip("`").lower()] for name in source.spec.names]
    receive = ship(_BatchScorer(scorer, inputs, schema.names))
    scored = df.mapInArrow(lambda batches: receive()(batches), schema)
    return scored, [sf.col(field.name) for field in added]
