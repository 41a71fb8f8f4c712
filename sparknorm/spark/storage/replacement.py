"""Putting a finished draft in the place of a table or a stage, so that no failure loses either.

On an object store a move copies one file after another, and can stop at any of them. So a writer
takes a lock, and then:

1. writes a journal that lists the files of the old folder and of the draft,
2. moves the old folder aside,
3. writes a marker, which says that the old folder is whole there,
4. moves the draft in,
5. removes the old folder, the journal and the marker.

Whoever finds a journal finishes step 5, or else puts the old folder back. Where only some
partitions of a table are replaced, each goes through these steps on its own, unless the file system
can exchange two folders at once.
"""

import ctypes
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from sparknorm.errors import ConfigError, DataError
from sparknorm.files import LocalFileSystem, lock_file, locked
from sparknorm.remote_locks import leased
from sparknorm.remote_paths import FileSystem, RemotePath, hidden_prefix
from sparknorm.spark.storage.folders import real_path
from sparknorm.spark.storage.partitions import STAMP, UNPARTITIONED, Partitioning, finish_draft

Kind: TypeAlias = Literal["table", "stage"]

# The names of the files that Spark's writers and committers make.
_PART = r"part-(?:[mr]-)?\d{5}[^/]*"
_BOOKKEEPING = (
    r"_SUCCESS|\.[^/]+\.crc|\.DS_Store|_(?:common_)?metadata|_(?:started|committed)_[^/]+"
    f"|{STAMP}"
)
_UNFINISHED = r"(?:_temporary|_attempts|\.spark-staging-[^/]+)/.*"
_SPARKS = f"(?:{_PART}|{_BOOKKEEPING}|{_UNFINISHED})"
_MEMBER = {
    "table": re.compile(f"(?:/[^/]+=[^/]*)*/{_SPARKS}"),
    "stage": re.compile(f"/(?:{_BOOKKEEPING}|{_UNFINISHED}|.+/{_SPARKS})"),
}
_TABLE_FILES = (".parquet", ".pq", ".csv")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Rules:
    """What a write may replace."""

    kind: Kind
    overwrite: bool
    # How the user would allow an overwrite.
    overwrite_hint: str
    # The whole URI of the output, and those of what must survive the write.
    uri: str
    needed: tuple[str, ...] = ()
    # The metadata of the stage that the new one is an update of.
    based_on: str | None = None
    partitioning: Partitioning = UNPARTITIONED


