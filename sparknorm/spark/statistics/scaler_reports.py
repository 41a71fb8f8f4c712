"""A scaler's statistics, and the drift of new rows from them, by group and column."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.arrays import Array
from sparknorm.errors import SchemaError
from sparknorm.nn.norms.column_scaler import ColumnScaler
from sparknorm.spark.columns import groups
from sparknorm.spark.platform import internals
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.statistics import summaries
from sparknorm.spark.statistics.scaler_state import ScalerState
from sparknorm.spark.statistics.summaries import list_array, on_workers, packed_in
from sparknorm.summaries.drift import Drift
from sparknorm.summaries.histograms import FINE
from sparknorm.summaries.summary import Packed, Summary

_STATISTICS = (
    "column string",
    "count bigint",
    "nulls bigint",
    *(f"{name} double" for name in ("mean", "variance", "min", "max")),
)
_MEASURES = "mean_shift deviation_ratio null_share fitted_null_share psi unseen_share"
DRIFT_SCHEMA = ("column string", "count bigint", *(f"{name} double" for name in _MEASURES.split()))
# What a picture of the drift needs besides: where each bin but the first begins, or else the
# bins' names, and their counts.
BIN_SCHEMA = (
    "bin_edges array<double>",
    "bin_names array<string>",
    "fitted_bins array<bigint>",
    "new_bins array<bigint>",
)
BIN_COLUMNS = [field.split()[0] for field in BIN_SCHEMA]


def statistics_of(spark: SparkSession, state: ScalerState) -> DataFrame:
    scaler = state.scaler
    job = _Statistics(scaler.value_names, scaler.ddof)
    return _report(state.summary_table(spark), job, scaler, _STATISTICS)


def drift_of(rows: summaries.Rows, state: ScalerState) -> DataFrame:
    """It reads the rows now. The result has the columns of `DRIFT_SCHEMA` and `BIN_SCHEMA`."""
    scaler, kinds = state.scaler, state.scaler.key_kinds
    parts = summaries.summarized(rows, scaler, None if kinds else FINE, FINE)
    new = summaries.merged(parts, kinds, FINE, FINE, None)
    if kinds:
        keys = groups.key_names(kinds)
        fitted = state.summary_table(rows.df.sparkSession).drop("is_whole")
        fitted = fitted.toDF(*keys, "fitted_moments", "fitted_histograms").hint("merge")
        new = groups.left_join(new, list(map(sf.col, keys)), fitted)
    job = _Drift(scaler.value_names, scaler.ddof, len(kinds), state.whole)
    with plain_errors():
        return internals.materialized(_report(new, job, scaler, [*DRIFT_SCHEMA, *BIN_SCHEMA]))


def _report(table: DataFrame, job: Any, scaler: ColumnScaler, schema: Sequence[str]) -> DataFrame:
    """The rows that `job` makes, with the keys under the names and types of the group columns."""
    names, kinds = [field.split()[0] for field in schema], scaler.key_kinds
    for name in scaler.group_columns:
        if name.lower() in names:
            raise SchemaError(f"the report has its own column {name!r}; rename the group column")
    rows = on_workers(table, job, [*groups.key_schema(kinds), *schema])
    keys = (
        groups.as_given(sf.col(key), kind, scaler.types[name]).alias(name)
        for key, kind, name in zip(
            groups.key_names(kinds), kinds, scaler.group_columns, strict=True
        )
    )
    return rows.select(*keys, *names)


def _rows_by_cell(keys: Sequence[Any], names: list[str], columns: Sequence[Array]) -> list[Any]:
    """The keys, the name of the column, and these values with null for NaN."""
    group, place = np.divmod(np.arange(len(columns[0])), len(names))
    values = (pa.array(column, from_pandas=True) for column in columns)
    return [*(key.take(group) for key in keys), pa.array(names).take(place), *values]


@dataclass
class _Statistics:
    names: list[str]
    ddof: int

    def __call__(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        for batch in batches:
            *keys, _, packed, histograms = batch.columns
            moments = Summary.unpack(packed_in(packed, histograms)).moments
            extremes = np.where(moments.count > 0, [moments.lowest, moments.highest], np.nan)
            counts = moments.count, moments.gaps
            values = [*counts, moments.mean, moments.variance(self.ddof), *extremes]
            yield _rows_by_cell(keys, self.names, values)


@dataclass
class _Drift:
    """A group that was not fitted is compared with the `whole` table, by which it is scaled."""

    names: list[str]
    ddof: int
    key_count: int
    whole: Packed

    def __call__(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        step = max(summaries.SLAB_VALUES // len(self.whole.histograms), 1)
        for batch in batches:
            # Each unseen group takes a copy of the whole table's summary.
            has_unseen = self.key_count and batch.columns[-1].null_count
            size = step if has_unseen else len(batch)
            yield from (self._rows(batch.slice(at, size)) for at in range(0, len(batch), size))

    def _rows(self, batch: Any) -> list[Any]:
        keys, (_, *packed) = batch.columns[: self.key_count], batch.columns[self.key_count :]
        known = packed_in(*packed[2:]) if keys else [self.whole]
        fitted = Summary.unpack([self.whole if one.moments is None else one for one in known])
        drift = Drift.between(fitted, Summary.unpack(packed_in(*packed[:2])), self.ddof)
        unseen = np.repeat([float(one.moments is None) for one in known], len(self.names))
        measures = [getattr(drift, name) for name in _MEASURES.split()[:-1]]
        return [
            *_rows_by_cell(keys, self.names, [drift.values, *measures, unseen]),
            list_array(drift.edges),
            pa.nulls(len(unseen), pa.list_(pa.string())),
            list_array(drift.fitted_counts),
            list_array(drift.counts),
        ]
