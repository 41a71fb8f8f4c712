"""python describe_api.py: print the public API of the sparknorm in the working folder, as JSON.

The package is imported and inspected, because constructors, getters, setters and commands are
generated at run time. This file also runs against the released commit, so it may use only what
that has.

A description is a tree. A dict holds members by name, a list holds the arguments of something that
can be called, each as [name, kind, default], and None is a plain attribute.
"""

import dataclasses
import importlib.util
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import typer
from pyspark.ml.param import Params

PACKAGES = (
    "sparknorm",
    "sparknorm.cli",
    "sparknorm.errors",
    "sparknorm.formats.bigdl",
    "sparknorm.formats.caffe",
    "sparknorm.formats.mlflow",
    "sparknorm.formats.onnx",
    "sparknorm.formats.pytorch",
    "sparknorm.ml",
    "sparknorm.nn",
    "sparknorm.nn.init",
    "sparknorm.optim",
    "sparknorm.spark",
    "sparknorm.testing",
    "sparknorm.testing.fixtures",
)
# The special methods through which users call an object, index it or loop over it.
_PROTOCOLS = ("__call__", "__getitem__", "__setitem__", "__iter__", "__len__", "__enter__")


def of_package(package: ModuleType) -> dict[str, Any]:
    return {name: _of_value(getattr(package, name)) for name in package.__all__}


def _of_value(value: Any) -> Any:
    if inspect.isclass(value):
        return _of_class(value)
    return _arguments(value) if inspect.isroutine(value) else None


def _of_class(kind: type) -> dict[str, Any]:
    # A field with no default is only an annotation, and a stage gains attributes as it is built.
    stage = kind() if issubclass(kind, Params) else None
    names = {*dir(kind), *dir(stage)}.union(*map(inspect.get_annotations, kind.__mro__))
    members: dict[str, Any] = {}
    for name in sorted(names):
        is_internal = any(hasattr(getattr(b, name, None), "is_internal") for b in kind.__mro__)
        if name in _PROTOCOLS or not (name.startswith("_") or is_internal):
            member = getattr(kind, name, None)
            members[name] = _arguments(member) if inspect.isroutine(member) else None
    members["<constructor>"] = _arguments(kind)
    if stage is not None:
        # A stage's `**params` takes exactly its params, which are compared by name.
        members["<constructor>"] = [a for a in _arguments(kind) if a[1] != "VAR_KEYWORD"]
        members["<params>"] = _keywords(
            {p.name: stage.getOrDefault(p) if stage.hasDefault(p) else None for p in stage.params}
        )
    if issubclass(kind, BaseException):
        members["<caught as>"] = dict.fromkeys(base.__name__ for base in kind.__mro__)
    return members


def _arguments(function: Callable[..., Any]) -> list[list[str | None]]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Python's own exceptions and some of their methods have no signature.
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _text(p.default)]
        for p in parameters
    ]


def _keywords(defaults: Mapping[str, Any]) -> list[list[str | None]]:
    return [[name, "KEYWORD_ONLY", _text(default)] for name, default in defaults.items()]


def _text(default: object) -> str:
    """A default's repr, without what differs between runs or when a class moves to another file."""
    default = str(default) if isinstance(default, Path) else default
    return re.sub(r"<(?:\w+\.)*(.*?) at 0x[0-9a-f]+>", r"<\1>", repr(default))


def of_commands(app: typer.Typer) -> dict[str, Any]:
    """Each command as a function, whose keywords are the spellings of its flags."""
    root: Any = typer.main.get_command(app)
    commands = {"<before the command>": root, **root.commands}
    return {name: _command_arguments(command) for name, command in commands.items()}


def _command_arguments(command: Any) -> list[list[str | None]]:
    places: list[list[str | None]] = []
    flags: list[list[str | None]] = []
    for parameter in command.params:
        default = None if parameter.required else _text(parameter.default)
        if parameter.param_type_name == "argument":
            places.append([f"argument {len(places) + 1}", "POSITIONAL_ONLY", default])
        else:
            value = "" if parameter.is_flag else " VALUE"
            spellings = [*parameter.opts, *parameter.secondary_opts]
            flags += [[flag + value, "KEYWORD_ONLY", default] for flag in spellings]
    return places + flags


def of_job_file(job: type) -> dict[str, Any]:
    """Each section of a job file as a function, whose keywords are its keys."""
    return {
        name: _keywords({key.name: key.default for key in dataclasses.fields(section)})
        for name, section in typing.get_type_hints(job).items()
        if dataclasses.is_dataclass(section)
    }


def describe() -> dict[str, Any]:
    from sparknorm.cli.commands.app import app
    from sparknorm.cli.job.config import Job

    found = filter(importlib.util.find_spec, PACKAGES)
    packages = {name: of_package(importlib.import_module(name)) for name in found}
    return packages | {"command line": of_commands(app), "job file": of_job_file(Job)}


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    print(json.dumps(describe()))