class Replacement:
    """The steps of a write to `path`. The public ones return warnings, and can run on a worker."""

    def __init__(self, system: FileSystem, path: str) -> None:
        self._system = system
        self._is_local = isinstance(system, LocalFileSystem)
        self.path = real_path(path) if self._is_local else path
        self._parent, _, name = self.path.rpartition("/")
        self.prefix = f"{self._parent}/{hidden_prefix(name)}"
        self._old = f"{self.prefix}.old"
        self._journal = f"{self.prefix}.journal"
        self._marker = f"{self.prefix}.marker"

    def draft(self, token: str) -> str:
        return f"{self.prefix}.{token}.tmp"

    def draft_lock(self, token: str) -> Path:
        """A local file that the writer of this draft keeps locked for as long as it lives."""
        return Path(f"{self.prefix}.{token}.lock")

    def prepare(self, rules: Rules) -> list[str]:
        """Tidy up after killed writers, and refuse what `rules` forbid."""
        self.recover()
        self.check(rules)
        return list(self._remove_abandoned_drafts())

    def check(self, rules: Rules) -> list[str]:
        """Refuse what `rules` forbid. Returns the files that would be replaced."""
        within = f"{real_path(rules.uri).rstrip('/')}/"
        for uri in rules.needed:
            if f"{real_path(uri)}/".startswith(within):
                raise ConfigError(
                    f"{self.path} holds the input or another file of this job: writing there "
                    f"would replace {uri}; write elsewhere"
                )
        status = self._system.status(self.path)
        if status is None:
            return []
        if not (rules.overwrite or rules.partitioning.replaces_some):
            raise ConfigError(f"{self.path} already exists; {rules.overwrite_hint} to replace it")
        refusal = f"{self.path} is not a saved {rules.kind}, so it stays as it is"
        if not status.is_folder:
            is_table = rules.kind == "table" and self.path.lower().endswith(_TABLE_FILES)
            if rules.partitioning.replaces_some or (status.st_size and not is_table):
                raise ConfigError(refusal)
            return [""]
        files = []
        for file in self._files(self.path):
            if not _MEMBER[rules.kind].fullmatch(file):
                raise ConfigError(f"{refusal}: it holds {file[1:]}")
            files.append(file)
        if rules.kind == "stage":
            folders = {file.split("/")[1] for file in files if not file.startswith(("/_", "/."))}
            if folders and not folders & {"metadata", "module"}:
                raise ConfigError(f"{refusal}: it holds {min(folders)}")
            self._check_unchanged(files, rules.based_on)
        if rules.partitioning.replaces_some and not all(
            map(rules.partitioning.fits, _partitions(files))
        ):
            raise ConfigError(
                f"{self.path} is not partitioned by {', '.join(rules.partitioning.columns)}, so it "
                "can be replaced only as a whole"
            )
        return files

    def stamps(self, rules: Rules) -> list[str]:
        """As its only item, JSON of each partition's stamp, which is "" where there is none."""
        self.recover()
        files = set(self.check(rules))
        stamps = dict.fromkeys(_partitions(files), "")
        for part in stamps:
            if f"{part}/{STAMP}" in files:
                stamps[part] = self._system.read(f"{self.path}{part}/{STAMP}").decode()
        return [json.dumps(stamps)]

    def _check_unchanged(self, files: list[str], based_on: str | None) -> None:
        if based_on is None:
            return
        parts = sorted(file for file in files if file.startswith("/metadata/part-"))
        metadata = b"".join(self._system.read(self.path + part) for part in parts)
        if parts and metadata.decode().strip() != based_on:
            raise ConfigError(
                f"another job changed {self.path} during this update, which was not saved; "
                "run it again from what is there now"
            )

    def commit(self, token: str, rules: Rules) -> list[str]:
        """Move the draft into place. If that fails, the error says where a whole folder is."""
        draft, partitioning = self.draft(token), rules.partitioning
        with self._locked():
            self._recover()
            if self._has_files(self._old):
                raise OSError(f"an earlier write left {self._old}; move it away or delete it")
            old = self.check(rules)
            if not self._has_files(draft):
                raise OSError(f"cannot write {self.path}, as its draft {draft} has vanished")
            staying = _partitions(old) if partitioning.replaces_some else []
            finish_draft(self._system, draft, partitioning.stamps, staying)
            if not staying:
                return self._move_in(token, "", rules.kind, old)
            for part in list(self._parts(draft, "", len(partitioning.columns))):
                old = list(self._files(self.path + part))
                problems = self._move_in(token, part, "partition", old)
                if problems:  # The next partition needs the place of the old one.
                    raise OSError(problems[0])
        return self.discard(token)

    def _parts(self, draft: str, part: str, depth: int) -> Iterator[str]:
        """The draft's partitions, or the highest folders above them that the table lacks."""
        if not depth or not self._exists(self.path + part):
            yield part
            return
        for name in sorted(self._system.names(draft + part)):
            if "=" in name and self._has_files(f"{draft}{part}/{name}"):
                yield from self._parts(draft, f"{part}/{name}", depth - 1)

    def _move_in(self, token: str, part: str, kind: str, old: list[str]) -> list[str]:
        """Replace the folder, or with a `part` one below it, under the lock."""
        system, draft, path = self._system, self.draft(token) + part, self.path + part
        status = system.status(path)
        if status is not None and status.is_folder:
            system.copy_permissions(path, draft)
        if part and self._is_local and _exchanged(draft, path):
            return []
        journal = {"draft": token, "part": part, "old": old, "new": list(self._files(draft))}
        whole = f"the new {kind} is whole in {draft}"
        try:
            system.write(self._journal, json.dumps(journal).encode())
            if status is not None:
                self._move(path, self._old)
            system.write(self._marker, b"")
            whole = f"the old {kind} is whole in {self._old}" if old else "it is not whole"
            self._move(draft, path)
        except BaseException as error:
            with suppress(OSError):
                if self._recover():  # The move had finished after all.
                    if isinstance(error, OSError):
                        return []
                    raise
                whole = f"the old {kind} is whole there" if old else "nothing is there"
            message = f"cannot move the result to {path} ({error}); {whole}"
            if isinstance(error, OSError):
                raise OSError(message) from error
            error.add_note(message)
            raise
        try:
            self._forget()
        except OSError as error:
            return [f"{path} is written, but {self._old} could not be removed: {error}"]
        return []

    def _move(self, source: str, target: str) -> None:
        """Some object stores keep emptied folders for a while, and refuse to move onto one."""
        if self._exists(target) and not self._has_files(target):
            self._system.delete(target)
            if self._exists(target):
                for file in list(self._files(source)):
                    self._system.move(source + file, target + file)
                self._system.delete(source)
                return
        self._system.move(source, target)

    def discard(self, token: str) -> list[str]:
        """Remove a draft, unless a replacement that could not be undone still refers to it."""
        with suppress(OSError):
            if not self._exists(self._journal) or token.encode() not in self._read_journal():
                self._system.delete(self.draft(token))
        return []

    def recover(self) -> list[str]:
        """Wait for a replacement that is under way, or settle one that was interrupted."""
        if not self._exists(self._journal):
            return []
        with self._locked():
            tokens = re.findall(rb'"draft": "(\w{32})"', self._read_journal())
            self._recover()
            for token in tokens:  # Its writer has ended, and may have left other partitions.
                self.discard(token.decode())
        return [f"a write to {self.path} was under way"]

    def check_whole(self) -> None:
        """Refuse to read a table that shows signs of being only a part of one."""
        self.recover()
        status = self._system.status(self.path)
        names = set(self._system.names(self.path) if status and status.is_folder else ())
        if "_temporary" in names and "_SUCCESS" not in names:
            raise DataError(f"{self.path} is still being written, or its writer was killed")
        for name in sorted(names):
            if re.fullmatch(rf"\.{_PART}\.crc", name) and name[1:-4] not in names:
                raise DataError(
                    f"{self.path} has lost {name[1:-4]}; if that is meant, delete {name} too"
                )

    def _recover(self) -> bool:
        """Settle the journal, under the lock. The result is whether its draft is now in place."""
        system = self._system
        try:
            journal = json.loads(self._read_journal())
        except ValueError:  # There is none, or it was cut short before anything moved.
            system.delete(self._marker)
            system.delete(self._journal)
            return False
        part = journal["part"]
        path = self.path + part
        here, old, new = set(self._files(path)), set(journal["old"]), set(journal["new"])
        draft, is_aside = self.draft(journal["draft"]) + part, self._exists(self._marker)
        if is_aside and new <= here and not self._has_files(draft):
            self._forget()
            return True
        aside = set(self._files(self._old))
        is_as_left = here <= new and old <= aside if is_aside else here <= old
        if aside and not is_as_left:
            raise OSError(
                f"a write to {path} was interrupted, and something else has changed it "
                f"since. What it held before is in {self._old}; move that away or delete it"
            )
        if is_aside and here <= new:
            system.delete(path)
        system.delete(self._marker)
        # By copies, so that the old folder stays whole if this fails too.
        for file in sorted(aside):
            source, target = system.status(self._old + file), system.status(path + file)
            if source is not None and (target is None or target.st_size < source.st_size):
                system.copy(self._old + file, path + file)
        if is_aside and aside:
            system.copy_permissions(self._old, path)
        with suppress(OSError):  # The old folder is whole again in any case.
            self._forget()
            system.delete(draft)
        return False

    def _forget(self) -> None:
        for path in (self._old, self._journal, self._marker):
            self._system.delete(path)

    def _read_journal(self) -> bytes:
        return self._system.read(self._journal) if self._exists(self._journal) else b""

    def _remove_abandoned_drafts(self) -> Iterator[str]:
        """Remove the drafts whose writers are dead, and warn of those whose writers may be."""
        names: list[str] = []
        with suppress(OSError):
            names = self._system.names(f"{self._parent}/")
        for path in sorted(f"{self._parent}/{name}" for name in names):
            ours = re.fullmatch(rf"{re.escape(self.prefix)}\.(\w{{32}})\.(tmp|lock)", path)
            if ours and ours[2] == "lock" and self._is_local:
                with suppress(OSError), lock_file(Path(path), wait=False) as is_abandoned:
                    if is_abandoned:
                        self.discard(ours[1])
                continue
            is_locked = ours and self.draft_lock(ours[1]).name in names
            is_of_old_release = re.search(r"/_[0-9a-f]{32}\.(tmp|old)$", path)
            if (ours or is_of_old_release) and not is_locked and self._has_files(path):
                yield f"{path} was left by a write that was killed, unless that is still running"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if self._is_local:
            with locked(Path(self.path)):
                yield
            return
        system = self._system
        try:
            with leased(RemotePath(self.path, system)) as self._system:
                yield
        finally:
            self._system = system

    def _exists(self, path: str) -> bool:
        return self._system.status(path) is not None

    def _has_files(self, path: str) -> bool:
        return next(self._files(path), None) is not None

    def _files(self, path: str) -> Iterator[str]:
        """What to append to `path` for each file at or below it."""
        status = self._system.status(path)
        if status is None:
            return
        if not status.is_folder:
            yield ""
            return
        names: list[str] = []
        with suppress(FileNotFoundError):  # An object store removes empty folders at any time.
            names = self._system.names(path)
        for name in names:
            if re.fullmatch(f"{_PART}|{_BOOKKEEPING}", name):  # This saves a request for each.
                yield f"/{name}"
            else:
                yield from (f"/{name}{rest}" for rest in self._files(f"{path}/{name}"))


def _partitions(files: Iterable[str]) -> list[str]:
    """The folders that hold rows or a stamp."""
    places = (file.rpartition("/") for file in files)
    return sorted({folder for folder, _, name in places if re.fullmatch(f"{_PART}|{STAMP}", name)})


def _exchanged(first: str, second: str) -> bool:
    """Swap two local folders in one step. Only Linux can, and not on every file system."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
