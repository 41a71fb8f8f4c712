"""The ways from a DataFrame into a `Scorer` and back."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st
from pyspark.sql.pandas import functions as udfs

from sparknorm.spark.columns import Source, element_of, scratch_name
from sparknorm.spark.pandas_bridge import to_arrow
from sparknorm.spark.reader import Reader
from sparknorm.spark.scoring import Scorer
from sparknorm.spark.session import spark_version
from sparknorm.spark.shipping import ship
from sparknorm.spark.writer import Output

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


def has_arrow_udf(spark: SparkSession | None) -> bool:
    return hasattr(udfs, "arrow_udf") and (spark is None or spark_version(spark) >= (4, 1))


def survives_arrow(df: DataFrame) -> bool:
    """Whether every column may travel through Python, as `mapInArrow` makes it."""
    kinds = [element_of(field.dataType)[0] for field in df.schema.fields]
    distinct = len({name.lower() for name in df.columns}) == len(kinds)
    return distinct and not df.isStreaming and all(isinstance(k, _ROUND_TRIPS) for k in kinds)


def _result_type(outputs: Sequence[Output], *, pandas: bool) -> st.DataType:
    # pandas cannot tell NaN from null.
    kinds = [out.travel_type(contains_null=pandas) for out in outputs]
    fields = [st.StructField(f"c{i}", kind) for i, kind in enumerate(kinds)]
    return kinds[0] if len(kinds) == 1 else st.StructType(fields)


def _arrow_udf(scorer: Scorer) -> Any:
    """Zero-copy, and the other columns stay in the JVM. Several outputs come as a struct."""
    receive = ship(scorer)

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
            series = {f"c{i}": array.to_pandas() for i, array in enumerate(arrays)}
            yield series["c0"] if len(series) == 1 else pd.DataFrame(series)


def _pandas_udf(scorer: Scorer) -> Any:
    """Works on every Spark version."""
    scorer = dataclasses.replace(scorer, outputs=[out.as_array for out in scorer.outputs])
    receive = ship(_PandasScorer(scorer))

    def sparknorm_pandas(columns: Iterator[pd.Series]) -> Iterator[pd.Series]:
        yield from receive()(columns)

    return udfs.pandas_udf(sparknorm_pandas, _result_type(scorer.outputs, pandas=True))  # type: ignore[call-overload]


def udf_of(scorer: Scorer, *, pandas: bool) -> Any:
    return _pandas_udf(scorer) if pandas else _arrow_udf(scorer)


def unpacked(result: Column, outputs: Sequence[Output], *, pandas: bool) -> list[Column]:
    """The output columns within what a UDF returned."""
    parts = [result] if len(outputs) == 1 else [result[f"c{i}"] for i in range(len(outputs))]
    return list(map(Output.from_array if pandas else Output.finished, outputs, parts))


def through_udf(
    df: DataFrame, source: Source, scorer: Scorer, *, pandas: bool, once: bool
) -> tuple[DataFrame, list[Column]]:
    """`df` with a scratch column, and the outputs in terms of it."""
    udf = udf_of(scorer, pandas=pandas)
    # Spark would run a deterministic UDF a second time for the filter that drops invalid rows.
    udf = udf.asNondeterministic() if once else udf
    name = scratch_name()
    result = udf(source.column())
    scored = df.withColumn(name, result if source.spec.in_parquet else fed_by_rows(result))
    return scored, unpacked(sf.col(name), scorer.outputs, pandas=pandas)


def fed_by_rows(result: Column) -> Column:
    """`result`, the output of a UDF, with a projection between the UDF and a file scan.

    Fed columnar batches, a UDF in Spark 4.3 fails if any column is a Vector, and otherwise takes
    twice as long. This condition always holds. Spark cannot fold the lambda to a constant, and
    computes what `nullif` reads twice in a projection of its own.
    """
    return sf.when(sf.expr("nullif(exists(array(0), zero -> zero = 0), false)"), result)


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
            for tile in reader.tiles(column):
                passed = batch.slice(start, len(tile.valid)).columns
                yield pa.RecordBatch.from_arrays([*passed, *self.scorer.encoded(tile)], self.names)
                start += len(tile.valid)


def through_map_in_arrow(
    df: DataFrame, source: Source, scorer: Scorer
) -> tuple[DataFrame, list[Column]]:
    """Zero-copy on any Spark version, but every column makes the trip."""
    added = [
        st.StructField(scratch_name(), out.travel_type(contains_null=False))
        for out in scorer.outputs
    ]
    schema = st.StructType([*df.schema.fields, *added])
    positions = {name.lower(): index for index, name in enumerate(df.columns)}
    inputs = [positions[name.strip("`").lower()] for name in source.spec.names]
    receive = ship(_BatchScorer(scorer, inputs, schema.names))
    scored = df.mapInArrow(lambda batches: receive()(batches), schema)
    return scored, [
        out.finished(sf.col(f.name)) for out, f in zip(scorer.outputs, added, strict=True)
    ]
