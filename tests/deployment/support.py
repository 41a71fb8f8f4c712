"""Whole processes, started as a user would start them."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
ENVIRONMENT = {key: value for key, value in os.environ.items() if "SPARK" not in key}
ENVIRONMENT.pop("PYTHONPATH", None)
ENVIRONMENT |= {"PATH": f"{BIN}:{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"}


def call(*command, cwd=ROOT, code=0, **variables):
    """What the command printed, on both streams."""
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "timeout": 1200,
    }
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT | variables, **options)
    assert done.returncode == code, done.stdout[-4000:]
    return done.stdout


@contextlib.contextmanager
def running(*command, log=subprocess.DEVNULL, **variables):
    """Kills the command and its process group, the JVM included, at the end of the block."""
    options = {"stdout": log, "stderr": log, "start_new_session": True}
    with subprocess.Popen(
        list(map(str, command)), cwd=ROOT, env=ENVIRONMENT | variables, **options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):  # It has ended by itself.
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
