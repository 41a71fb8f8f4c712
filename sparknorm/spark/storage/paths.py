"""Paths as users write them, spelt so that Hadoop does not take their characters for syntax."""

import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from pyspark.errors import AnalysisException, IllegalArgumentException
from pyspark.sql import DataFrame, SparkSession

from sparknorm.errors import ConfigError, SparknormWarning
from sparknorm.spark.platform.internals import (
    UNCHECKED_LOCAL_FILES,
    escape_glob,
    literal_read_options,
)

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

    def warn_of_passed_over(self, endings: tuple[str, ...]) -> None:
        """Warn of files with these endings that no Spark reader opens, such as _DSC0001.JPG.

        Spark does not list them either, so they are found only in a folder on this machine.
        """
        if self.literal is None or not all(name.startswith("file:") for name in self.files):
            return
        if names := sorted(_passed_over(_split_root(self.literal)[1], endings)):
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            message = (
                f"{names[0]}{more} will not be read, as Spark passes over empty files and names "
                "that start with '_'; rename or remove such files"
            )
            warnings.warn(message, SparknormWarning, stacklevel=3)


def _passed_over(root: str, endings: tuple[str, ...]) -> Iterator[str]:
    """Hidden folders and names with a leading dot are left out, as they hold no data."""
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(("_", "."))]
        for path in (Path(folder, name) for name in names if name.lower().endswith(endings)):
            is_empty = path.is_file() and not path.stat().st_size
            if path.name.startswith("_") or (is_empty and not path.name.startswith(".")):
                yield str(path)


def files_of(df: DataFrame) -> list[str]:
    """The URLs of the files that `df` reads, spelt as in `InputFiles.files`."""
    return sorted(map(unquote, df.inputFiles()))
