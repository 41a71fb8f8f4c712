"""python tools/check_api.py: fail if a name that the released user docs show no longer works.

Additions pass. Removals fail, as do renamed or moved arguments and changed defaults.
"""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RELEASED = "0641b58444de9d21e0ccedb8daff424295cdd26f"
ROOT = Path(__file__).resolve().parents[1]
# Breaks that were made on purpose: a line of this check's report, and the reason.
DELIBERATE = {
    "sparknorm.nn.TableEncoder: parameter default was changed: treatments, from {} to None": (
        "both mean no treatments"
    ),
}
# The special methods through which users call an object, index it or loop over it.
PROTOCOLS = {"__call__", "__getitem__", "__iter__", "__len__"}


def export(commit: str, folder: Path) -> None:
    """Write the package and its docs as they were in `commit` into `folder`."""
    command = ["git", "archive", "--format=zip", commit, "sparknorm", "docs", "README.md"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if done.returncode:
        sys.exit(
            f"cannot read the released commit {commit[:7]} ({done.stderr.decode().strip()}). This "
            "check needs the git history; in a shallow clone, run `git fetch --unshallow`"
        )
    zipfile.ZipFile(io.BytesIO(done.stdout)).extractall(folder)


def described(folder: Path) -> Any:
    """What `describe_api.py` says of the sparknorm package in `folder`."""
    command = [sys.executable, str(ROOT / "tools/describe_api.py")]
    variables = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    return json.loads(subprocess.check_output(command, cwd=folder, env=variables))


def documented(description: dict[str, Any], docs: str) -> dict[str, Any]:
    """The commands, the job file, and the Python names that occur in the code of `docs`."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", docs, re.DOTALL))
    shown = set(re.findall(r"\b(?!_)\w+", code)) | PROTOCOLS
    return {
        path: arguments
        for path, arguments in description.items()
        if "." not in path or path.rpartition(".")[2] in shown
    }


def breakages(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A line for each way in which `new` breaks code that was written for `old`."""
    lines = []
    for path, arguments in old.items():
        if path in new:
            lines += [f"{path}: {change}" for change in _changes(arguments, new[path])]
        elif (owner := path.rpartition(".")[0]) in new or owner not in old:
            lines.append(f"{path}: public object was removed")
    return lines


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name, (position, default) in old.items():
        if name not in new:
            yield f"parameter was removed: {name}"
        elif position not in (None, new[name][0]):
            yield f"positional parameter was moved: {name}"
        elif default is not None and new[name][1] not in (None, default):
            yield f"parameter default was changed: {name}, from {default} to {new[name][1]}"
    for name, (_, default) in new.items():
        if default is None and (name not in old or old[name][1] is not None):
            yield f"parameter is now required: {name}"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        export(RELEASED, folder)
        pages = [folder / "README.md", *folder.glob("docs/*.md")]
        old = documented(described(folder), "\n".join(page.read_text("utf-8") for page in pages))
    broken = [line for line in breakages(old, described(ROOT)) if line not in DELIBERATE]
    if broken:
        sys.exit(
            "\n  ".join([f"These break what the docs of commit {RELEASED[:7]} show:", *broken])
        )
    print(f"The {len(old)} names that the docs of commit {RELEASED[:7]} show still work.")


if __name__ == "__main__":
    main()
