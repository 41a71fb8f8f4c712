"""A crash at any moment leaves a whole file, also where a move copies."""

import contextlib
from itertools import count
from pathlib import Path

import pytest

from sparknorm import files, remote_locks
from sparknorm.errors import ConfigError
from sparknorm.remote_paths import RemotePath, Status, hidden_prefix
from tests.deployment.support import wait_for

RIVALS_LOCK = f"store://bucket/{hidden_prefix('model')}.lock.1"


class Killed(BaseException):
    pass


class CopyingStore:
    """Every write shows half done, a move is a copy, and nothing works after the last change."""

    def __init__(self, objects=(), changes=-1):
        self.objects, self.changes = dict(objects), changes

    def _change(self, uri, content):
        if self.changes == 0:
            raise Killed
        self.changes -= 1
        self.objects.pop(uri, None)
        self.objects |= {} if content is None else {uri: content}

    def status(self, uri):
        return Status(False, len(self.objects[uri])) if uri in self.objects else None

    def names(self, uri):
        return [name.removeprefix(uri) for name in self.objects]

    def read(self, uri):
        if uri not in self.objects:
            raise FileNotFoundError(uri)
        return self.objects[uri]

    def write(self, uri, content):
        for length in (0, len(content) // 2, len(content)):
            self._change(uri, content[:length])

    def move(self, uri, target):
        assert target not in self.objects
        self.write(target, self.read(uri))
        self.delete(uri)

    def copy_permissions(self, uri, target):
        pass

    def delete(self, uri):
        self._change(uri, None)


def model_in(objects, changes=-1):
    return RemotePath("store://bucket/model", CopyingStore(objects, changes))


def content_of(objects):
    path = model_in(objects)
    return path.read_bytes() if path.exists() else None


def after_each_crash(objects, content):
    for changes in count():
        path = model_in(objects, changes)
        with contextlib.suppress(Killed):
            files.write_atomically(path, content)
            return
        yield path.system.objects


@pytest.mark.parametrize("before", [{}, {"store://bucket/model": b"old"}])
def test_two_crashes_in_a_row_leave_a_whole_file_and_the_next_write_tidies_up(before):
    seen = set()
    for once in after_each_crash(before, b"first"):
        seen.add(content_of(once))
        for twice in after_each_crash(once, b"second"):
            assert content_of(twice) in (content_of(once), b"second")
            files.write_atomically(path := model_in(twice), b"third")
            assert path.system.objects == {path.uri: b"third"}
    assert seen == {content_of(before), b"first"}


def test_a_file_stays_unless_it_is_to_be_replaced():
    files.write_atomically(path := model_in({}), b"first", replace=False)
    with pytest.raises(FileExistsError, match="store://bucket/model"):
        files.write_atomically(path, b"second", replace=False)
    assert path.system.objects == {path.uri: b"first"}


def test_a_draft_that_a_rival_begins_meanwhile_stays():
    path, rivals = model_in({}), f"store://bucket/.model.{'0' * 32}.tmp"
    path.system.copy_permissions = lambda uri, target: path.system.write(rivals, b"half")
    for content in (b"first", b"second"):
        files.write_atomically(path, content)
    assert path.system.objects == {path.uri: b"second", rivals: b"half"}


@pytest.fixture
def short_leases(monkeypatch):
    for name, seconds in {"TO_RENEW": 0.01, "TO_EXPIRE": 0.05, "TO_WAIT": 60}.items():
        monkeypatch.setattr(remote_locks, f"_SECONDS_{name}", seconds)


def test_the_lock_of_a_killed_job_is_taken_over(short_leases):
    with files.locked(path := model_in({RIVALS_LOCK: b"..."})):
        assert RIVALS_LOCK not in path.system.objects
    assert not path.system.objects


def test_a_lock_that_grows_is_respected(short_leases, monkeypatch):
    monkeypatch.setattr(remote_locks, "_SECONDS_TO_WAIT", 0.2)
    path = model_in({RIVALS_LOCK: b""})
    sizes = count()
    path.system.status = lambda uri: Status(False, next(sizes))
    with pytest.raises(OSError, match="another job is replacing"), files.locked(path):
        pass
    assert list(path.system.objects) == [RIVALS_LOCK]


def test_a_holder_renews_its_lock(short_leases):
    with files.locked(path := model_in({})):
        wait_for(lambda: any(path.system.objects.copy().values()))
    assert not path.system.objects


def test_a_holder_that_stalled_changes_nothing_more(monkeypatch):
    def write_after_a_stall(path):
        with remote_locks.leased(path) as system:
            monkeypatch.setattr(remote_locks, "_SECONDS_HELD", -1)
            system.write(path.uri, b"late")

    with pytest.raises(OSError, match="could not renew its lock"):
        write_after_a_stall(path := model_in({}))
    assert not path.system.objects


def test_names_change_without_touching_the_host():
    path = model_in({}).with_suffix(".onnx")
    assert str(path.with_stem("other")) == "store://bucket/other.onnx"
    assert str(RemotePath("dbfs:/net.pt", None).with_suffix(".bin")) == "dbfs:/net.bin"


def test_a_file_within_a_folder_cannot_lie_outside_it():
    folder = model_in({"store://bucket/a/b": b"", "store://bucket/a/../c": b""}).parent / "a"
    assert str(folder.file_within("./b")) == "store://bucket/a/b"
    assert [folder.file_within(name) for name in ("../c", "/b", "none")] == [None] * 3


@pytest.mark.parametrize("uri", ["file:/a b", "file:///a b", "FILE://localhost/a b", "/a b"])
def test_a_file_uri_is_a_local_path(uri):
    assert files.located(uri) == Path("/a b")


def test_a_uri_that_pathlib_has_mangled_is_refused():
    assert files.located("12:30.onnx") == Path("12:30.onnx")
    with pytest.raises(ConfigError, match="as a string"):
        files.located(Path("hdfs://host/model"))
