"""Looking at a folder on any of Spark's file systems."""

import os
import posixpath
import re
from functools import cached_property
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from sparknorm.files import is_remote
from sparknorm.spark.internals import HadoopPath, check_scheme, escape_glob, working_folder


class Folder:
    """A file or folder whose path is taken literally, never as a pattern.

    Where the JVM is out of reach, as under Spark Connect, Spark's reader looks at the files.
    """

    def __init__(self, spark: SparkSession, path: str) -> None:
        self.path = path.rstrip("/") or "/"
        self._spark = spark
        self._place = HadoopPath.of(spark, self.path)

    def exists(self, within: str = "") -> bool:
        """Whether there is a file or folder at this path, or at the relative path `within` it."""
        path = f"{self.path}/{within}" if within else self.path
        if (place := HadoopPath.of(self._spark, path)) is not None:
            return place.exists()
        return self._files(path) is not None

    def has_members(self) -> bool:
        """Whether this is a folder that holds something. A file has no members."""
        if self._place is not None:
            return self._place.is_folder() and bool(self._place.names())
        files = self.files()
        found = [] if files is None else files.inputFiles()
        if len(found) == 1 and unquote(found[0]).endswith(self.path.rpartition("/")[2]):
            # This is the path itself, or a lone file of the same name somewhere within it.
            return self._files(self.path, "/*") is not None
        return bool(found)

    def files(self) -> DataFrame | None:
        """The files at and below this path as Spark's reader lists them. None if it is absent."""
        return self._files(self.path)

    def _files(self, path: str, pattern: str = "") -> DataFrame | None:
        reader = self._spark.read.format("binaryFile").option("recursiveFileLookup", "true")
        try:
            files = reader.load(escape_glob(path) + pattern)
            files.inputFiles()  # Spark Connect looks only when it is asked.
        except Exception as error:
            if isinstance(error, AnalysisException) and "PATH_NOT_FOUND" in str(error):
                return None
            check_scheme(path, error)
            raise
        return files

    def covers(self, other: str) -> bool:
        """Whether `other` is this folder or lies within it, by whichever links either is named."""
        mine, theirs = self.qualified(self.path), self.qualified(other)
        if self._place is None:  # The links are not on this machine.
            return f"{theirs}/".startswith(f"{mine}/")
        return f"{real_path(theirs)}/".startswith(f"{real_path(mine)}/")

    def qualified(self, path: str) -> str:
        """`path` as a whole URI, and past any mount table."""
        place = self._place if path == self.path else HadoopPath.of(self._spark, path)
        if place is not None:
            return place.resolved() if str(place).startswith("viewfs:") else str(place)
        root, names = split_uri(path)
        if not root:
            root, start = split_uri(self._working_folder)
            names = posixpath.join(start, names)
        return root + posixpath.normpath(names)

    @cached_property
    def _working_folder(self) -> str:
        return working_folder(self._spark) or ""


def real_path(uri: str) -> str:
    """One spelling for a whole URI: no symbolic links if it is local, else no scheme or port."""
    root, names = split_uri(uri)
    if not is_remote(uri):
        return os.path.realpath(names)
    return re.sub(r"^[^:]+:|:\d+$", "", root) + names.rstrip("/")


def split_uri(uri: str) -> tuple[str, str]:
    """The scheme and host, if there are any, and the rest."""
    found = re.match(r"([a-zA-Z][\w+.-]+:(?=/))(?://(?=/)|(//[^/]*))?", uri)
    return (found[1] + (found[2] or ""), uri[found.end() :]) if found else ("", uri)
