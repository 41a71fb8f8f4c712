"""Finding a file by its path or URI, and writing it so that a reader never sees half of it."""

import errno
import importlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import TypeAlias

from sparknorm.errors import ConfigError
from sparknorm.remote_locks import leased
from sparknorm.remote_paths import RemotePath, Status, hidden_prefix

if sys.platform != "win32":
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str] | RemotePath
AnyPath: TypeAlias = Path | RemotePath

# One letter before a colon is a drive of Windows.
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_LOCAL_URI = re.compile(r"^file:(//(localhost)?)?(?=/(?!/))", re.IGNORECASE)
_DRAFT = ".sparknorm-{}.tmp"


def is_remote(path: str) -> bool:
    """Whether this is a URI that only Spark's file systems can open."""
    return bool(_SCHEME.match(path)) and not _LOCAL_URI.match(path)


def located(path: PathLike) -> AnyPath:
    """A path on this machine, or for a URI one on the file systems of the active Spark session.

    As in Spark, a URI is taken literally, with no percent escapes.
    """
    if isinstance(path, RemotePath):
        return path
    if not is_remote(text := os.fspath(path)):
        return Path(_LOCAL_URI.sub("", text))
    if isinstance(path, PurePath):
        raise ConfigError(
            f"give the URI {text} as a string, since pathlib drops one of its slashes"
        )
    # On demand, since nothing else that reads or writes models needs Spark.
    hadoop = importlib.import_module("sparknorm.spark.storage.hadoop")
    remote: RemotePath = hadoop.path_in(None, text)
    return remote


def check_writable(path: AnyPath) -> None:
    """Raise the OSError that writing this file would raise, but for a full disk."""
    if path.is_dir():
        code = errno.EISDIR
    elif isinstance(path, RemotePath):
        path.try_writing()
        return
    elif not (folder := path.resolve().parent).is_dir():
        code = errno.ENOENT
    elif not os.access(folder, os.W_OK):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), str(path))


def write_atomically(path: PathLike, content: bytes, *, replace: bool = True) -> None:
    """Replace `path` by `content`. After a crash or a full disk it holds what it held before.

    With `replace=False` a file at `path` stays, and raises FileExistsError, even if another
    process made it a moment ago. A symbolic link stays and its target is replaced, with the same
    permissions. Drafts that killed writers left in the folder are removed.
    """
    path = located(path)
    if isinstance(path, RemotePath):
        path.write_whole(content, replace=replace)
        return
    target = path.resolve()
    try:
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise OSError(errno.EINVAL, "Not a regular file")
        with _draft_in(target.parent) as draft:
            with draft.open("wb") as file:
                if target.is_file():
                    copy_permissions(target, draft)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if replace:
                draft.replace(target)
            else:
                _take_free_name(draft, target)
    except OSError as error:
        # The draft's name would mean nothing to the caller.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _take_free_name(draft: Path, target: Path) -> None:
    try:
        target.hardlink_to(draft)  # Unlike a rename, this fails if the name is taken.
    except OSError:
        if target.exists():
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        draft.replace(target)  # Some file systems have no links.


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the group, owner and mode of `source`, as far as this user may."""
    status = source.stat()
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)
    with suppress(OSError):
        shutil.copymode(source, target)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder in `parent`. After a kill, the next write there removes it."""
    with _draft_in(parent) as draft:
        folder = draft.with_suffix(".folder")
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """A new temporary file, which is locked so that other writers can tell that it is in use."""
    with suppress(OSError):
        for other in folder.glob(_DRAFT.format("*")):
            with suppress(OSError), lock_file(other, wait=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(other.with_suffix(".folder"), ignore_errors=True)
    draft = folder / _DRAFT.format(uuid.uuid4().hex)
    with lock_file(draft, wait=True):
        yield draft


@contextmanager
def locked(path: AnyPath) -> Iterator[None]:
    """Keep other threads and processes that lock `path` waiting. Hold it only briefly."""
    if isinstance(path, RemotePath):
        with leased(path):
            yield
        return
    path = path.resolve()
    with lock_file(path.with_name(f"{hidden_prefix(path.name)}.lock"), wait=True) as is_held:
        if is_held:
            yield
        else:
            with leased(RemotePath(path.as_posix(), LocalFileSystem())):
                yield


@contextmanager
def lock_file(path: Path, *, wait: bool) -> Iterator[bool]:
    """Make and lock a file, and remove it afterwards. A killed holder's lock is freed.

    Gives False if the file system has no locks, or without `wait` if another holds this one.
    """
    descriptor = _open_locked(path, wait)
    try:
        yield descriptor is not None
    finally:
        if wait or descriptor is not None:
            with suppress(OSError):
                path.unlink()
        if descriptor is not None:
            os.close(descriptor)


def _open_locked(path: Path, wait: bool) -> int | None:
    while sys.platform != "win32":
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only for writers.
        except PermissionError:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)  # It is another user's.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            os.close(descriptor)
            break
        # The last holder may have removed the file since it was opened here.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)
    return None


class LocalFileSystem:
    """The `FileSystem` of this machine, whose URIs are plain paths."""

    def status(self, uri: str) -> Status | None:
        path = Path(uri)
        return Status(path.is_dir(), path.stat().st_size) if path.exists() else None

    def names(self, uri: str) -> list[str]:
        return [path.name for path in Path(uri).iterdir()]

    def read(self, uri: str) -> bytes:
        return Path(uri).read_bytes()

    def write(self, uri: str, content: bytes) -> None:
        Path(uri).parent.mkdir(parents=True, exist_ok=True)
        Path(uri).write_bytes(content)

    def move(self, uri: str, target: str) -> None:
        Path(uri).rename(target)

    def copy(self, uri: str, target: str) -> None:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(uri, target)
        except OSError:
            shutil.copy2(uri, target)

    def copy_permissions(self, uri: str, target: str) -> None:
        copy_permissions(Path(uri), Path(target))

    def delete(self, uri: str) -> None:
        path = Path(uri)
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
