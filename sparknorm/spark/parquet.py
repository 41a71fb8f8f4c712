"""Reading a tensor column straight from its Parquet files, so that it never crosses the JVM.

Spark converts arrays to Arrow one number at a time, which costs more than all the maths. On this
route Spark still plans the scan, with its splits and filters, but sends only a locator for each
row: the file's URI, the row's position, and the size and time with which the file was listed.
The worker then reads those rows with pyarrow.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.spark.parquet_files import StoredColumn, VettedFile


def fetch(column: StoredColumn, locators: Iterable[Any]) -> Iterator[Any]:
    """The values of `column` for the located rows, in their order, a few megabytes at a time."""
    for (uri, size, time), runs in groupby(_runs_by_file(locators), key=lambda run: run[0]):
        with VettedFile(uri, [column]) as file:
            file.check_unchanged(size, time)
            cursor = _Cursor(file)
            for _, rows in runs:
                yield from cursor.take(rows) if file.names else [pa.nulls(len(rows))]


def _runs_by_file(locators: Iterable[Any]) -> Iterator[tuple[tuple[str, int, int], Array]]:
    """For each run of rows from one file: its URI, size and time, and the rows' positions."""
    for batch in locators:
        uris, rows, sizes, times = batch.flatten()
        start = 0
        for end in pc.run_end_encode(uris).run_ends.to_pylist():
            file = uris[start].as_py(), sizes[start].as_py(), times[start].as_py()
            yield file, rows[start:end].to_numpy()
            start = end


class _Cursor:
    """Goes forward through one file, and starts a row group afresh to go back or skip."""

    def __init__(self, file: VettedFile) -> None:
        self._file = file
        self._group_ends = np.cumsum(file.group_rows)
        self._batches: Iterator[Any] = iter(())
        self._chunk: Any = pa.nulls(0)
        self._start = self._group_end = 0

    def take(self, rows: Array) -> Iterator[Any]:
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
            self._start, self._chunk = self._group_end - self._file.group_rows[group], pa.nulls(0)
            self._batches = self._file.batches(group)
        while row >= self._start + len(self._chunk):
            self._start += len(self._chunk)
            self._chunk = next(self._batches).column(0)
