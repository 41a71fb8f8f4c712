"""Files are written whole, and a killed writer leaves nothing for good."""

import subprocess
import sys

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
