"""The files of a job's input, opened alike as a batch and as a stream."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.cli.job import config
from sparknorm.errors import ConfigError, DataError
from sparknorm.spark.columns.images import IMAGE_ENDINGS
from sparknorm.spark.columns.sources import quoted
from sparknorm.spark.internals import LITERAL_PATHS, UNCHECKED_LOCAL_FILES, escape_glob
from sparknorm.spark.storage.folders import Folder
from sparknorm.spark.storage.outputs import OutputFolder
from sparknorm.spark.storage.partitions import NULL, UNPARTITIONED, Partitioning, key_of
from sparknorm.spark.storage.paths import (
    InputFiles,
    can_show_hidden,
    files_of,
    hadoop_spelling,
    showing_hidden,
)

_SUFFIXES = {
    "csv": (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz"),
    "parquet": (".parquet", ".pq"),
    "images": IMAGE_ENDINGS,
}
# By default a stream passes over files that are a week older than the newest that it has seen.
_ANY_AGE = "1000000d"


def format_by_name(path: str) -> str | None:
    """The format that the ending of a name stands for, if it is one that we know."""
    name = path.lower().rstrip("/")
    return next((kind for kind, endings in _SUFFIXES.items() if name.endswith(endings)), None)


def check_columns(
    file: str, own: Iterable[str], table: Iterable[str], source: config.Input
) -> None:
    """Refuse a file whose columns are not those of the table, in any order and letter case."""
    in_file, in_table = ({name.lower(): name for name in names} for names in (own, table))
    lacking = [name for key, name in in_table.items() if key not in in_file]
    extra = [name for key, name in in_file.items() if key not in in_table]
    remedy = "give --allow-missing-columns to read it as nulls where it is missing"
    if lacking and not source.allow_missing_columns:
        raise DataError(f"{file} lacks the column {lacking[0]!r}, which other files have; {remedy}")
    if extra:
        remedy = "start the job again" if source.allow_missing_columns else remedy
        raise DataError(f"{file} has the column {extra[0]!r}, which other files lack; {remedy}")


@dataclass(frozen=True)
class FileSource:
    """`recursive` is None where the job does not say what to do with folders below `path`.

    If `partitioning` has stamps, only the rows of those partitions are read.
    """

    spark: SparkSession
    source: config.Input
    path: str
    found: InputFiles
    format: str
    recursive: bool | None
    partitioning: Partitioning = UNPARTITIONED

    @classmethod
    def of(
        cls, spark: SparkSession, source: config.Input, path: str, *, stream: bool = False
    ) -> "FileSource":
        OutputFolder(spark, path).check_whole()
        found = InputFiles.at(spark, path, tuple(chain(*_SUFFIXES.values())))
        urls = found.files + found.hidden
        if not urls:
            raise DataError(
                f"{path} has no file to read; Spark passes over names that start with '_' or '.'"
            )
        kind = source.format or format_by_name(path) or _commonest_format(urls, path)
        lost = [url for url in found.hidden if format_by_name(url) == kind]
        if kind == "images":
            lost = lost if stream and not can_show_hidden(spark) else []
        elif found.files:  # Editors hide their copies behind a dot, and a stream's writers drafts.
            lost = [url for url in lost if posixpath.basename(url).startswith("_") and not stream]
        if lost:
            raise DataError(
                f"Spark cannot read {lost[0]}, as its name starts with '_' or '.'; "
                "rename it, or move it out of the input"
            )
        recursive = True if kind == "images" and source.recursive is None else source.recursive
        return cls(spark, source, path, found, kind, recursive)

    def only(self, urls: Sequence[str], schema: st.StructType | None = None) -> DataFrame:
        """Some of the files, with the columns of their partition folders."""
        options = {"basePath": self.found.literal} if self.found.literal else {}
        reader = self._configured(self.spark.read, bool(self.recursive), options)
        literally = LITERAL_PATHS.items() <= self.found.options.items()
        paths = list(urls) if literally else list(map(escape_glob, urls))
        return self._loaded(reader, schema, paths)

    def batch(self, schema: st.StructType | None = None, **options: Any) -> DataFrame:
        """Refuses to leave out files unasked, as Spark does with those in plain subfolders."""
        reader = self._configured(self.spark.read, bool(self.recursive), options)
        df = self._loaded(reader, schema, self.found.path)
        if self.recursive is None:
            left_out = set(self.found.files) - set(files_of(df))
            if left_out:
                raise ConfigError(
                    f"{min(left_out)} would be left out; give --recursive to read all folders in "
                    f"{self.path}, or --no-recursive to pass over it"
                )
        return df

    def _loaded(
        self, reader: DataFrameReader, schema: st.StructType | None, path: str | list[str]
    ) -> DataFrame:
        columns, stamps = self.partitioning.columns, self.partitioning.stamps
        if not stamps:
            return (reader.schema(schema) if schema else reader).load(path)
        # As text, day=01 and day=1 stay apart, and no later folder changes the column's type.
        fields = [
            field for field in schema or reader.load(path).schema if field.name not in columns
        ]
        fields += [st.StructField(name, st.StringType()) for name in columns]
        values = sf.concat_ws("\0", *(sf.coalesce(quoted(name), sf.lit(NULL)) for name in columns))
        wanted = ["\0".join(value for _, value in key_of(partition)) for partition in stamps]
        return reader.schema(st.StructType(fields)).load(path).where(values.isin(wanted))

    def partition_columns(self) -> list[str]:
        """The columns that folders such as day=1 make. Given a schema, Spark opens no file."""
        schema = st.StructType([st.StructField("\x01", st.StringType())])
        return [] if self.format == "images" else self.batch(schema).columns[1:]

    def versions(self) -> dict[str, tuple[int, ...]]:
        """The size and the time of the last change of each file, or nothing for an empty one."""
        reader = self.spark.read.format("binaryFile").options(**self.found.options)
        listing = reader.load(self.found.path, recursiveFileLookup="true")
        rows = listing.select("path", "length", sf.unix_millis("modificationTime")).collect()
        versions: dict[str, tuple[int, ...]] = {
            hadoop_spelling(url): () for url in self.found.files
        }
        return versions | {hadoop_spelling(url): (size, time) for url, size, time in rows}

    def stream(self, schema: st.StructType, **options: Any) -> DataFrame:
        """The rows of `batch`, and those of the files that come later."""
        folder = self.found.literal
        if folder is not None and self._is_one_file(folder):
            raise ConfigError(f"a stream watches a folder, but {self.path} is a file")
        if folder == self.found.path != escape_glob(self.found.path):
            raise ConfigError(
                f"Spark cannot watch {self.path}, which has both a colon and one of * ? [ ] {{ }}; "
                "rename the folder"
            )
        options["maxFileAge"] = _ANY_AGE
        if self.format != "parquet":  # The name of a later file may hold a colon.
            options |= UNCHECKED_LOCAL_FILES
        if self.format == "images":
            options |= showing_hidden(IMAGE_ENDINGS)
        if folder is not None and not self._watches_subfolders:
            options["basePath"] = folder
        reader = self._configured(self.spark.readStream, self._watches_subfolders, options)
        df: DataFrame = reader.schema(schema).load(self.found.path)
        return df

    @property
    def _watches_subfolders(self) -> bool:
        """A stream cannot ask about a folder that comes later, so it reads it."""
        if self.recursive is not None:
            return self.recursive
        return not any("=" in name.rsplit("/", 2)[1] for name in self.found.files)

    def _is_one_file(self, path: str) -> bool:
        return len(self.found.files) == 1 and not Folder(self.spark, path).has_members()

    def _configured(self, reader: Any, recursive: bool, options: dict[str, Any]) -> Any:
        reader = reader.format("binaryFile" if self.format == "images" else self.format)
        return reader.options(**self.found.options | options, recursiveFileLookup=recursive)


def _commonest_format(files: list[str], path: str) -> str:
    kinds = Counter(filter(None, map(format_by_name, files)))
    if not kinds:
        raise ConfigError(
            f"{path} has no Parquet, CSV or image files by their names; give --format"
        )
    return kinds.most_common(1)[0][0]
