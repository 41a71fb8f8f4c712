"""Writing files so that a reader never sees half of one."""

import errno
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

if sys.platform != "win32":
    import fcntl

PathLike: TypeAlias = str | os.PathLike[str]

_DRAFT = ".sparknorm-{}.tmp"
_SECONDS_TO_LOCK = 60


def write_atomically(path: PathLike, content: bytes, *, replace: bool = True) -> None:
    """Replace `path` by `content`. After a crash or a full disk it holds what it held before.

    With `replace=False` a file at `path` stays, and raises FileExistsError, even if another
    process made it a moment ago. Drafts that killed writers left in the folder are removed.
    """
    target = Path(path).resolve()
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
