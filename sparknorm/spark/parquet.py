"""Reading a tensor column straight from its Parquet files, so that it never crosses the JVM.

Spark converts arrays to Arrow one number at a time, which costs more than all the maths. On this
route Spark still plans the scan, with its splits and filters, but sends only each row's file and
position. The worker then reads those rows with pyarrow.
"""

from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote, urlparse

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf

from sparknorm.arrays import Array
from sparknorm.spark.session import classic_context

_CHUNK_BYTES = 4 << 20
_FEWEST_ROWS = 8
_PLAIN_PARQUET = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"


def locator(df: DataFrame, column: Column) -> tuple[Column, str] | None:
    """Each row's file and position, and the column's name there, if it comes unchanged from files.

    That takes selections and filters of one uncached Parquet table on a mounted file system.
    Other file systems need credentials that only the JVM may have.
    """
    if classic_context(df.sparkSession) is None or df.isStreaming or "_metadata" in df.columns:
        return None
    plan = df.select(column)._jdf.queryExecution().withCachedData()
    wanted = plan.output().head()
    while plan.nodeName() in ("Project", "Filter", "SubqueryAlias"):
        plan = plan.child()
    if plan.nodeName() != "LogicalRelation" or not plan.outputSet().contains(wanted):
        return None
    table = plan.relation()
    if table.getClass().getSimpleName() != "HadoopFsRelation":
        return None
    roots = table.location().rootPaths()
    if (
        table.fileFormat().getClass().getName() != _PLAIN_PARQUET
        or wanted.metadata().contains("EXISTS_DEFAULT")
        or roots.isEmpty()
        or any(roots.apply(i).toUri().getScheme() != "file" for i in range(roots.size()))
        or df.sparkSession.conf.get("spark.sql.parquet.fieldId.read.enabled") == "true"
    ):
        return None
    where = sf.struct("_metadata.file_path", "_metadata.row_index")
    try:
        df.select(where)
    except AnalysisException:
        return None
    return where, wanted.name()


def fetch(name: str, locators: Iterable[Any]) -> Iterator[Any]:
    """The column `name` for the located rows, in their order, a few megabytes at a time."""
    cursor = None
    for batch in locators:
        paths, rows = pc.run_end_encode(batch.field(0)), batch.field(1).to_numpy()
        for path, part in zip(
            paths.values.to_pylist(), np.split(rows, paths.run_ends.to_numpy()), strict=False
        ):
            if cursor is None or cursor.uri != path:
                cursor = _Cursor(path, name)
            yield from cursor.take(part)


class _Cursor:
    """Goes forward through one file, and starts a row group afresh to go back or skip."""

    def __init__(self, uri: str, name: str) -> None:
        self.uri = uri
        self._file = pq.ParquetFile(
            unquote(urlparse(uri).path), buffer_size=1 << 20, pre_buffer=False
        )
        names = self._file.schema_arrow.names
        self._names = [name] if name in names else [n for n in names if n.lower() == name.lower()]
        metadata = self._file.metadata
        self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self._group_ends = np.cumsum([group.num_rows for group in self._groups])
        self._chunks: Iterator[Any] = iter(())
        self._chunk: Any = pa.nulls(0)
        self._start = self._group_end = 0

    def take(self, rows: Array) -> Iterator[Any]:
        if not self._names:  # As Spark reads a file that predates the column.
            yield pa.nulls(len(rows))
            return
        for run in np.split(rows, np.flatnonzero(np.diff(rows) <= 0) + 1):
            while len(run):
                self._seek(int(run[0]))
                count = np.searchsorted(run, self._start + len(self._chunk))
                wanted, run = run[:count] - self._start, run[count:]
                dense = wanted[-1] - wanted[0] + 1 == count
                yield self._chunk.slice(wanted[0], count) if dense else self._chunk.take(wanted)

    def _seek(self, row: int) -> None:
        if not self._start <= row < self._group_end:
            index = int(np.searchsorted(self._group_ends, row, side="right"))
            group = self._groups[index]
            self._group_end = int(self._group_ends[index])
            self._start, self._chunk = self._group_end - group.num_rows, pa.nulls(0)
            # Counted in values, since a dictionary can make a column's bytes tiny.
            values = max(group.column(i).num_values for i in range(group.num_columns))
            rows = max(_CHUNK_BYTES * group.num_rows // (8 * values), _FEWEST_ROWS)
            self._chunks = self._file.iter_batches(rows, [index], self._names, use_threads=False)
        while row >= self._start + len(self._chunk):
            self._start += len(self._chunk)
            self._chunk = next(self._chunks).column(0)
