"""The drift of a DataFrame from the table that a `TableEncoder` was fitted on."""

from collections.abc import Iterator
from functools import partial

from pyspark.sql import DataFrame

from sparknorm.core.module import Module
from sparknorm.errors import DataError
from sparknorm.frames.drift import BIN_SCHEMA, DRIFT_SCHEMA, report_rows
from sparknorm.nn.tables.drift import Baseline, Observed, baselines_of
from sparknorm.spark.columns.groups import local_table
from sparknorm.spark.scoring.routes import Batches
from sparknorm.spark.statistics.aggregation import Codec, aggregate
from sparknorm.spark.statistics.profiles import raw_columns, raw_rows

# Of the moments and bins of one number, or of one element of an array.
_OBSERVED_BYTES = 512


def table_drift(net: Module, df: DataFrame) -> DataFrame:
    """A row for each column that the net reads, as `ScalerModel.drift` gives it with its bins."""
    baselines = baselines_of(net)
    if df.isStreaming:
        raise DataError("drift needs a DataFrame with an end; use foreachBatch on a stream")
    observed = aggregate(
        raw_rows(df, list(baselines)),
        partial(_observed, baselines),
        Codec(Observed.pack, Observed.unpack),
        _OBSERVED_BYTES * sum(len(baseline.names) for baseline in baselines.values()),
    )
    return local_table(
        df.sparkSession, [*DRIFT_SCHEMA, *BIN_SCHEMA], report_rows(baselines, observed)
    )


def _observed(baselines: dict[str, Baseline], batches: Batches) -> Iterator[tuple[str, Observed]]:
    for _, column in raw_columns(list(baselines), batches):
        for piece in column.pieces():
            yield column.name, baselines[column.name].observe(piece)
