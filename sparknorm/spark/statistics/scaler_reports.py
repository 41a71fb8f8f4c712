"""A scaler's statistics, and the drift of new rows from them, by group and column."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.errors import SchemaError
from sparknorm.frames.drift import BIN_SCHEMA, DRIFT_SCHEMA, report_arrays
from sparknorm.nn.norms.column_scaler import ColumnScaler
from sparknorm.spark import internals
from sparknorm.spark.columns import groups
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.scoring.routes import Batches
from sparknorm.spark.statistics import summaries
from sparknorm.spark.statistics.aggregation import Job, on_workers
from sparknorm.spark.statistics.scaler_state import ScalerState
from sparknorm.spark.statistics.summaries import ScalerRows, packed_in
from sparknorm.summaries.drift import compare_summaries
from sparknorm.summaries.histograms import FINE
from sparknorm.summaries.summary import Packed, Summary

_STATISTICS = (
    "column string",
    "count bigint",
    "nulls bigint",
    *(f"{name} double" for name in ("mean", "variance", "min", "max")),
)


def statistics_of(spark: SparkSession, state: ScalerState) -> DataFrame:
    scaler = state.scaler
    job = partial(_statistics, scaler.value_names, scaler.ddof)
    return _report(state.summary_table(spark), job, scaler, _STATISTICS)


def drift_of(given: ScalerRows, state: ScalerState) -> DataFrame:
    """It reads the rows now. The result has the columns of `DRIFT_SCHEMA` and `BIN_SCHEMA`."""
    scaler, keys = state.scaler, groups.key_names(state.scaler.key_kinds)
    parts = summaries.summarized(given, scaler, None if keys else FINE, FINE)
    new = summaries.merged(parts, scaler, FINE, FINE, to_fit=False)
    if keys:
        fitted = state.summary_table(new.sparkSession).drop("is_whole")
        fitted = fitted.toDF(*keys, "fitted_moments", "fitted_histograms").hint("merge")
        new = groups.left_join(new, list(map(sf.col, keys)), fitted)
    job = partial(_drift, scaler.value_names, scaler.ddof, len(keys), state.whole)
    with plain_errors():
        return internals.materialized(_report(new, job, scaler, [*DRIFT_SCHEMA, *BIN_SCHEMA]))


def _report(table: DataFrame, job: Job, scaler: ColumnScaler, schema: Sequence[str]) -> DataFrame:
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


def _by_cell(keys: Sequence[pa.Array], width: int) -> list[pa.Array]:
    """Each key once for each column."""
    return [key.take(np.arange(len(key)).repeat(width)) for key in keys]


def _statistics(names: list[str], ddof: int, batches: Batches) -> Batches:
    for *keys, _, packed, histograms in batches:
        moments = Summary.unpack(packed_in(packed, histograms)).moments
        extremes = np.where(moments.count > 0, [moments.lowest, moments.highest], np.nan)
        values = [moments.count, moments.gaps, moments.mean, moments.variance(ddof), *extremes]
        arrays = (pa.array(column, from_pandas=True) for column in values)
        yield [*_by_cell(keys, len(names)), pa.array(names * len(packed)), *arrays]


def _drift(names: list[str], ddof: int, key_count: int, whole: Packed, batches: Batches) -> Batches:
    """A group that was not fitted is compared with the `whole` table, by which it is scaled."""
    for batch in batches:
        # Each unseen group takes a copy of the whole table's summary.
        copies = max(summaries.SLAB_VALUES // len(whole.histograms), 1)
        step = copies if batch[-1].null_count else len(batch[-1])
        for start in range(0, len(batch[-1]), step):
            arrays = [array.slice(start, step) for array in batch]
            keys, (_, *packed) = arrays[:key_count], arrays[key_count:]
            known = packed_in(*packed[2:]) if keys else [whole]
            fitted = Summary.unpack([whole if one.moments is None else one for one in known])
            drift = compare_summaries(fitted, Summary.unpack(packed_in(*packed[:2])), ddof)
            unseen = np.repeat([float(one.moments is None) for one in known], len(names))
            report = report_arrays(names * len(known), drift._replace(unseen_share=unseen))
            yield [*_by_cell(keys, len(names)), *report]
