"""Folders on any of Spark's file systems, replaced so that a failure leaves the old one whole."""

import uuid
from collections.abc import Callable
from typing import Any

from pyspark.sql import SparkSession

from sparknorm.spark.session import classic_context


class Folder:
    """Spark Connect can neither see nor move files, so there Spark's own save modes apply."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        self.path = path.rstrip("/") or "/"
        self._context = classic_context(spark)

    def _at(self, path: str) -> tuple[Any, Any]:
        place = self._context._jvm.org.apache.hadoop.fs.Path(path)
        system = place.getFileSystem(self._context._jsc.hadoopConfiguration())
        return system, system.makeQualified(place)

    def exists(self, within: str = "") -> bool:
        if self._context is None:
            return False
        system, place = self._at(f"{self.path}/{within}")
        return bool(system.exists(place))

    def has_members(self) -> bool:
        """Of a path that exists."""
        system, place = self._at(self.path)
        return not system.isFile(place) and len(system.listStatus(place)) > 0

    def covers(self, other: str) -> bool:
        """Whether `other` is this folder, or lies within it."""
        mine, theirs = (str(self._at(p)[1]) if self._context else p for p in (self.path, other))
        return f"{theirs}/".startswith(f"{mine}/")

    def write(self, save: Callable[[str, str], None], *, overwrite: bool) -> None:
        """Have `save(path, mode)` write beside the folder, and move that here once it is whole."""
        if self._context is None:
            save(self.path, "overwrite" if overwrite else "error")
            return
        system, place = self._at(self.path)
        draft, old = (
            self._at(f"{place.getParent()}/_{uuid.uuid4().hex}.{end}")[1] for end in ("tmp", "old")
        )
        try:
            save(str(draft), "error")
            replacing = system.exists(place)
            if replacing and not (overwrite and system.rename(place, old)):
                raise OSError(f"cannot replace {self.path}")
            if not system.rename(draft, place):
                raise OSError(
                    f"cannot move the result to {self.path}"
                    + f"; its old content is in {old}" * replacing
                )
            system.delete(old, True)
        finally:
            system.delete(draft, True)
