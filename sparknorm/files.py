"""Finding a file by its path or URI, and writing it so that a reader never sees half of it."""

import errno
import importlib
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath
from typing import TypeAlias

from sparknorm.errors import ConfigError
from sparknorm.remote_paths import RemotePath

if sys.platform != "win32":
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str] | RemotePath
AnyPath: TypeAlias = Path | RemotePath

# One letter before a colon is a drive of Windows.
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_LOCAL_URI = re.compile(r"^file:(//(localhost)?)?(?=/(?!/))", re.IGNORECASE)
_DRAFT = ".sparknorm-{}.tmp"
_SECONDS_TO_LOCK = 60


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
    process made it a moment ago. Drafts that killed writers left in the folder are removed.
    """
    if isinstance(path := located(path), RemotePath):
        path.write_whole(content, replace=replace)
        return
    target = path.resolve()
    draft = target.with_name(_DRAFT.format(uuid.uuid4().hex))
    _remove_abandoned_drafts(target.parent)
    try:
        draft.touch(exist_ok=False)
        with _lock(draft):
            with draft.open("wb") as file:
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
    finally:
        with suppress(OSError):
            draft.unlink()


def _take_free_name(draft: Path, target: Path) -> None:
    try:
        target.hardlink_to(draft)  # Unlike a rename, this fails if the name is taken.
    except OSError:
        if target.exists():
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
        draft.replace(target)  # Some file systems have no links.


@contextmanager
def _lock(draft: Path) -> Iterator[bool]:
    """Gives whether the lock was taken. The system frees it when its holder is killed."""
    with ExitStack() as held:
        taken = False
        if sys.platform != "win32":
            with suppress(OSError):
                fcntl.flock(held.enter_context(draft.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                taken = True
        yield taken


def _remove_abandoned_drafts(folder: Path) -> None:
    with suppress(OSError):
        for draft in folder.glob(_DRAFT.format("*")):
            with suppress(OSError):
                status = draft.stat()
                # A writer locks its draft before the first byte, so a new empty one may be in use.
                if status.st_size or time.time() - status.st_mtime > _SECONDS_TO_LOCK:
                    with _lock(draft) as abandoned:
                        if abandoned:
                            draft.unlink()
