"""The container of models and checkpoints: safetensors, with a versioned JSON header.

The metadata holds `sparknorm` (JSON with `kind`, `format` and the content's own keys) and
`sha256`, which covers that text and every array.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from sparknorm.arrays import Array
from sparknorm.core import tree
from sparknorm.core.tree import canonical, digest
from sparknorm.errors import FormatError, SparknormError

# The format that each kind of file is written in. Every earlier one is still read.
_FORMATS = {"model": 1, "checkpoint": 3}
_MAX_HEADER_BYTES = 32 << 20


def dump(kind: str, header: Mapping[str, Any], arrays: dict[str, Array]) -> bytes:
    text = canonical({"kind": kind, "format": _FORMATS[kind], **header})
    content = safetensors.numpy.save(arrays, {"sparknorm": text, "sha256": digest(text, arrays)})
    if _header_bytes(content) > _MAX_HEADER_BYTES:
        raise FormatError(
            f"this {kind} could not be loaded again, as its config takes over "
            f"{_MAX_HEADER_BYTES >> 20} MiB; keep long lists of numbers in a buffer"
        )
    return content


def model_bytes(module: tree.Node, **notes: object) -> bytes:
    """A model file. `notes` are further JSON entries of its header."""
    flat = tree.flatten(module)
    tree.check_distinct_names(flat.classes)
    return dump("model", {"module": flat.spec, **notes}, flat.arrays)


def _header_bytes(content: bytes) -> int:
    return int.from_bytes(content[:8], "little")


@contextmanager
def parsed(
    kind: str, content: bytes, source: object
) -> Iterator[tuple[dict[str, Any], dict[str, Array]]]:
    """The header and arrays. Whatever is wrong with them, in the block too, is a FormatError."""
    try:
        yield _parse(kind, content)
    except SparknormError as error:
        raise FormatError(f"{source}: {error}") from error
    except (
        SafetensorError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        raise FormatError(f"{source} is damaged, or is not a sparknorm {kind}: {error}") from error


def _parse(kind: str, content: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    # safetensors gives the metadata of a file, but not of bytes.
    size = _header_bytes(content)
    if size > min(_MAX_HEADER_BYTES, len(content) - 8):
        raise ValueError(f"its header is cut short, or is over {_MAX_HEADER_BYTES >> 20} MiB")
    metadata = json.loads(content[8 : 8 + size]).get("__metadata__") or {}
    if "sparknorm" not in metadata:
        raise FormatError(f"this safetensors file holds plain weights, not a sparknorm {kind}")
    header = json.loads(metadata["sparknorm"])
    if header["kind"] != kind:
        raise FormatError(f"this is a {header['kind']}, not a {kind}")
    if header["format"] > _FORMATS[kind]:
        raise FormatError(
            f"format {header['format']} is newer than {_FORMATS[kind]}; upgrade sparknorm"
        )
    arrays = safetensors.numpy.load(content)
    if digest(metadata["sparknorm"], arrays) != metadata["sha256"]:
        raise FormatError("the checksum does not match, so the file is damaged or was altered")
    return header, arrays
