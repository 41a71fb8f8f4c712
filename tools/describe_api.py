"""python describe_api.py: print the API of the sparknorm in the working folder, as JSON.

The package is imported and inspected, because constructors, setters and commands are generated at
run time. This file also runs against the released commit, so it may use only what that has.
"""

import dataclasses
import importlib
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import typer
from pyspark.ml.param import Params

# For each path, the (position, default) of each argument. Either is None where there is none.
Arguments = dict[str, tuple[int | None, str | None]]
Description = dict[str, Arguments]

FORMATS = [f"formats.{name}" for name in ("bigdl", "caffe", "mlflow", "onnx", "pytorch")]
PACKAGES = ["errors", *FORMATS, "ml", "nn", "nn.init", "optim", "spark", "testing"]
# Modules of which the docs show one name.
SINGLE_NAMES = {"spark.local": "start_spark", "testing.fixtures": "spark"}


def of_package(package: ModuleType, *names: str) -> Description:
    found = {}
    for name in names or package.__all__:
        value, path = getattr(package, name), f"{package.__name__}.{name}"
        found[path] = _arguments(value)
        for member in _members(value) if inspect.isclass(value) else ():
            found[f"{path}.{member}"] = _arguments(getattr(value, member, None))
    return found


def _members(kind: type) -> list[str]:
    # A field with no default is only an annotation, and a stage gains attributes as it is built.
    names = set(dir(kind() if issubclass(kind, Params) else kind))
    names.update(*map(inspect.get_annotations, kind.__mro__))
    return [
        name
        for name in sorted(names)
        if not any(hasattr(getattr(base, name, None), "is_internal") for base in kind.__mro__)
    ]


def _arguments(function: Callable[..., Any] | None) -> Arguments:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # It cannot be called, or it is built into Python.
        return {}
    found: Arguments = {}
    for index, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            found["*" if p.kind is p.VAR_POSITIONAL else "**"] = None, "..."
        else:
            default = None if p.default is p.empty else _text(p.default)
            found[p.name] = None if p.kind is p.KEYWORD_ONLY else index, default
    return found


def _text(default: object) -> str:
    """A default's repr, without what differs between runs or when a class moves to another file."""
    default = str(default) if isinstance(default, Path) else default
    return re.sub(r"<(?:\w+\.)*(.*?) at 0x[0-9a-f]+>", r"<\1>", repr(default))


def of_commands(app: typer.Typer) -> Description:
    """Each command as a function, whose keywords are the spellings of its flags."""
    root: Any = typer.main.get_command(app)
    found: Description = {}
    for name, command in {"": root, **root.commands}.items():
        arguments = found[f"sparknorm {name}".strip()] = {}
        places = [p for p in command.params if p.param_type_name == "argument"]
        for p in command.params:
            default = None if p.required else _text(p.default)
            if p in places:
                arguments[f"argument {places.index(p) + 1}"] = None, default
            else:
                for flag in (*p.opts, *p.secondary_opts):
                    arguments[flag if p.is_flag else f"{flag} VALUE"] = None, default
    return found


def of_job_file(job: type) -> Description:
    """Each section of a job file as a function, whose keywords are its keys."""
    return {
        f"job file [{name}]": {
            f.name: (None, _text(f.default)) for f in dataclasses.fields(section)
        }
        for name, section in typing.get_type_hints(job).items()
        if dataclasses.is_dataclass(section)
    }


def describe() -> Description:
    found: Description = {}
    for name in ("sparknorm", *(f"sparknorm.{name}" for name in PACKAGES)):
        found |= of_package(importlib.import_module(name))
    for module, name in SINGLE_NAMES.items():
        found |= of_package(importlib.import_module(f"sparknorm.{module}"), name)
    cli = importlib.import_module("sparknorm.cli")
    return found | of_commands(cli.app) | of_job_file(cli.config.Job)


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    print(json.dumps(describe()))
