"""Files are written whole, and a killed writer leaves nothing for good."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sparknorm import files

STALLED_WRITER = """
import os, runpy, sys
write_atomically = runpy.run_path(sys.argv[1])["write_atomically"]
os.fsync = lambda descriptor: (print(flush=True), sys.stdin.read())
write_atomically(sys.argv[2], b"never finished")
"""


def test_a_draft_stays_while_its_writer_lives_and_goes_after_a_kill(tmp_path):
    path = tmp_path / "checkpoint"
    command = [sys.executable, "-c", STALLED_WRITER, files.__file__, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        files.write_atomically(path, b"first")
        assert len(list(tmp_path.iterdir())) == 2
        writer.kill()
    files.write_atomically(path, b"second")
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"second")]


def test_a_file_stays_unless_it_is_to_be_replaced(tmp_path):
    files.write_atomically(path := tmp_path / "model", b"first", replace=False)
    with pytest.raises(FileExistsError):
        files.write_atomically(path, b"second", replace=False)
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"first")]


def test_a_link_stays_and_its_target_keeps_its_permissions(tmp_path):
    (target := tmp_path / "first").write_bytes(b"old")
    target.chmod(0o640)
    (link := tmp_path / "latest").symlink_to("first")
    files.write_atomically(link, b"new")
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o640)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        files.write_atomically(pipe, b"new")
    assert pipe.is_fifo()


def test_a_draft_folder_stays_while_in_use_and_goes_after_a_kill(tmp_path):
    (tmp_path / ".sparknorm-killed.tmp").touch()
    (tmp_path / ".sparknorm-killed.folder/model").mkdir(parents=True)
    with files.draft_folder(tmp_path) as folder:
        files.write_atomically(tmp_path / "file", b"")
        assert folder.is_dir()
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


@pytest.mark.parametrize("has_locks", [True, False])
def test_locked_updates_all_count(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(files, "_open_locked", lambda path, wait: None)
    (path := tmp_path / "count").write_text("0")

    def add_one(_):
        with files.locked(path):
            files.write_atomically(path, b"%d" % (int(path.read_text()) + 1))

    count = 40 if has_locks else 3
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(count)))
    assert [file.read_text() for file in tmp_path.iterdir()] == [str(count)]
