"""Paths as users write them, spelt so that Hadoop does not take their characters for syntax."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import DataFrame, SparkSession

from sparknorm.errors import ConfigError
from sparknorm.spark.internals import UNCHECKED_LOCAL_FILES, escape_glob, literal_read_options

_ROOT = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*:(?=/)(//[^/]*)?)?")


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
        files: The URL of each file, without percent escapes.
    """

    path: str
    options: dict[str, str]
    literal: str | None
    files: list[str] = field(repr=False)

    @classmethod
    def at(cls, spark: SparkSession, path: str) -> "InputFiles":
        """A path that exists is taken literally, and any other as a pattern."""
        path = anchored(path)
        root, names = _split_root(path)
        if escape_glob(names) == names:
            return cls._listed(spark, path, {}, path)
        # Hadoop's pattern matcher fails on a colon, even an escaped one.
        if ":" in names and (options := literal_read_options(spark, path)):
            return cls._listed(spark, path, options, path)
        try:
            return cls._listed(spark, root + escape_glob(names), {}, path)
        except AnalysisException:
            return cls._matching(spark, path)

    @classmethod
    def _matching(cls, spark: SparkSession, pattern: str) -> "InputFiles":
        try:
            return cls._listed(spark, pattern, {}, None)
        except IllegalArgumentException as error:
            if "URISyntaxException" not in str(error):
                raise
            raise ConfigError(
                f"Spark cannot match the pattern {pattern} among names with a colon; "
                "name a file or a folder"
            ) from None

    @classmethod
    def _listed(
        cls, spark: SparkSession, path: str, options: dict[str, str], literal: str | None
    ) -> "InputFiles":
        reader = spark.read.format("binaryFile").options(**options, recursiveFileLookup="true")
        files = files_of(reader.load(path))
        if any(name.startswith("file:") and ":" in name.rpartition("/")[2] for name in files):
            options = options | UNCHECKED_LOCAL_FILES
        return cls(path, options, literal, files)


def files_of(df: DataFrame) -> list[str]:
    """The URLs of the files that `df` reads, spelt as in `InputFiles.files`."""
    return sorted(map(unquote, df.inputFiles()))
