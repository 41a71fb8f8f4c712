"""Folders on any of Spark's file systems, replaced so that a failure leaves the old one whole."""

import uuid
from collections.abc import Callable
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from sparknorm.spark.platform.internals import HadoopPath, check_scheme, escape_glob


class Folder:
    """A place that Spark writes to. Its path is taken literally, never as a pattern.

    Where the JVM is out of reach, as under Spark Connect, Spark's reader looks at the files.
    Nothing can move them there, so Spark's own save modes apply.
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
        """Whether `other` is this folder, or lies within it."""
        mine, theirs = self._place, HadoopPath.of(self._spark, other)
        if mine is None or theirs is None:
            return f"{other}/".startswith(f"{self.path}/")
        return f"{theirs}/".startswith(f"{mine}/")

    def write(self, save: Callable[[str, str], None], *, overwrite: bool) -> None:
        """Have `save(path, mode)` write beside the folder, and move that here once it is whole."""
        place = self._place
        if place is None:
            save(self.path, "overwrite" if overwrite else "error")
            return
        draft, old = (place.sibling(f"_{uuid.uuid4().hex}.{end}") for end in ("tmp", "old"))
        try:
            save(str(draft), "error")
            replacing = place.exists()
            if replacing and not (overwrite and place.move_to(old)):
                raise OSError(f"cannot replace {self.path}")
            try:
                if not draft.move_to(place):
                    raise OSError(f"cannot move the result to {self.path}")
            except BaseException as error:
                if replacing and not _put_back(old, place):
                    error.add_note(f"The old content of {self.path} is in {old}.")
                raise
            old.delete()
        finally:
            draft.delete()


def _put_back(old: HadoopPath, place: HadoopPath) -> bool:
    """Where a move copies files one by one, a failed one may have left some at `place`."""
    try:
        place.delete()
        return old.move_to(place)
    except Exception:
        return False
