"""One task of a table that workers write: it scores its rows and writes them as one file."""

import socket
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext

from sparknorm.errors import ConfigError
from sparknorm.frames.scorer import Scorer
from sparknorm.frames.streaming import scored_tiles
from sparknorm.frames.typed_readers import as_sent
from sparknorm.models.tasks import class_names
from sparknorm.spark.parquet.checksums import write_checksums
from sparknorm.spark.parquet.fetching import RowFetcher
from sparknorm.spark.parquet.files import StoredColumn
from sparknorm.spark.parquet.row_groups import read_groups
from sparknorm.spark.parquet.write_options import FileFormat
from sparknorm.spark.scoring.origins import ClassNaming

# The column in which Spark says where each row lies, if any column is read from the files.
LOCATOR = "locator"
# Filling a dictionary of the usual 1 MiB with floats that never repeat takes a third of the time.
_DICTIONARY_BYTES = 128 << 10

# Some rows, as an Arrow array under the key of each column.
Rows = dict[str, Any]


@dataclass
class PartWriter:
    """All that a task needs. Columns that come in go by keys, since their names may be anything."""

    scorer: Scorer
    skip: bool
    # The column that holds all outputs as its fields, or None if each has its own column.
    struct: str | None
    naming: ClassNaming | None
    input_keys: list[str]
    # For each column of the table that is not an output, its key.
    kept: dict[str, str]
    # The columns that the task reads from the input's files. Spark sends the others.
    fetched: dict[str, StoredColumn]
    # Whether those are all, and Spark sends only enough locators to name each row group.
    reads_groups: bool
    # The Vectors that Spark sends, which come with empty indices where they are dense.
    sent_vectors: list[str]
    format: FileFormat
    row_group_bytes: int
    folder: Path

    def __call__(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Write the file under a name that no other attempt has, and give that name."""
        tables = _row_groups(self._scored(batches), self.row_group_bytes)
        if (first := next(tables, None)) is None:
            return
        if not self.folder.is_dir():
            raise ConfigError(
                f"the executor on {socket.gethostname()} cannot see {self.folder.parents[1]}; "
                "write to a file system that the driver and all executors share"
            )
        task = TaskContext.get()
        groups = chain([first], tables)
        del first
        name = write_part(self.folder, task.partitionId() if task else 0, self.format, groups)
        yield pa.RecordBatch.from_pydict({"name": [name]})

    def _scored(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The rows of the table, a tile at a time."""
        waiting: deque[Rows] = deque()

        def inputs() -> Iterator[Any]:
            for rows in self._rows(batches):
                waiting.append(rows)
                columns = [rows[key] for key in self.input_keys]
                yield as_sent(self.scorer.spec, iter(columns)) if columns[1:] else columns[0]

        # A tile never has rows of two inputs.
        for outputs in scored_tiles(self.scorer, inputs()):
            count, rows = len(outputs[0]), waiting.popleft()
            if count < len(rows[self.input_keys[0]]):
                waiting.appendleft({key: array.slice(count) for key, array in rows.items()})
            columns = {name: rows[key].slice(0, count) for name, key in self.kept.items()}
            columns |= self._named(outputs)
            arrays = [columns[field.name].cast(field.type) for field in self.format.schema]
            batch = pa.RecordBatch.from_arrays(arrays, schema=self.format.schema)
            drops = self.skip and outputs[0].null_count
            yield batch.filter(outputs[0].is_valid()) if drops else batch

    def _rows(self, batches: Iterable[Any]) -> Iterator[Rows]:
        """What Spark sends, with the columns from the files beside it."""
        if self.reads_groups:
            locators = (batch.column(LOCATOR) for batch in filter(len, batches))
            for arrays in read_groups(list(self.fetched.values()), locators):
                yield dict(zip(self.fetched, arrays, strict=True))
            return
        with RowFetcher(list(self.fetched.values())) as fetcher:
            for batch in filter(len, batches):
                sent = dict(zip(batch.schema.names, batch.columns, strict=True))
                sent |= {key: _as_spark_stores_them(sent[key]) for key in self.sent_vectors}
                if not self.fetched:
                    yield sent
                    continue
                start = 0
                for arrays in fetcher.fetch(sent.pop(LOCATOR)):
                    count = len(arrays[0])
                    rows = {key: array.slice(start, count) for key, array in sent.items()}
                    yield rows | dict(zip(self.fetched, arrays, strict=True))
                    start += count

    def _named(self, outputs: list[Any]) -> dict[str, Any]:
        names = [output.name for output in self.scorer.outputs]
        if self.struct is None:
            named = dict(zip(names, outputs, strict=True))
            if self.naming is not None:
                column, output, classes = self.naming
                named[column] = class_names(classes, named[output])
            return named
        return {self.struct: pa.StructArray.from_arrays(outputs, names, mask=outputs[0].is_null())}


def write_part(folder: Path, index: int, form: FileFormat, row_groups: Iterable[Any]) -> str:
    """Write one file of a table, with Hadoop's checksums beside it, and give its name."""
    path = folder / f"part-{index:05}-{uuid.uuid4()}.parquet"
    # pyarrow leaves NaN out of a column's maximum, but for Spark NaN is the greatest number. With
    # such statistics, a filter would skip rows. A name with a dot could mean a nested field.
    summarized = [
        field.name
        for field in form.schema
        if not (pa.types.is_nested(field.type) or pa.types.is_floating(field.type))
        and "." not in field.name
    ]
    with (
        pa.OSFile(str(path), "wb") as file,
        pq.ParquetWriter(
            file,
            form.schema,
            compression=form.codec,
            write_statistics=summarized,
            dictionary_pagesize_limit=_DICTIONARY_BYTES,
        ) as writer,
    ):
        for table in row_groups:
            writer.write_table(table, row_group_size=len(table))
    write_checksums(path)
    return path.name


def _row_groups(batches: Iterable[Any], limit: int) -> Iterator[Any]:
    """The batches gathered into tables of about `limit` bytes. None of these is empty."""
    gathered, size = [], 0
    for batch in filter(len, batches):
        gathered.append(batch)
        size += batch.nbytes
        if size >= limit:
            yield pa.Table.from_batches(gathered)
            gathered, size = [], 0
    if gathered:
        yield pa.Table.from_batches(gathered)


def _as_spark_stores_them(vectors: Any) -> Any:
    """Vectors with null indices where they are dense."""
    kinds, sizes, indices, values = vectors.flatten()
    dense = kinds.fill_null(1).to_numpy() == 1
    indices = indices.take(pa.array(np.arange(len(dense)), mask=dense))
    names = [field.name for field in vectors.type]
    return pa.StructArray.from_arrays(
        [kinds, sizes, indices, values], names, mask=vectors.is_null()
    )
