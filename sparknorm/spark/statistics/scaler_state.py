"""Fitting and updating a scaler, whose groups lie on the driver while they are few."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.errors import ConfigError, DataError, SparknormWarning
from sparknorm.nn.norms.column_scaler import ColumnScaler
from sparknorm.spark.columns.groups import key_schema, local_table
from sparknorm.spark.platform import internals
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.statistics import summaries
from sparknorm.spark.statistics.batch_norm import DRIVER_BYTES, FEWEST_TASKS, check_heap
from sparknorm.spark.statistics.summaries import PARAMETER_SCHEMA, SUMMARY_SCHEMA, Rows
from sparknorm.summaries.histograms import FINE, Resolution
from sparknorm.summaries.summary import Packed, Summary

# Summaries of up to this size leave the cluster after a fit, so that the model outlives executors.
FEW_BYTES = 4 << 20
# The parameters of up to so many groups, and groups times columns, may pass through the driver.
MOST_GROUPS, MOST_CELLS = 100_000, 1_000_000
# The most that `self_contained` brings to the driver.
MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class ScalerState:
    """A fitted `scaler`. With a `table`, that has a row for each group, and the scaler need not."""

    scaler: ColumnScaler
    table: DataFrame | None = None
    table_groups: int = 0
    table_bytes: int = 0
    # Whether the table is read from a saved model, and not held by the executors.
    is_in_files: bool = False

    @property
    def is_broadcast(self) -> bool:
        groups = self.table_groups
        return groups <= MOST_GROUPS and groups * self.scaler.width <= MOST_CELLS

    @cached_property
    def whole(self) -> Packed:
        return self.scaler.summaries()[0]

    @cached_property
    def module(self) -> ColumnScaler:
        """The scaler with the parameters of its groups, unless they are too many."""
        if self.table is None or self.scaler.keys is not None or not self.is_broadcast:
            return self.scaler
        rows = self.parameter_table(self.table.sparkSession).collect()
        return self.scaler.with_parameters({row[:-4]: np.array(row[-4:-1], float) for row in rows})

    def self_contained(self) -> ColumnScaler:
        """The scaler with the summaries of its groups as well, so that one file can hold it."""
        if self.table is None:
            return self.scaler
        if not self.is_broadcast or self.table_bytes > MOST_BYTES:
            raise ConfigError(
                f"the statistics of {self.table_groups:,} groups are too large for one file; "
                "save them under a name without an ending, as a folder"
            )
        table = self.summary_table(self.table.sparkSession)
        rows = table.collect() if self.table_bytes <= FEW_BYTES else table.toLocalIterator()
        groups = {row[:-3]: Packed(*map(bytes, row[-2:])) for row in rows}
        return self.scaler.fitted(self.whole, groups)

    def summary_table(self, spark: SparkSession) -> DataFrame:
        """The keys and the summary of each group, or without groups that of the whole table."""
        scaler = self.scaler
        schema = [*key_schema(scaler.key_kinds), *SUMMARY_SCHEMA]
        if self.table is not None:
            return self.table.select(*(field.split()[0] for field in schema))
        if not scaler.group_columns:
            return self.whole_table(spark)
        pairs = zip(scaler.keys or (), scaler.summaries()[1:], strict=True)
        return local_table(spark, schema, [(*key, False, *packed) for key, packed in pairs])

    def whole_table(self, spark: SparkSession) -> DataFrame:
        """One row, with the summary of all rows."""
        keys = key_schema(self.scaler.key_kinds)
        row = (*[None] * len(keys), True, *self.whole)
        return local_table(spark, [*keys, *SUMMARY_SCHEMA], [row])

    def parameter_table(self, spark: SparkSession) -> DataFrame:
        """The keys, the parameters and the size of each group. A broadcast needs no true size."""
        schema = [*key_schema(self.scaler.key_kinds), *PARAMETER_SCHEMA]
        if self.table is not None:
            return self.table.select(*(field.split()[0] for field in schema))
        table = self.scaler.table[1:]
        with_nulls = np.ma.masked_invalid(table).tolist()
        pairs = zip(self.scaler.keys or (), with_nulls, strict=True)
        return local_table(spark, schema, [(*key, *values, 1) for key, values in pairs])


def fit_scaler(rows: Rows, scaler: ColumnScaler, earlier: ScalerState | None = None) -> ScalerState:
    """A scaler like this one for these rows, and for those that `earlier` has seen."""
    recipe = scaler.recipe
    whole, each = recipe.resolution(of_groups=False), recipe.resolution(of_groups=True)
    check_heap(rows.df, scaler.width, 8 * _usual_bytes(whole))
    with plain_errors():
        if scaler.group_columns:
            state, rough = _by_group(rows, scaler, earlier, whole, each)
        else:
            summary = _without_groups(rows, scaler, earlier, whole)
            state = ScalerState(scaler.fitted(summary.pack()[0], {}))
            rough = bool(recipe.is_rough(summary).any())
    if (is_empty := np.isnan(state.scaler.table[0, 0])).any():
        name = scaler.value_names[is_empty.argmax()]
        raise DataError(f"column {name!r} has no values to take statistics from")
    if rough:
        warnings.warn(
            "most values of a column lie in a band that is narrow beside its mean, and many others "
            "far from it, so its interquartile range is known only roughly; subtract the band's "
            "level from the column first",
            SparknormWarning,
            stacklevel=2,
        )
    return state


def _usual_bytes(resolution: Resolution) -> int:
    """Of the summary of one column of a large table."""
    return 100_000 if resolution == FINE else 1500


def _no_rows(rows: Rows) -> DataError:
    return DataError(f"{rows.spec.label} has no rows to take statistics from")


def _without_groups(
    rows: Rows,
    scaler: ColumnScaler,
    earlier: ScalerState | None,
    whole: Resolution,
) -> Summary:
    affordable = DRIVER_BYTES // (scaler.width * _usual_bytes(whole))
    if affordable >= FEWEST_TASKS:
        rows = rows._replace(df=rows.df.coalesce(affordable))
    parts = summaries.summarized(rows, scaler, whole, whole)
    if affordable < FEWEST_TASKS:
        parts = summaries.merged(parts, (), whole, whole, None)
    samples = [Packed(bytes(row.moments), bytes(row.histograms)) for row in parts.collect()]
    samples += [earlier.whole] if earlier else []
    if not samples:
        raise _no_rows(rows)
    return Summary.merged([Summary.unpack(samples)], whole)


def _by_group(
    rows: Rows,
    scaler: ColumnScaler,
    earlier: ScalerState | None,
    whole: Resolution,
    each: Resolution,
) -> tuple[ScalerState, bool]:
    """The state, and whether any quartiles are rough."""
    parts, spark = summaries.summarized(rows, scaler, whole, each), rows.df.sparkSession
    if earlier is not None:
        parts = parts.union(earlier.summary_table(spark)).union(earlier.whole_table(spark))
    table = internals.materialized(
        summaries.merged(parts, scaler.key_kinds, whole, each, scaler.recipe)
    )
    count, size, rough, moments, histograms = table.selectExpr(
        "count(*)",
        "sum(length(moments) + length(histograms))",
        "any(is_rough)",
        "max(IF(is_whole, moments, NULL))",
        "max(IF(is_whole, histograms, NULL))",
    ).collect()[0]
    if not count:
        raise _no_rows(rows)
    fitted = scaler.fitted(Packed(bytes(moments), bytes(histograms)), None)
    groups = table.where(~sf.col("is_whole")).drop("is_rough")
    state = ScalerState(fitted, groups, count - 1, size)
    if size <= FEW_BYTES and state.is_broadcast:
        state = ScalerState(state.self_contained())
    return state, rough
