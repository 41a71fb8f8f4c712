"""Reading a module from a model file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sparknorm.core import tensor_file, tree
from sparknorm.core.module import Module
from sparknorm.files import PathLike, located


@contextmanager
def opened(
    content: bytes, source: object, classes: tree.Classes | None = None
) -> Iterator[tuple[Module, dict[str, Any]]]:
    """The module and the header of a model file. Trouble with either is a FormatError."""
    with tensor_file.parsed("model", content, source) as (header, arrays):
        yield tree.unflatten(header["module"], arrays, classes), header


def from_bytes(content: bytes, source: object, classes: tree.Classes | None = None) -> Module:
    with opened(content, source, classes) as (module, _):
        return module


def load(path: PathLike) -> Module:
    """Read a file written by `Module.save`. It imports nothing and runs no code from the file."""
    return from_bytes(located(path).read_bytes(), path)
