"""The drift of a DataFrame from the table that a `TableEncoder` was fitted on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, DataError
from sparknorm.nn.tables.drift import KeyWatch, NumberWatch, Observed, watch_of
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.nn.tables.raw import columns_of
from sparknorm.spark.columns.groups import local_table
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.statistics.batch_norm import FEWEST_TASKS
from sparknorm.spark.statistics.scaler_reports import BIN_SCHEMA, DRIFT_SCHEMA
from sparknorm.spark.statistics.summaries import on_workers
from sparknorm.summaries.exact import ExactMoments

_SCHEMA = ("watch int", "moments binary", "counts binary")


def table_drift(net: Module, df: DataFrame) -> DataFrame:
    """A row for each column that the net reads, as `ScalerModel.drift` gives it with its bins."""
    if (encoder := encoder_of(net)) is None or not encoder.codings:
        raise ConfigError(
            "drift needs a net that begins with a fitted TableEncoder; for any other, fit a Scaler "
            "on its training rows"
        )
    if df.isStreaming:
        raise DataError("drift needs a DataFrame with an end; use foreachBatch on a stream")
    watches = list(map(watch_of, encoder.codings))
    columns = table_source(df, encoder.columns).converted()
    rows = df.select(*(column.alias(f"c{i}") for i, column in enumerate(columns)))
    parts = on_workers(rows.coalesce(FEWEST_TASKS), _Observer(encoder.columns, watches), _SCHEMA)
    seen: dict[int, Observed] = {}
    with plain_errors():
        for watch, packed, counts in parts.collect():
            moments = ExactMoments.unpack(bytes(packed))
            by_part = np.frombuffer(counts, "<i8").reshape(
                len(moments), len(counts) // 8 // len(moments)
            )
            _add(seen, watch, Observed(moments, by_part))
    report = [row.plain() for watch in sorted(seen) for row in watches[watch].report(seen[watch])]
    return local_table(df.sparkSession, [*DRIFT_SCHEMA, *BIN_SCHEMA], report)


def _add(seen: dict[int, Observed], watch: int, new: Observed) -> None:
    seen[watch] = seen[watch].merge(new) if watch in seen else new


@dataclass
class _Observer:
    names: list[str]
    watches: list[NumberWatch | KeyWatch]

    def __call__(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        seen: dict[int, Observed] = {}
        for batch in batches:
            columns = columns_of(pa.table(batch.columns, self.names), self.names)
            for index, watch in enumerate(self.watches):
                _add(seen, index, watch.observe(columns[index]))
        if seen:
            moments = [one.moments.pack() for one in seen.values()]
            counts = [one.counts.astype("<i8").tobytes() for one in seen.values()]
            yield [pa.array(list(seen), pa.int32()), pa.array(moments), pa.array(counts)]
