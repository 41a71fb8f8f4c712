"""Opening a Parquet file with pyarrow, only where that is known to give what Spark would read.

The driver opens every file in this way before it chooses to bypass Spark's reader, and a worker
does so again before it reads. The conditions hold under any of Spark's settings, since those may
change between `transform` and the job.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq

from sparknorm.errors import DataError
from sparknorm.spark.parquet.checksums import checksum_path, matches_checksums

_BATCH_BYTES = 4 << 20
_FEWEST_ROWS = 8
# What both readers decode, in every supported version.
_CODECS = {"UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD"}
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}
# Lists of three levels. The two readers may take a list of two levels in different ways.
_LIST_LEVELS = (".list.element", ".list.item", ".bag.array")
_USE_SPARKS_READER = 'read the table again, or set route="arrow"'


class StoredColumn(NamedTuple):
    """A top-level column of a table, and the Arrow type in which Spark expects it."""

    name: str
    kind: pa.DataType


class UnsuitableFileError(DataError):
    """pyarrow might read this file differently from Spark."""


def local_path(uri: str) -> Path:
    """The path of a file that Spark names by this URI."""
    parts = urlsplit(uri)
    if parts.scheme != "file" or parts.netloc:
        raise UnsuitableFileError(f"{uri} is not on a mounted file system")
    return Path(unquote(parts.path))


class VettedFile:
    """An open Parquet file that stores `columns` exactly as expected, or lacks them altogether."""

    def __init__(self, uri: str, columns: Sequence[StoredColumn]) -> None:
        self.path = local_path(uri)
        with ExitStack() as on_failure:
            self._open(on_failure)
            self._vet(columns)
            on_failure.pop_all()

    def _open(self, on_failure: ExitStack) -> None:
        try:
            # pyarrow's own files do not give their descriptor in every version.
            self._handle = on_failure.enter_context(self.path.open("rb"))
            self._opened_as = self.size_and_time()
            self._file = pq.ParquetFile(
                self._handle,
                buffer_size=1 << 20,
                pre_buffer=False,
                # Hadoop's checksums cover the same bytes, and one check is enough.
                page_checksum_verification=not checksum_path(self.path).exists(),
            )
            self._schema = self._file.schema_arrow
        except (OSError, pa.ArrowException) as error:
            raise UnsuitableFileError(f"pyarrow cannot open {self.path}: {error}") from None

    def _vet(self, columns: Sequence[StoredColumn]) -> None:
        metadata = self._file.metadata
        self.footer_bytes: int = metadata.serialized_size
        # An encrypted file signs its footer. Asking for a column's details could end the process.
        if int.from_bytes(self._read_tail()[:4], "little") != self.footer_bytes:
            raise UnsuitableFileError(f"{self.path} has encrypted columns")
        self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self.group_rows: list[int] = [group.num_rows for group in self._groups]
        paths = [metadata.schema.column(i).path for i in range(metadata.num_columns)]
        by_start: dict[str, dict[int, str]] = {}
        for leaf, path in enumerate(paths):
            by_start.setdefault(path.partition(".")[0], {})[leaf] = path
        self._spellings: dict[str, list[str]] = {}
        for name in self._schema.names:
            self._spellings.setdefault(name.lower(), []).append(name)
        found = {
            name: self._vetted_leaves(name, kind, by_start.get(name.partition(".")[0], {}))
            for name, kind in columns
        }
        # The columns that the file has. Spark reads any other as nulls.
        self.names = [name for name, leaves in found.items() if leaves]
        self._leaves = [leaf for leaves in found.values() for leaf in leaves]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._handle.close()

    def size_and_time(self) -> tuple[int, int]:
        """The bytes of the open file, and the time of its last change in milliseconds."""
        status = os.fstat(self._handle.fileno())
        return status.st_size, status.st_mtime_ns // 1_000_000

    def check_unchanged(self, size: int, time: int) -> None:
        """Fail unless the open file has the size and the time with which it was listed."""
        found_size, found_time = self.size_and_time()
        # Some versions of Java give the time in whole seconds.
        if found_size != size or time not in (found_time, found_time // 1000 * 1000):
            raise DataError(f"{self.path} has changed since it was listed; {_USE_SPARKS_READER}")

    def batches(self, group: int) -> Iterator[pa.RecordBatch]:
        """The columns of one row group, as record batches of a few megabytes."""
        if not (rows := self.group_rows[group]):
            return
        chunks = [self._groups[group].column(leaf) for leaf in self._leaves]
        for chunk in chunks:
            start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
            end = start + chunk.total_compressed_size
            if not matches_checksums(self.path, self._handle.fileno(), start, end):
                raise DataError(f"{self.path} is damaged: it fails the checksums of its .crc file")
        # Values count as well as bytes, since a dictionary can make a column's bytes tiny.
        size = sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
        at_once = max(_BATCH_BYTES * rows // size, _FEWEST_ROWS)
        try:
            for batch in self._file.iter_batches(at_once, [group], self.names, use_threads=False):
                self.check_unchanged(*self._opened_as)
                rows -= len(batch)
                yield batch
        except (OSError, pa.ArrowException) as error:
            cause = " ".join(str(error).split())
            raise DataError(f"{self.path} is damaged ({cause}); {_USE_SPARKS_READER}") from None
        if rows:
            raise DataError(f"{self.path} is damaged: it has fewer rows than its footer says")

    def _read_tail(self) -> bytes:
        return os.pread(self._handle.fileno(), 8, self._opened_as[0] - 8)

    def _vetted_leaves(self, name: str, kind: pa.DataType, paths: Mapping[int, str]) -> list[int]:
        """The positions of the Parquet columns, among these `paths`, that make up a column."""
        alike = self._spellings.get(name.lower())
        if not alike:
            return []
        if alike != [name]:
            raise UnsuitableFileError(f"{self.path} spells the column {name!r} as {alike}")
        leaves = [i for i, path in paths.items() if f"{path}.".startswith(f"{name}.")]
        chunks = [group.column(leaf) for group in self._groups if group.num_rows for leaf in leaves]
        stored = self._schema.field(name).type
        if not (
            _is_same_type(stored, kind, chunks)
            and [_plain_lists(paths[leaf][len(name) :]) for leaf in leaves] == _leaves(kind)
        ):
            raise UnsuitableFileError(
                f"{self.path} does not store the column {name!r} plainly as {kind}"
            )
        for chunk in chunks:
            if (
                chunk.file_path
                or chunk.compression not in _CODECS
                or {*chunk.encodings} - _ENCODINGS
            ):
                raise UnsuitableFileError(
                    f"{self.path} compresses or encodes the column {name!r} in an unusual way"
                )
        return leaves


def _is_same_type(
    stored: pa.DataType, expected: pa.DataType, chunks: Sequence[pq.ColumnChunkMetaData]
) -> bool:
    """Whether the types agree, but for nullability and for the width of their offsets."""
    if pa.types.is_list(expected):
        if isinstance(stored, pa.FixedSizeListType):
            # Some versions of pyarrow cannot read a null list of a fixed size.
            is_list = all(c.is_stats_set and c.statistics.null_count == 0 for c in chunks)
        else:
            is_list = isinstance(stored, pa.ListType | pa.LargeListType)
        return (
            is_list
            and not pa.types.is_map(stored)
            and _is_same_type(stored.value_type, expected.value_type, chunks)
        )
    if pa.types.is_struct(expected):
        return (
            pa.types.is_struct(stored)
            and [field.name for field in stored] == [field.name for field in expected]
            and all(
                _is_same_type(ours.type, theirs.type, chunks)
                for ours, theirs in zip(stored, expected, strict=True)
            )
        )
    wider = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}
    return stored in (expected, wider.get(expected, expected))


def _leaves(kind: pa.DataType) -> list[str]:
    """The paths of a type's Parquet columns below its name, with "[]" for each list."""
    if pa.types.is_list(kind):
        return [f"[]{leaf}" for leaf in _leaves(kind.value_type)]
    if pa.types.is_struct(kind):
        return [f".{field.name}{leaf}" for field in kind for leaf in _leaves(field.type)]
    return [""]


def _plain_lists(path: str) -> str:
    for levels in _LIST_LEVELS:
        path = path.replace(levels, "[]")
    return path
