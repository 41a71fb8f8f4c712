"""A `Scorer` in `mapInArrow`, for a Spark without Arrow UDFs. Every column goes through Python."""

import dataclasses
from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.frames.scorer import Scorer
from sparknorm.frames.streaming import scored_tiles
from sparknorm.frames.typed_readers import as_sent
from sparknorm.spark.columns.outputs import from_travel_type, travel_type
from sparknorm.spark.columns.sources import Source, element_of, matching, scratch_name
from sparknorm.spark.platform.shipping import ship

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


def survives_arrow(df: DataFrame) -> bool:
    """Whether every column of `df` would come back from Python unchanged."""
    kinds = [element_of(field.dataType)[0] for field in df.schema.fields]
    distinct = len({name.lower() for name in df.columns}) == len(kinds)
    return distinct and not df.isStreaming and all(isinstance(k, _ROUND_TRIPS) for k in kinds)


def through_map_in_arrow(
    df: DataFrame, source: Source, scorer: Scorer
) -> tuple[DataFrame, list[Column]]:
    """`df` with a scratch column for each output, and the outputs in terms of them."""
    added = [st.StructField(scratch_name(), travel_type(out)) for out in scorer.outputs]
    schema = st.StructType([*df.schema.fields, *added])
    # A name may be quoted, or begin with the alias of its table.
    resolved = df.select(*source.references).columns
    inputs = [df.columns.index(matching(df, name)[0].name) for name in resolved]
    receive = ship(_BatchScorer(scorer, inputs, schema.names), df.sparkSession)
    scored = df.mapInArrow(lambda batches: receive()(batches), schema)
    pairs = zip(scorer.outputs, added, strict=True)
    return scored, [from_travel_type(out, sf.col(field.name)) for out, field in pairs]


@dataclasses.dataclass
class _BatchScorer:
    """Scores the columns at the positions `inputs`, and appends the outputs to each batch."""

    scorer: Scorer
    inputs: list[int]
    names: list[str]

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            column = as_sent(self.scorer.spec, map(batch.column, self.inputs))
            start = 0
            for outputs in scored_tiles(self.scorer, [column]):
                passed = batch.slice(start, len(outputs[0])).columns
                yield pa.RecordBatch.from_arrays([*passed, *outputs], self.names)
                start += len(outputs[0])
