"""A lock on a file system that has none, such as an object store.

Each rival makes a file, and backs off if it sees another. The holder makes its file grow, so one
that stays the same for long has lost its holder, and is removed. A holder that was only stalled
knows by its own clock that this may have happened, and stops. No two clocks are compared.
"""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from sparknorm.remote_paths import FileSystem, RemotePath, Status, hidden_prefix

_SECONDS_TO_RENEW = 5.0
_SECONDS_HELD = 30.0
_SECONDS_TO_EXPIRE = 60.0
_SECONDS_TO_WAIT = 90.0


@contextmanager
def leased(path: RemotePath) -> Iterator[FileSystem]:
    """`files.locked` for this path. Gives its file system, which fails if the lock is in doubt."""
    lease = _acquired(path)
    done = threading.Event()
    renewer = threading.Thread(target=lease.renew_until, args=[done], daemon=True)
    renewer.start()
    try:
        yield cast(FileSystem, _Fenced(path.system, lease))
        lease.confirm()
    finally:
        done.set()
        renewer.join()
        lease.release()


class _Lease:
    """One attempt at the lock of `path`."""

    def __init__(self, path: RemotePath) -> None:
        self._path = path
        self._prefix = f"{hidden_prefix(path.name)}.lock."
        self._file = path.parent / f"{self._prefix}{uuid.uuid4().hex}"
        # Unlike the monotonic clock, this one runs while the machine sleeps.
        self._renewed = time.time()

    def claim(self) -> list[RemotePath]:
        """Make the file, and return those of any rivals."""
        self._path.system.write(self._file.uri, b"")
        others = (other for other in self._path.parent.iterdir() if other != self._file)
        return [other for other in others if other.name.startswith(self._prefix)]

    def renew_until(self, done: threading.Event) -> None:
        content = b""
        while not done.wait(_SECONDS_TO_RENEW):
            began = time.time()
            content += b"."
            with suppress(OSError):
                self.confirm()
                self._path.system.write(self._file.uri, content)
                self._renewed = began

    def confirm(self) -> None:
        if time.time() - self._renewed > _SECONDS_HELD:
            raise OSError(
                f"this job could not renew its lock on {self._path} for {_SECONDS_HELD:.0f} "
                "seconds, so another may have taken over; run it again"
            )

    def release(self) -> None:
        with suppress(OSError):
            self._path.system.delete(self._file.uri)


class _Fenced:
    """A `FileSystem` that confirms a lease before each operation."""

    def __init__(self, system: FileSystem, lease: _Lease) -> None:
        self._system, self._lease = system, lease

    def __getattr__(self, name: str) -> Any:
        self._lease.confirm()
        return getattr(self._system, name)


def _acquired(path: RemotePath) -> _Lease:
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    first_seen: dict[tuple[str, Status | None], float] = {}
    while True:
        lease = _Lease(path)
        try:
            rivals = lease.claim()
        except BaseException:
            lease.release()
            raise
        if not rivals:
            return lease
        lease.release()
        for rival in rivals:
            with suppress(FileNotFoundError):  # Its holder has just freed it.
                asked = time.monotonic()
                state = rival.uri, path.system.status(rival.uri)
                if asked - first_seen.setdefault(state, time.monotonic()) > _SECONDS_TO_EXPIRE:
                    path.system.delete(rival.uri)
        if time.monotonic() > deadline:
            raise OSError(f"another job is replacing {path}; try again once it has finished")
        time.sleep(random.SystemRandom().uniform(0, _SECONDS_TO_RENEW / 5))
