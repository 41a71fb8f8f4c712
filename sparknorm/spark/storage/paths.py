"""Paths as users write them, spelt so that Hadoop does not take their characters for syntax."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import unquote

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import DataFrame, SparkSession

from sparknorm.errors import ConfigError, DataError
from sparknorm.spark.internals import (
    UNCHECKED_LOCAL_FILES,
    escape_glob,
    literal_read_options,
    spark_version,
)
from sparknorm.spark.platform.hadoop_files import unlisted_files
from sparknorm.spark.storage.table_formats import table_around

_ROOT = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*:(?=/)(//[^/]*)?)?")
_HIDDEN = r"\.|_(?!metadata|common_metadata|.*=)"


def anchored(path: str) -> str:
    """`path`, spelt so that a colon in its first name does not begin a URL."""
    return f"./{path}" if ":" in _split_root(path)[1].partition("/")[0] else path


def _split_root(path: str) -> tuple[str, str]:
    """The scheme and host, if there are any, and the rest."""
    root = _ROOT.match(path)
    end = root.end() if root else 0
    return path[:end], path[end:]


@dataclass(frozen=True)
class InputFiles:
    """What to hand a Spark reader, and every file that lies there or in the folders below.

    Attributes:
        path: The argument of the reader's `load`.
        options: The options that the reader needs for these names.
        literal: The file or folder that `path` stands for, or None if it is a pattern.
        files: The URL of each file that Spark's readers list, without percent escapes.
        hidden: Those of the files with the asked endings that they pass over, such as _DSC1.JPG.
    """

    path: str
    options: dict[str, str]
    literal: str | None
    files: list[str] = field(repr=False)
    hidden: list[str] = field(repr=False)

    @classmethod
    def at(cls, spark: SparkSession, path: str, endings: tuple[str, ...] = ()) -> "InputFiles":
        """A path that exists is taken literally, and any other as a pattern.

        If `endings` asks for Parquet files, those of a table with a log of its own are refused.
        """
        path = anchored(path)
        root, names = _split_root(path)
        if escape_glob(names) == names:
            return cls._listed(spark, path, {}, path, endings)
        # Hadoop's pattern matcher fails on a colon, even an escaped one.
        if ":" in names and (options := literal_read_options(spark, path)):
            return cls._listed(spark, path, options, path, endings)
        with suppress(AnalysisException):
            return cls._listed(spark, root + escape_glob(names), {}, path, endings)
        try:
            return cls._listed(spark, path, {}, None, endings)
        except IllegalArgumentException as error:
            if "URISyntaxException" not in str(error):
                raise
            raise ConfigError(
                f"Spark cannot match the pattern {path} among names with a colon; "
                "name a file or a folder"
            ) from None

    @classmethod
    def _listed(
        cls,
        spark: SparkSession,
        path: str,
        options: dict[str, str],
        literal: str | None,
        endings: tuple[str, ...],
    ) -> "InputFiles":
        reader = spark.read.format("binaryFile").options(**options, **showing_hidden(endings))
        urls = files_of(reader.load(path, recursiveFileLookup="true"))
        urls = [url for url in urls if not _lies_in_hidden_folder(url, endings, literal or path)]
        if endings and not can_show_hidden(spark):
            listed = set(map(hadoop_spelling, urls))
            others = unlisted_files(spark, literal or path, listed, is_pattern=literal is None)
            urls += [url for url in others if not re.search(_ignored(endings), _name(url))]
        if ".parquet" in endings:
            _refuse_table_formats(spark, urls)
        if any(url.startswith("file:") and ":" in _name(url) for url in urls):
            options = options | UNCHECKED_LOCAL_FILES
        hidden = {url for url in urls if re.match(_HIDDEN, _name(url))}
        return cls(path, options, literal, [u for u in urls if u not in hidden], sorted(hidden))


def _refuse_table_formats(spark: SparkSession, urls: list[str]) -> None:
    # Trino gives a table's files no ending.
    parquet = (url for url in urls if url.endswith(".parquet") or "." not in _name(url))
    table = table_around(spark, {url.rpartition("/")[0] for url in parquet})
    if table is not None:
        name, root = table
        raise DataError(
            f"the input has files of the {name} table {root}, which also hold rows that were "
            f"deleted or replaced; read the table through {name}, and pass that DataFrame to a "
            "stage or save it as plain Parquet"
        )


def can_show_hidden(spark: SparkSession) -> bool:
    return spark_version(spark) >= (4, 3)


def showing_hidden(endings: tuple[str, ...]) -> dict[str, str]:
    """The reader's options for hidden files with these endings, if Spark `can_show_hidden`."""
    return {"ignoredPathSegmentRegex": _ignored(endings)} if endings else {}


def _ignored(endings: tuple[str, ...]) -> str:
    """A name that starts with "._" is that of a resource fork of macOS."""
    return rf"(?i)^\._|^[._](?!.*({'|'.join(map(re.escape, endings))})$)"


def _lies_in_hidden_folder(url: str, endings: tuple[str, ...], path: str) -> bool:
    """`showing_hidden` also lets Spark into folders with such names as _scored.csv."""
    folders = (name for name in url.split("/")[:-1] if name.lower().endswith(endings))
    return any(re.match(_HIDDEN, name) and name not in path for name in folders)


def _name(url: str) -> str:
    return url.rpartition("/")[2]


def hadoop_spelling(url: str) -> str:
    """The URL as Hadoop and Spark's column `path` spell it."""
    return url.replace(":///", ":/", 1)


def files_of(df: DataFrame) -> list[str]:
    """The URLs of the files that `df` reads, spelt as in `InputFiles.files`."""
    return sorted(map(unquote, df.inputFiles()))
