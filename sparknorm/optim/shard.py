"""One worker's rows: in memory up to a budget, and on local disk beyond it."""

import os
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.errors import TrainingError
from sparknorm.optim.order import BUCKETS, buckets_of


class Rows(NamedTuple):
    x: Array
    target: Array
    weights: Array


class RowShapes(NamedTuple):
    dtype: np.dtype[np.floating]
    features: Shape
    target: Shape


class Shard:
    """Rows are appended in hash order and then read by index."""

    def __init__(self, shapes: RowShapes, budget_bytes: int, folder: str | None = None) -> None:
        self._record = np.dtype(
            [
                ("x", shapes.dtype, shapes.features),
                ("target", "f8", shapes.target),
                ("weights", "f8"),
            ],
            align=True,
        )
        self._capacity = budget_bytes // self._record.itemsize
        self._memory = np.empty((0, self._record.itemsize), np.uint8)
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._rows = 0
        self.bucket_counts = np.zeros(BUCKETS, np.int64)
        self.checksum = 0

    def __len__(self) -> int:
        return self._rows

    def append(self, rows: Rows, hashes: Array) -> None:
        records = np.zeros(len(hashes), self._record)
        records["x"], records["target"], records["weights"] = rows
        raw = records.view(np.uint8).reshape(len(records), self._record.itemsize)
        kept = raw[: max(self._capacity - self._rows, 0)]
        if len(kept):
            # realloc moves the pages of a large block without copying them.
            self._memory.resize((self._rows + len(kept), raw.shape[1]), refcheck=False)
            self._memory[self._rows :] = kept
        if len(kept) < len(raw):
            self._spill(raw[len(kept) :])
        self._rows += len(raw)
        np.add.at(self.bucket_counts, buckets_of(hashes), 1)
        weighted = hashes * (records["weights"].copy().view(np.int64) | 1)
        self.checksum = (self.checksum + int(weighted.sum())) % 2**64

    def _spill(self, raw: Array) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.write(raw.data)
            self._file.flush()
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise TrainingError(f"cannot spill rows to {folder}: {error.strerror}") from error

    def take(self, indices: Array) -> Rows:
        if self._file is None:
            raw = self._memory.take(indices, axis=0)
        else:
            # Read, not mapped: mapped pages would count towards the worker's memory.
            raw = np.empty((len(indices), self._record.itemsize), np.uint8)
            for row, index in zip(raw, indices.tolist(), strict=True):
                if index < self._capacity:
                    row[:] = self._memory[index]
                else:
                    os.preadv(self._file.fileno(), [row.data], (index - self._capacity) * len(row))
        records = raw.reshape(-1).view(self._record)
        return Rows(*(np.ascontiguousarray(records[name]) for name in Rows._fields))

    def scan(self, batch_size: int) -> Iterator[Rows]:
        for start in range(0, self._rows, batch_size):
            yield self.take(np.arange(start, min(start + batch_size, self._rows)))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
