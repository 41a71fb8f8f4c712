"""Fitting and updating a scaler, whose groups lie on the driver while they are few."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as sf

from sparknorm.errors import ConfigError, DataError, FormatError
from sparknorm.nn.norms.column_scaler import ColumnScaler, key_of
from sparknorm.spark import internals
from sparknorm.spark.columns.groups import key_schema, keyed_table
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.statistics import summaries
from sparknorm.spark.statistics.aggregation import check_heap
from sparknorm.spark.statistics.summaries import PARAMETER_SCHEMA, SUMMARY_SCHEMA, ScalerRows
from sparknorm.summaries.exact import ExactMoments
from sparknorm.summaries.histograms import Resolution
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
    # If the table is read from a saved model, and not held by the executors: its folder and files.
    folder: str | None = None
    files: frozenset[str] = frozenset()
    # That of the rows which the fit or the update that made this state has added.
    digest: str | None = None

    @property
    def is_broadcast(self) -> bool:
        groups = self.table_groups
        return groups <= MOST_GROUPS and groups * self.scaler.width <= MOST_CELLS

    def with_saved_groups(self, spark: SparkSession, folder: str) -> ScalerState:
        """This state with the table in `folder`, which must have every group that was saved."""
        try:
            files = self._files_in(spark, folder)
            # Named one by one, since Spark Connect would list a folder anew for each job.
            table = self._reader(spark).parquet(*(f"{folder}/{name}" for name in sorted(files)))
            found = table.count()
        except Exception as error:
            cause = internals.java_cause(error)[1]
            raise FormatError(f"cannot read the scaler's groups in {folder}: {cause}") from error
        if found != self.table_groups:
            raise FormatError(
                f"{folder} has {found:,} groups, but the scaler was saved with "
                f"{self.table_groups:,}; copy it again whole"
            )
        return replace(self, table=table, folder=folder, files=files)

    def detached(self) -> ScalerState:
        """This state with a table that needs no saved files."""
        if self.folder is None:
            return self
        return replace(self, table=internals.materialized(self._checked_table()), folder=None)

    def _reader(self, spark: SparkSession) -> DataFrameReader:
        schema = [*key_schema(self.scaler.key_kinds), *SUMMARY_SCHEMA, *PARAMETER_SCHEMA]
        reader = spark.read.schema(", ".join(schema))
        return reader.options(ignoreMissingFiles=False, ignoreCorruptFiles=False)

    def _files_in(self, spark: SparkSession, folder: str) -> frozenset[str]:
        uris = self._reader(spark).parquet(folder).inputFiles()
        return frozenset(uri.rpartition("/")[2] for uri in uris)

    def _checked_table(self) -> DataFrame:
        assert self.table is not None
        if self.folder is None:
            return self.table
        with suppress(AnalysisException):
            if self._files_in(self.table.sparkSession, self.folder) == self.files:
                return self.table
        raise FormatError(
            f"the groups in {self.folder} were replaced or removed after the scaler was loaded; "
            "load it again"
        )

    @cached_property
    def whole(self) -> Packed:
        return self.scaler.summaries()[0]

    @cached_property
    def module(self) -> ColumnScaler:
        """The scaler with the parameters of its groups, unless they are too many."""
        if self.table is None or self.scaler.keys is not None or not self.is_broadcast:
            return self.scaler
        rows = self.parameter_table(self.table.sparkSession).collect()
        groups = {key_of(row[:-4]): np.array(row[-4:-1], float) for row in rows}
        return self.scaler.with_parameters(groups)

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
        groups = {key_of(row[:-3]): Packed(*map(bytes, row[-2:])) for row in rows}
        return self.scaler.fitted(self.whole, groups)

    def summary_table(self, spark: SparkSession) -> DataFrame:
        """The keys and the summary of each group, or without groups that of the whole table."""
        scaler = self.scaler
        if self.table is not None:
            return self._selected(SUMMARY_SCHEMA)
        if not scaler.group_columns:
            return self.whole_table(spark)
        pairs = zip(scaler.keys or (), scaler.summaries()[1:], strict=True)
        rows = [(*key, False, *packed) for key, packed in pairs]
        return keyed_table(spark, scaler.key_kinds, SUMMARY_SCHEMA, rows)

    def whole_table(self, spark: SparkSession) -> DataFrame:
        """One row, with the summary of all rows."""
        kinds = self.scaler.key_kinds
        return keyed_table(
            spark, kinds, SUMMARY_SCHEMA, [(*[None] * len(kinds), True, *self.whole)]
        )

    def parameter_table(self, spark: SparkSession) -> DataFrame:
        """The keys, the parameters and the size of each group. A broadcast needs no true size."""
        if self.table is not None:
            return self._selected(PARAMETER_SCHEMA)
        table = self.scaler.table[1:]
        with_nulls = np.ma.masked_invalid(table).tolist()
        pairs = zip(self.scaler.keys or (), with_nulls, strict=True)
        rows = [(*key, *values, 1) for key, values in pairs]
        return keyed_table(spark, self.scaler.key_kinds, PARAMETER_SCHEMA, rows)

    def _selected(self, schema: tuple[str, ...]) -> DataFrame:
        fields = [*key_schema(self.scaler.key_kinds), *schema]
        return self._checked_table().select(*(field.split()[0] for field in fields))


def fit_scaler(
    given: ScalerRows, scaler: ColumnScaler, earlier: ScalerState | None = None
) -> ScalerState:
    """A scaler like this one for these rows, and for those that `earlier` has seen."""
    recipe = scaler.recipe
    whole, each = recipe.resolution(of_groups=False), recipe.resolution(of_groups=True)
    check_heap(given.rows.df, scaler.width, 8 * summaries.usual_bytes(whole))
    if scaler.group_columns:
        with plain_errors():
            state = _by_group(given, scaler, earlier, whole, each)
    else:
        new = summaries.whole_summary(given, scaler, whole)
        parts = [new] if new else []
        parts += [Summary.unpack([earlier.whole])] if earlier else []
        if not parts:
            raise _no_rows(given)
        summary = Summary.merged(parts, whole)
        recipe.check_quartiles(summary, scaler.value_names)
        state = ScalerState(scaler.fitted(summary.pack()[0], {}))
    if (is_empty := np.isnan(state.scaler.table[0, 0])).any():
        name = scaler.value_names[is_empty.argmax()]
        raise DataError(f"column {name!r} has no values to take statistics from")
    before = (
        ExactMoments.unpack(earlier.whole.moments) if earlier else ExactMoments.empty(scaler.width)
    )
    return replace(state, digest=ExactMoments.unpack(state.whole.moments).digest_since(before))


def _no_rows(given: ScalerRows) -> DataError:
    return DataError(f"{given.spec.label} has no rows to take statistics from")


def _by_group(
    given: ScalerRows,
    scaler: ColumnScaler,
    earlier: ScalerState | None,
    whole: Resolution,
    each: Resolution,
) -> ScalerState:
    parts, spark = summaries.summarized(given, scaler, whole, each), given.rows.df.sparkSession
    if earlier is not None:
        parts = parts.union(earlier.summary_table(spark)).union(earlier.whole_table(spark))
    table = internals.materialized(summaries.merged(parts, scaler, whole, each, to_fit=True))
    count, size, moments, histograms = table.selectExpr(
        "count(*)",
        "sum(length(moments) + length(histograms))",
        "max(IF(is_whole, moments, NULL))",
        "max(IF(is_whole, histograms, NULL))",
    ).collect()[0]
    if not count:
        raise _no_rows(given)
    fitted = scaler.fitted(Packed(bytes(moments), bytes(histograms)), None)
    groups = table.where(~sf.col("is_whole"))
    state = ScalerState(fitted, groups, count - 1, size)
    if size <= FEW_BYTES and state.is_broadcast:
        state = ScalerState(state.self_contained())
    return state
