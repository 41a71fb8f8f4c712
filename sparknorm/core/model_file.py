"""A module as the bytes of a safetensors file, and back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from sparknorm.core import tensor_file, tree
from sparknorm.files import PathLike, located

if TYPE_CHECKING:
    from sparknorm.core.module import Module


def to_bytes(module: Module, **notes: object) -> bytes:
    """A model file. `notes` are further JSON entries of its header."""
    flat = tree.flatten(module)
    tree.check_distinct_names(flat.classes)
    return tensor_file.dump("model", {"module": flat.spec, **notes}, flat.arrays)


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
