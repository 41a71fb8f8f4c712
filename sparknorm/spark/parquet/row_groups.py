"""Reading whole row groups of Parquet files, for a pass that takes every row in any order.

Spark still plans the scan and its splits, but sends a locator only for one row in a thousand. The
task that gets the first of those within a row group, or after its start, reads all of that group.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame

from sparknorm.spark import internals
from sparknorm.spark.parquet.fetching import runs_by_file
from sparknorm.spark.parquet.files import StoredColumn, VettedFile
from sparknorm.spark.parquet.scan import locate_all

_STRIDE = 1024
FILTERED = "the rows are filtered"


class LocatedGroups(NamedTuple):
    columns: list[StoredColumn]
    # Its one column is what `read_groups` takes.
    locators: DataFrame


def locate_groups(
    df: DataFrame, columns: Sequence[Column | str], *, at_any_cost: bool
) -> LocatedGroups | str:
    """How workers can read `columns` for all rows of `df`, or the reason why they cannot."""
    if is_filtered(df.select(*columns)):
        return FILTERED
    if isinstance(found := locate_all(df, columns, at_any_cost=at_any_cost), str):
        return found
    stored, locator = found
    return LocatedGroups(stored, thinned(df).select(locator.alias("locator")))


def is_filtered(df: DataFrame) -> bool:
    scan = internals.parquet_scan(df)
    return scan is not None and scan.is_filtered


def thinned(df: DataFrame) -> DataFrame:
    """The rows whose locators `read_groups` takes, for a located table that is not filtered."""
    return df.where(f"_metadata.row_index % {_STRIDE} = 0")


def read_groups(
    columns: Sequence[StoredColumn], locators: Iterable[pa.Array]
) -> Iterator[list[pa.Array]]:
    """An array for each column, a few megabytes at a time. A column that a file lacks is null."""
    for batch in locators:
        for listed, rows in runs_by_file(batch):
            with VettedFile(listed.uri, columns) as file:
                file.check_unchanged(listed.size, listed.time)
                ends = np.cumsum(file.group_rows)
                owners = np.minimum(ends - file.group_rows + _STRIDE - 1, ends[-1] - 1)
                # A file that the table lists twice has its locators twice.
                times = np.bincount(rows // _STRIDE, minlength=ends[-1] // _STRIDE + 1)
                for group in np.repeat(np.arange(len(ends)), times[owners // _STRIDE]).tolist():
                    yield from _arrays(file, group, columns)


def _arrays(
    file: VettedFile, group: int, columns: Sequence[StoredColumn]
) -> Iterator[list[pa.Array]]:
    if not file.names:
        yield [pa.nulls(file.group_rows[group], column.kind) for column in columns]
        return
    for batch in file.batches(group):
        yield [
            batch.column(name) if name in file.names else pa.nulls(len(batch), kind)
            for name, kind in columns
        ]
