"""The session's file systems, for the files that the driver reads and writes itself."""

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from pyspark.sql import SparkSession

from sparknorm.errors import ConfigError
from sparknorm.remote_paths import RemotePath, Status
from sparknorm.spark import internals
from sparknorm.spark.internals import HadoopPath
from sparknorm.spark.storage.folders import Folder
from sparknorm.spark.storage.paths import files_of


def path_in(spark: SparkSession | None, uri: str, *, only_to_read: bool = False) -> RemotePath:
    """`uri` as `spark`, or else the active session, reaches it, with that session's credentials.

    `only_to_read` lets Spark's reader try a path that a platform keeps Hadoop from opening for us.
    """
    if (spark := spark or internals.active_session()) is None:
        raise ConfigError(
            f"{uri} is not a local path, so it is opened through Spark; start a SparkSession first"
        )
    with _as_os_errors(uri):
        place = HadoopPath.of(spark, uri, strict=not only_to_read)
    return RemotePath(uri, ReaderFileSystem(spark) if place is None else HadoopFileSystem(place))


@contextmanager
def _as_os_errors(uri: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, OSError):
        raise
    except Exception as error:
        internals.check_scheme(uri, error)
        kind, message = internals.java_cause(error)
        # s3a raises the second where the file that was opened has since been removed or replaced.
        is_gone = kind in ("FileNotFoundException", "RemoteFileChangedException")
        if is_gone and "Permission denied" not in message:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), uri) from error
        raise OSError(errno.EIO, f"{kind}: {message}", uri) from error


class HadoopFileSystem:
    """The `FileSystem` on which `place` lies."""

    def __init__(self, place: HadoopPath) -> None:
        self._at = place.on_same_system

    def status(self, uri: str) -> Status | None:
        # Another job may remove it between these requests.
        with suppress(FileNotFoundError), _as_os_errors(uri):
            place = self._at(uri)
            if place.exists():
                return Status(place.is_folder(), place.size())
        return None

    def names(self, uri: str) -> list[str]:
        with _as_os_errors(uri):
            return self._at(uri).names()

    def read(self, uri: str) -> bytes:
        with _as_os_errors(uri):
            return self._at(uri).read()

    def write(self, uri: str, content: bytes) -> None:
        with _as_os_errors(uri):
            self._at(uri).write(content)

    def move(self, uri: str, target: str) -> None:
        with _as_os_errors(target):
            if not self._at(uri).move_to(self._at(target)):
                raise OSError(errno.EIO, "the file system declined to move the file here", target)

    def copy(self, uri: str, target: str) -> None:
        with _as_os_errors(target):
            self._at(uri).copy_to(self._at(target))

    def copy_permissions(self, uri: str, target: str) -> None:
        self._at(uri).copy_permissions_to(self._at(target))

    def delete(self, uri: str) -> None:
        with _as_os_errors(uri):
            self._at(uri).delete()


class ReaderFileSystem:
    """A read-only `FileSystem` that needs no JVM. It does not see hidden files and empty ones."""

    def __init__(self, spark: SparkSession) -> None:
        self._spark = spark

    def status(self, uri: str) -> Status | None:
        with _as_os_errors(uri):
            folder = Folder(self._spark, uri)
            if (files := folder.files()) is None:
                return None
            if folder.has_members():
                return Status(True, 0)
            return Status(False, sum(row.length for row in files.select("length").collect()))

    def names(self, uri: str) -> list[str]:
        with _as_os_errors(uri):
            files = Folder(self._spark, uri).files()
            paths = [] if files is None else files_of(files)
        if not paths:
            return []
        # Spark spells a path in full, so the folder is found from the files upwards.
        ending = posixpath.normpath(urlsplit(uri).path).lstrip("./")
        folder = posixpath.commonprefix(paths).rpartition("/")[0]
        while "/" in folder and not folder.endswith(ending):
            folder = folder.rpartition("/")[0]
        return sorted({path.removeprefix(f"{folder}/").partition("/")[0] for path in paths})

    def read(self, uri: str) -> bytes:
        with _as_os_errors(uri):
            folder = Folder(self._spark, uri)
            if (files := folder.files()) is None or folder.has_members():
                code = errno.ENOENT if files is None else errno.EISDIR
                raise OSError(code, os.strerror(code), uri)
            return b"".join(row.content for row in files.select("content").collect())

    def write(self, uri: str, content: bytes) -> None:
        raise _cannot_write(uri)

    def move(self, uri: str, target: str) -> None:
        raise _cannot_write(uri)

    copy = copy_permissions = move

    def delete(self, uri: str) -> None:
        raise _cannot_write(uri)


def _cannot_write(uri: str) -> ConfigError:
    return ConfigError(
        f"cannot write a single file into {uri.rpartition('/')[0]}: this session has no access to "
        "Hadoop's file systems, as under Spark Connect. Give a local or mounted path; stages and "
        "tables can be saved to any URI"
    )
