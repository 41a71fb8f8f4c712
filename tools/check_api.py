"""python tools/check_api.py: fail if anything public in the released commit no longer works.

`describe_api.py` inspects both versions, each in a process of its own, and griffe compares them.
Additions pass. Removals fail, as do renamed or moved arguments and changed defaults.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import griffe

RELEASED = "5db7d7dc5480517cc818f20f83477dab705eb5ab"
ROOT = Path(__file__).resolve().parents[1]
# Defaults that are spelt otherwise and mean what they meant, each with its reason.
RESPELT = {
    # None reads UTF-8 too. A job that states the encoding thereby accepts odd characters in it.
    "job file.input: parameter default was changed: encoding, from 'UTF-8' to None",
}


def export(commit: str, folder: Path) -> None:
    """Write the package as it was in `commit` into `folder`."""
    archive = folder / "released.zip"
    command = ["git", "-C", str(ROOT), "archive", f"--output={archive}", commit, "sparknorm"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(
            f"cannot read the released commit {commit[:7]} ({done.stderr.strip()}). This check "
            "needs a git clone with its history; in a shallow one, run `git fetch --unshallow`"
        )
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)


def described(folder: Path) -> Any:
    """The description of the sparknorm package in `folder`."""
    command = [sys.executable, str(ROOT / "tools/describe_api.py")]
    variables = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    done = subprocess.run(command, cwd=folder, env=variables, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(f"cannot inspect the sparknorm in {folder}; the error is above")
    return json.loads(done.stdout)


def _modelled(name: str, description: Any) -> griffe.Object:
    """A description as griffe's own objects."""
    result: griffe.Object
    if isinstance(description, dict):
        result = griffe.Module(name)
        for key, member in description.items():
            result.set_member([key], _modelled(key, member))
    elif isinstance(description, list):
        parameters = []
        for key, kind, default in description:
            # griffe takes an argument with no default for a required one, even *args.
            shown = "..." if kind.startswith("VAR_") else default
            parameters.append(
                griffe.Parameter(key, kind=griffe.ParameterKind[kind.lower()], default=shown)
            )
        result = griffe.Function(name, parameters=griffe.Parameters(*parameters))
    else:
        result = griffe.Attribute(name)
    result.public = True
    return result


def breakages(old: Any, new: Any) -> list[str]:
    """A line for each way in which `new` breaks code that was written for `old`."""
    # A change to a base class shows in every subclass, and is reported once.
    owners: dict[tuple[str, str], list[str]] = defaultdict(list)
    for found in griffe.find_breaking_changes(_modelled("api", old), _modelled("api", new)):
        what = found.kind.value.lower()
        if isinstance(argument := found.old_value or found.new_value, griffe.Parameter):
            what += f": {argument.name}"
        if isinstance(found, griffe.ParameterChangedDefaultBreakage):
            what += f", from {found.old_value.default} to {found.new_value.default}"
        owners[found.obj.name, what].append(found.obj.path.removeprefix("api."))
    return [
        f"{paths[0]}: {what}" + f" (and in {len(paths) - 1} more)" * (len(paths) > 1)
        for (_, what), paths in owners.items()
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        export(RELEASED, Path(folder))
        old, new = pool.map(described, [Path(folder), ROOT])
    if broken := [line for line in breakages(old, new) if line not in RESPELT]:
        sys.exit("\n  ".join([f"These break the public API of commit {RELEASED[:7]}:", *broken]))
    print(f"The public API of commit {RELEASED[:7]} is kept.")


if __name__ == "__main__":
    main()
