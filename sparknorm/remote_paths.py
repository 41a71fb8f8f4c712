"""Paths on a file system that Python cannot open by itself, such as HDFS or an object store.

No rename there replaces a file, and some copy it, so that a crash leaves half of one. A file is
therefore written as a draft, then a note beside it names the draft, and only then does the draft
move. While the note and its draft both exist, the draft is the file. All that this takes of a
file system is that a move removes its source last.
"""

import errno
import io
import os
import posixpath
import re
import uuid
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import IO, Literal, NamedTuple, Protocol, Self

_TOKEN = "[0-9a-f]{32}"


def hidden_prefix(name: str) -> str:
    """How the names of the drafts and locks of `name` begin.

    Spark's readers skip such a name, which they would not if it held "=".
    """
    letters = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"_{letters[:40]}-{zlib.crc32(os.fsencode(name)):08x}"


class Status(NamedTuple):
    is_folder: bool
    st_size: int


class FileSystem(Protocol):
    """Each method takes whole URIs, and raises OSError if it fails."""

    def status(self, uri: str) -> Status | None:
        """None if nothing is there."""

    def names(self, uri: str) -> list[str]:
        """Those of the files and folders directly within a folder."""

    def read(self, uri: str) -> bytes: ...

    def write(self, uri: str, content: bytes) -> None:
        """Make the file, and any folders above it."""

    def move(self, uri: str, target: str) -> None: ...

    def copy(self, uri: str, target: str) -> None:
        """Copy a file, and make any folders above the copy."""

    def copy_permissions(self, uri: str, target: str) -> None:
        """Give `target` the permissions of `uri`, as far as that is allowed."""

    def delete(self, uri: str) -> None:
        """Remove the file, or the folder with all that it holds, if there is one."""


@dataclass(frozen=True, order=True)
class RemotePath:
    """The part of `pathlib.Path` that model files need.

    It is not `os.PathLike`, so that nothing can take it for a local path by mistake.
    """

    uri: str
    system: FileSystem = field(compare=False, repr=False)

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> Self:
        return replace(self, uri=f"{self.uri.removesuffix('/')}/{name}")

    @property
    def name(self) -> str:
        return self.uri.rstrip("/").rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return replace(self, uri=self.uri.rstrip("/").removesuffix(self.name))

    def with_suffix(self, suffix: str) -> Self:
        return self.parent / f"{self.stem}{suffix}"

    def with_stem(self, stem: str) -> Self:
        return self.parent / f"{stem}{self.suffix}"

    def resolve(self) -> Self:
        """This path, as links are the file system's own affair."""
        return self

    def exists(self) -> bool:
        return self._status() is not None

    def is_dir(self) -> bool:
        return (status := self.system.status(self.uri)) is not None and status.is_folder

    def is_file(self) -> bool:
        return (status := self._status()) is not None and not status.is_folder

    def stat(self) -> Status:
        if (status := self._status()) is None:
            raise self._error(errno.ENOENT)
        return status

    def file_within(self, name: str) -> Self | None:
        """The file at this relative path, unless it is missing or lies outside this folder."""
        relative = PurePosixPath(posixpath.normpath(name))
        if relative.is_absolute() or relative.parts[:1] == ("..",) or ":" in name:
            return None
        return path if (path := self / str(relative)).is_file() else None

    def iterdir(self) -> list[Self]:
        return [self / name for name in self.system.names(self.uri)]

    def read_bytes(self) -> bytes:
        if (draft := self._whole_draft()) is not None:
            with suppress(FileNotFoundError):  # Its writer has just moved it here.
                return self.system.read(draft)
        return self.system.read(self.uri)

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return io.BytesIO(self.read_bytes())

    def mkdir(self, *, parents: bool, exist_ok: bool) -> None:
        """Nothing is to be done, as folders are made with their first file."""

    def unlink(self) -> None:
        self._finish_interrupted_write()
        self.system.delete(self.uri)

    def try_writing(self) -> None:
        """Write and remove an empty draft, as only a trial tells whether that is allowed."""
        try:
            self.system.write(draft := self._draft(uuid.uuid4().hex), b"")
            self.system.delete(draft)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.uri) from error

    def write_whole(self, content: bytes, *, replace: bool) -> None:
        """`files.write_atomically` for this path."""
        self._finish_interrupted_write()
        if self.is_dir():
            raise self._error(errno.EISDIR)
        earlier = self._drafts()
        token = uuid.uuid4().hex
        draft = self._draft(token)
        try:
            self.system.write(draft, content)
            if self.exists():
                if not replace:
                    raise self._error(errno.EEXIST)
                self.system.copy_permissions(self.uri, draft)
            self.system.write(self._note, token.encode())
        except OSError as error:
            with suppress(OSError):
                self.system.delete(draft)
            # The draft's name would mean nothing to the caller.
            raise OSError(error.errno, error.strerror, self.uri) from error
        # A rival may have removed the draft as abandoned. Its own file then stays.
        if replace and self.system.status(draft) is not None:
            self.system.delete(self.uri)
        self.system.move(draft, self.uri)
        self.system.delete(self._note)
        # A draft that has appeared, grown or been finished meanwhile has a live writer.
        with suppress(OSError):
            for other, status in earlier.items():
                if self.system.status(other) == status and other != self._whole_draft():
                    self.system.delete(other)

    @property
    def _note(self) -> str:
        return (self.parent / f".{self.name}.whole").uri

    def _draft(self, token: str) -> str:
        return (self.parent / f".{self.name}.{token}.tmp").uri

    def _whole_draft(self) -> str | None:
        """The draft that a writer finished, but has not yet moved here."""
        if self.system.status(self._note) is not None:
            with suppress(FileNotFoundError):
                token = self.system.read(self._note).decode(errors="replace")
                if re.fullmatch(_TOKEN, token) and self.system.status(draft := self._draft(token)):
                    return draft
        return None

    def _status(self) -> Status | None:
        return self.system.status(self._whole_draft() or self.uri)

    def _finish_interrupted_write(self) -> None:
        if (draft := self._whole_draft()) is not None:
            self.system.delete(self.uri)
            self.system.move(draft, self.uri)

    def _drafts(self) -> dict[str, Status | None]:
        pattern = rf"\.{re.escape(self.name)}\.{_TOKEN}\.tmp"
        with suppress(OSError):
            uris = [path.uri for path in self.parent.iterdir() if re.fullmatch(pattern, path.name)]
            return {uri: self.system.status(uri) for uri in uris}
        return {}

    def _error(self, code: int) -> OSError:
        return OSError(code, os.strerror(code), self.uri)
