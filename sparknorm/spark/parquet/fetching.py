"""Reading a tensor column straight from its Parquet files, so that it never crosses the JVM.

Spark converts arrays to Arrow one number at a time, which costs more than all the maths. On this
route Spark still plans the scan, with its splits and filters, but sends only a locator for each
row: the file's URI, the row's position, and the size and time with which the file was listed.
The worker then reads those rows with pyarrow.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.spark.parquet.files import StoredColumn, VettedFile


class _ListedFile(NamedTuple):
    uri: str
    size: int
    time: int


def fetch(column: StoredColumn, locators: Iterable[pa.Array]) -> Iterator[pa.Array]:
    """The values of `column` for the located rows, in their order, a few megabytes at a time."""
    with RowFetcher([column]) as fetcher:
        for batch in locators:
            for (values,) in fetcher.fetch(batch):
                yield values


class RowFetcher:
    """Reads some columns of located rows, and keeps the last file open for the next rows."""

    def __init__(self, columns: Sequence[StoredColumn]) -> None:
        self._columns = columns
        self._open = ExitStack()
        self._current: tuple[_ListedFile, _Cursor] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._open.close()

    def fetch(self, locators: pa.StructArray) -> Iterator[list[pa.Array]]:
        """An array for each column, for a few megabytes of these rows at a time, in their order."""
        for listed, rows in runs_by_file(locators):
            cursor = self._cursor_of(listed)
            if not cursor.file.names:
                yield [pa.nulls(len(rows))] * len(self._columns)
                continue
            for batch in cursor.take(rows):
                found = dict(zip(batch.schema.names, batch.columns, strict=True))
                yield [found.get(column.name, pa.nulls(len(batch))) for column in self._columns]

    def _cursor_of(self, listed: _ListedFile) -> "_Cursor":
        if self._current is None or self._current[0] != listed:
            self._open.close()
            file = self._open.enter_context(VettedFile(listed.uri, self._columns))
            file.check_unchanged(listed.size, listed.time)
            self._current = listed, _Cursor(file)
        return self._current[1]


def runs_by_file(locators: pa.StructArray) -> Iterator[tuple[_ListedFile, Array]]:
    """For each run of rows from one file: that file, and the rows' positions in it."""
    uris, rows, sizes, times = locators.flatten()
    start = 0
    for end in pc.run_end_encode(uris).run_ends.to_pylist():
        listed = _ListedFile(uris[start].as_py(), sizes[start].as_py(), times[start].as_py())
        yield listed, rows[start:end].to_numpy()
        start = end


class _Cursor:
    """Goes forward through one file, and starts a row group afresh to go back or skip."""

    def __init__(self, file: VettedFile) -> None:
        self.file = file
        self._group_ends = np.cumsum(file.group_rows)
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._chunk: pa.RecordBatch = pa.nulls(0)
        self._start = self._group_end = 0

    def take(self, rows: Array) -> Iterator[pa.RecordBatch]:
        for run in np.split(rows, np.flatnonzero(np.diff(rows) <= 0) + 1):
            while len(run):
                self._seek(int(run[0]))
                count = np.searchsorted(run, self._start + len(self._chunk))
                wanted, run = run[:count] - self._start, run[count:]
                dense = wanted[-1] - wanted[0] + 1 == count
                yield self._chunk.slice(wanted[0], count) if dense else self._chunk.take(wanted)

    def _seek(self, row: int) -> None:
        if not self._start <= row < self._group_end:
            group = int(np.searchsorted(self._group_ends, row, side="right"))
            self._group_end = int(self._group_ends[group])
            self._start, self._chunk = self._group_end - self.file.group_rows[group], pa.nulls(0)
            self._batches = self.file.batches(group)
        while row >= self._start + len(self._chunk):
            self._start += len(self._chunk)
            self._chunk = next(self._batches)
