"""Whenever a replacement fails or is killed, a whole table remains. These tests need no JVM."""

import contextlib
import shutil
from itertools import count
from pathlib import Path

import pytest

from sparknorm import Model, nn
from sparknorm.cli.io import catalog
from sparknorm.errors import ConfigError, DataError
from sparknorm.files import LocalFileSystem, lock_file
from sparknorm.spark.storage.partitions import Partitioning
from sparknorm.spark.storage.replacement import Replacement, Rules

OLD = {"_SUCCESS": "", "part-00000-a": "old 0", "day=1/part-00001-a": "old 1"}
NEW = {"_SUCCESS": "", "part-00000-b": "new 0", "part-00001-b": "new 1"}
TOKEN = "a" * 32


class Killed(BaseException):
    pass


class CopyingFiles(LocalFileSystem):
    """Moves, copies and deletions go piece by piece. The changes counted in `failing` fail."""

    def __init__(self, failing=range(0), error=OSError):
        self.failing, self.error, self.changes = failing, error, 0

    def _change(self):
        self.changes += 1
        if self.changes in self.failing:
            raise self.error

    def write(self, uri, content):
        for length in (len(content) // 2, len(content)):
            self._change()
            super().write(uri, content[:length])

    def copy(self, uri, target):
        self.write(target, self.read(uri))

    def move(self, uri, target):
        for name in content_of(Path(uri)):
            self.copy(f"{uri}/{name}", f"{target}/{name}")
            self.delete(f"{uri}/{name}")
        self.delete(uri)

    def delete(self, uri):
        for path in [*(f"{uri}/{name}" for name in content_of(Path(uri))), uri]:
            if Path(path).exists():
                self._change()
                super().delete(path)


class LingeringFolders(LocalFileSystem):
    """Like SeaweedFS through s3a: no folder can be removed, and none is moved onto."""

    def move(self, uri, target):
        if Path(target).exists():
            raise OSError("declined")
        if Path(uri).is_dir():
            shutil.copytree(uri, target)
        else:
            self.copy(uri, target)
        self.delete(uri)

    def delete(self, uri):
        for path in filter(Path.is_file, [Path(uri), *Path(uri).rglob("*")]):
            path.unlink()


def put(folder, files):
    for name, text in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def content_of(folder):
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def rules(path, kind="table", **more):
    return Rules(kind, True, "", str(path), **more)


def replacing(table, system, old=OLD):
    shutil.rmtree(table.parent, ignore_errors=True)
    replacement = Replacement(system, str(table))
    put(table, old)
    put(replacement.draft(TOKEN), NEW)
    return replacement


def killed_at(change):
    return CopyingFiles(range(change, 1000), Killed)


@pytest.mark.parametrize("old", [OLD, {}])
def test_after_a_kill_and_another_during_recovery_the_table_is_whole(tmp_path, old):
    table, seen = tmp_path / "lake/table", []
    for change in count(1):
        with contextlib.suppress(Killed):
            replacing(table, killed_at(change), old).commit(TOKEN, rules(table))
            break
        for again in count(1):
            with contextlib.suppress(Killed):
                Replacement(killed_at(again), str(table)).recover()
                break
        seen.append(content_of(table))
    assert all(content in (old, NEW) for content in seen)
    assert (seen[0], seen[-1]) == (old, NEW)
    assert list(table.parent.iterdir()) == [table]


@pytest.mark.parametrize("failures", [1, 1000])
def test_after_a_failed_move_the_error_says_where_a_whole_table_is(tmp_path, failures):
    table, places = tmp_path / "lake/table", set()
    for change in range(1, 35):
        replacement = replacing(table, CopyingFiles(range(change, change + failures)))
        try:
            replacement.commit(TOKEN, rules(table))
            place, expected = table, NEW
        except OSError as error:
            replacement.discard(TOKEN)
            where = str(error).rpartition(" is whole ")[2]
            place = table if where == "there" else Path(where.removeprefix("in "))
            expected = OLD if "the old table" in str(error) else NEW
        assert content_of(place) == expected
        places.add(place.suffix)
    assert places == ({""} if failures == 1 else {"", ".old", ".tmp"})


@pytest.mark.parametrize("can_exchange", [False, True])
def test_after_a_kill_each_partition_is_old_or_new(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("sparknorm.spark.storage.replacement._exchanged", lambda *paths: False)

    def partition(age):
        return {f"part-00000-{age}": age, f"part-00001-{age}": age, "_made_from": age}

    old = dict.fromkeys(["y=1/d=1", "y=1/d=2", "y=1/d=a%20b"], partition("old"))
    new = old | dict.fromkeys(["y=1/d=a%20b", "y=1/d=3", "y=2/d=1"], partition("new"))
    new["y=1/d=2"] = {"_made_from": "new"}
    written = ["y=1/d=a b", "y=1/d=3", "y=2/d=1"]
    stamps = {f"/{name}": "new" for name in [*written, "y=1/d=2"]}
    table = tmp_path / "lake/table"
    some = rules(table, partitioning=Partitioning(("y", "d"), True, stamps))
    for change in count(1):
        shutil.rmtree(table.parent, ignore_errors=True)
        replacement = Replacement(killed_at(change), str(table))
        for name, files in old.items():
            put(table / name, files)
        for name in written:
            put(f"{replacement.draft(TOKEN)}/{name}", partition("new"))
        with contextlib.suppress(Killed):
            replacement.commit(TOKEN, some)
            break
        was_moving = Path(f"{replacement.prefix}.marker").exists()
        was_moving &= Path(f"{replacement.prefix}.journal").exists()
        Replacement(LocalFileSystem(), str(table)).recover()
        assert not (was_moving and Path(replacement.draft(TOKEN)).exists())
        assert all(content_of(table / name) in (old.get(name, {}), new[name]) for name in new)
    assert {str(path.relative_to(table)): content_of(path) for path in table.glob("*/*")} == new
    assert list(table.parent.iterdir()) == [table]


def test_folders_that_linger_without_files_are_not_in_the_way(tmp_path):
    replacement = replacing(table := tmp_path / "lake/table", LingeringFolders())
    replacement.commit(TOKEN, rules(table))
    assert content_of(table) == NEW
    assert replacement.prepare(rules(table)) == []
    put(replacement.draft(TOKEN), OLD)
    replacement.commit(TOKEN, rules(table))
    assert content_of(table.parent) == {f"table/{name}": text for name, text in OLD.items()}


def test_a_table_that_was_put_there_after_a_kill_stays(tmp_path):
    table = tmp_path / "lake/table"
    with pytest.raises(Killed):
        replacing(table, killed_at(16)).commit(TOKEN, rules(table))
    put(table, theirs := {"part-00000-c": "theirs"})
    with pytest.raises(OSError, match=r"held before is in .*\.old"):
        Replacement(LocalFileSystem(), str(table)).prepare(rules(table))
    assert content_of(table).items() >= theirs.items()


def test_a_draft_is_removed_if_its_writer_is_dead_and_named_if_that_is_unknown(tmp_path):
    replacement = Replacement(LocalFileSystem(), str(table := tmp_path / "day=1"))
    live, dead, unknown = (letter * 32 for letter in "abc")
    for token in (live, dead, unknown):
        put(replacement.draft(token), NEW)
    replacement.draft_lock(dead).touch()
    with lock_file(replacement.draft_lock(live), wait=True):
        (warning,) = replacement.prepare(rules(table))
    assert replacement.draft(unknown) in warning
    assert set(map(str, tmp_path.iterdir())) == set(map(replacement.draft, (live, unknown)))
    assert "=" not in warning  # Spark's readers would not skip such a draft.


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("table", OLD | {"notes.txt": ""}),
        ("table", OLD | {"raw/part-00000": ""}),
        ("table", OLD | {"day=1/notes.txt": ""}),
        ("table", OLD | {"_delta_log/0.json": ""}),
        ("table", OLD | {"_spark_metadata/0": ""}),
        ("table", {".git/HEAD": ""}),
        ("table", {"metadata/part-00000": ""}),
        ("table", {"": "a file"}),
        ("stage", OLD),
        ("stage", {"first/metadata/part-00000": ""}),
        ("stage", {"metadata/part-00000": "", "notes.txt": ""}),
    ],
)
def test_what_is_no_older_output_stays(tmp_path, kind, files):
    put(path := tmp_path / "out", files)
    with pytest.raises(ConfigError, match=f"is not a saved {kind}"):
        Replacement(LocalFileSystem(), str(path)).check(rules(path, kind))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (OLD | {".part-00001-a.crc": ""}, "has lost part-00001-a"),
        ({"part-00000": "", "_temporary/0/part-00001": ""}, "its writer was killed"),
    ],
)
def test_a_part_of_a_table_is_not_read(tmp_path, files, message):
    put(tmp_path, files)
    with pytest.raises(DataError, match=message):
        Replacement(LocalFileSystem(), str(tmp_path)).check_whole()


def test_a_model_does_not_replace_data_through_a_link(tmp_path):
    put(tmp_path, {"rows.csv": "a"})
    (link := tmp_path / "m.safetensors").symlink_to("rows.csv")
    with pytest.raises(ConfigError, match=r"rows\.csv is not an earlier output"):
        catalog.check_free([link], overwrite=True)


def test_caffe_weights_are_taken_back_if_the_prototxt_cannot_follow(tmp_path):
    put(tmp_path, before := {"m.caffemodel": "old", "m.prototxt/in the way": ""})
    model = Model(nn.Sequential(nn.Linear(2, 2)))
    with pytest.raises(IsADirectoryError):
        catalog.save_model(model, tmp_path / "m.prototxt")
    assert content_of(tmp_path) == before
