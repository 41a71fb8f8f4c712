"""One worker's rows, of any types, in the order of their hashes."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from sparknorm.arrays import Array, Shape
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.signature import BYTES, FLOAT, INTEGER, TEXT, TensorType, object_array
from sparknorm.optim.data.record_store import RecordStore
from sparknorm.optim.data.virtual_shards import shards_of

_SCAN_BYTES = 1 << 20


class Rows(NamedTuple):
    """`x` is one batch, or for a net with several inputs a tuple of them."""

    x: Value
    target: Array
    weights: Array

    def select(self, rows: Array | slice) -> "Rows":
        pick = itemgetter(rows)
        return Rows(map_arrays(pick, self.x), pick(self.target), pick(self.weights))


class RowTypes(NamedTuple):
    """`inputs` has a `TensorType` in place of each batch of `Rows.x`. Floats have `dtype`."""

    dtype: np.dtype[np.floating]
    inputs: Value
    target: Shape


class Shard:
    """Each row is one record, which points into a heap for any value whose length varies.

    `virtual_sizes` counts the rows in each of the fit's virtual shards, and `id_counts` has the
    largest value of each integer input, plus 1.
    """

    def __init__(
        self,
        types: RowTypes,
        virtual_shards: int,
        budget_bytes: int,
        folder: str | None = None,
        encrypt: bool = False,
    ) -> None:
        self.types = types
        self._inputs: list[TensorType] = arrays_in(types.inputs)
        fields: list[Any] = [
            (str(i), "i8", (2,)) if _in_heap(kind) else (str(i), self._dtype(kind), kind.shape)
            for i, kind in enumerate(self._inputs)
        ]
        self._record = np.dtype([*fields, ("target", "f8", types.target), ("weights", "f8")], True)
        heap_bytes = budget_bytes * 3 // 4 if any(map(_in_heap, self._inputs)) else 0
        self._records = RecordStore(
            self._record.itemsize, budget_bytes - heap_bytes, folder, encrypt
        )
        self._heap = RecordStore(1, heap_bytes, folder, encrypt)
        self.virtual_sizes = np.zeros(virtual_shards, np.int64)
        self.id_counts = np.zeros(len(self._inputs), np.int64)
        self.checksum = 0

    def __len__(self) -> int:
        return len(self._records)

    def _dtype(self, kind: TensorType) -> np.dtype[Any]:
        return {FLOAT: self.types.dtype, INTEGER: np.dtype("i8")}.get(kind.kind, np.dtype("u1"))

    def append(self, rows: Rows, hashes: Array) -> None:
        """Adding 0 turns -0.0 into 0.0: the two hash and sort alike, so they come in any order."""
        if not len(hashes):
            return
        records = np.zeros(len(hashes), self._record)
        for i, (kind, values) in enumerate(zip(self._inputs, arrays_in(rows.x), strict=True)):
            if _in_heap(kind):
                records[str(i)] = self._heaped(kind, values)
            else:
                np.add(values, 0, out=records[str(i)])
            if kind.kind == INTEGER:
                ids = np.concatenate(list(values), axis=None) if values.dtype == object else values
                largest = min(int(ids.max(initial=-1)), 2**63 - 2)
                self.id_counts[i] = max(self.id_counts[i], largest + 1)
        records["target"], records["weights"] = rows.target + 0, rows.weights + 0
        self._records.append(records.view(np.uint8).reshape(len(records), -1))
        np.add.at(self.virtual_sizes, shards_of(hashes, len(self.virtual_sizes)), 1)
        weighted = hashes * (records["weights"].copy().view(np.int64) | 1)
        self.checksum = (self.checksum + int(weighted.sum())) % 2**64

    def _heaped(self, kind: TensorType, values: Array) -> Array:
        """Put the values in the heap, and return the start and the length of each."""
        if kind.kind == TEXT:
            contents = [value.encode() for value in values]
        elif kind.kind == BYTES:
            contents = list(values)
        else:
            contents = [(np.asarray(value, self._dtype(kind)) + 0).tobytes() for value in values]
        lengths = np.array([len(content) for content in contents])
        starts = len(self._heap) + np.cumsum(lengths) - lengths
        self._heap.append(np.frombuffer(b"".join(contents), np.uint8)[:, None])
        return np.column_stack([starts, lengths])

    def _from_heap(self, kind: TensorType, start: int, length: int) -> Any:
        self._heap.read_into(content := np.empty((length, 1), np.uint8), start)
        if kind.kind in (TEXT, BYTES):
            return content.tobytes().decode() if kind.kind == TEXT else content.tobytes()
        return content.reshape(-1).view(self._dtype(kind)).reshape(-1, *(kind.shape or ())[1:])

    def take(self, indices: Array) -> Rows:
        records = self._records.take(indices).reshape(-1).view(self._record)
        parts = [
            object_array([self._from_heap(kind, *span) for span in records[str(i)].tolist()])
            if _in_heap(kind)
            else np.ascontiguousarray(records[str(i)])
            for i, kind in enumerate(self._inputs)
        ]
        x = tuple(parts) if isinstance(self.types.inputs, tuple) else parts[0]
        return Rows(x, *(np.ascontiguousarray(records[name]) for name in ("target", "weights")))

    @property
    def mean_row_bytes(self) -> int:
        return self._record.itemsize + len(self._heap) // max(len(self), 1)

    def scan(self, batch_size: int) -> Iterator[tuple[int, Rows]]:
        """Each virtual shard's number with its rows, in pieces that any worker would cut alike."""
        ends = np.cumsum(self.virtual_sizes)
        for shard, (first, end) in enumerate(zip(ends - self.virtual_sizes, ends, strict=True)):
            for start in range(first, end, batch_size):
                yield shard, self.take(np.arange(start, min(start + batch_size, end)))

    def targets(self) -> Iterator[Array]:
        """The targets of all rows, in pieces."""
        step = max(_SCAN_BYTES // self._record.itemsize, 1)
        for start in range(0, len(self), step):
            records = np.empty((min(step, len(self) - start), self._record.itemsize), np.uint8)
            self._records.read_into(records, start)
            yield records.reshape(-1).view(self._record)["target"]

    def close(self) -> None:
        self._records.close()
        self._heap.close()


def _in_heap(kind: TensorType) -> bool:
    return kind.varies or kind.kind in (TEXT, BYTES)
