"""Binary weights: the blobs of each layer, by name."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.files import PathLike, located
from sparknorm.formats.caffe.shapes import MAX_AXES
from sparknorm.formats.guards import MAX_FILE_BYTES
from sparknorm.formats.protobuf import field_at, message_classes

MAX_LAYERS = 100_000
MAX_LAYER_FIELDS = 1_000

# Packed floats are declared as bytes, which have the same wire form and become an array without
# a Python object for each number.
_SCHEMA = {
    "Net": {"layer": (100, "*Layer")},
    "Layer": {"name": (1, "bytes"), "type": (2, "bytes"), "blobs": (7, "*bytes")},
    "V1Layer": {"v0": (1, "bytes"), "name": (4, "bytes"), "blobs": (6, "*bytes")},
    "Shape": {"dim": (1, "*int64")},
    "Blob": {
        "num": (1, "int32"),
        "channels": (2, "int32"),
        "height": (3, "int32"),
        "width": (4, "int32"),
        "data": (5, "*bytes"),
        "shape": (7, "Shape"),
        "double_data": (8, "*bytes"),
        "raw_data_type": (10, "int32"),
        "raw_data": (12, "bytes"),
    },
    "UnpackedBlob": {"data": (5, "*float"), "double_data": (8, "*double")},
}
_LAYER_KINDS = {100: "Layer", 2: "V1Layer"}
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_MYCAFFE_MARK = b"mycaffe.ai"
_OTHER_FORMATS = {
    b"\x89HDF": "an HDF5 snapshot; save it with snapshot_format: BINARYPROTO",
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with git lfs pull",
}


@dataclass
class Weights:
    """The blobs of a caffemodel by layer, and the fork of Caffe if the encoding shows it."""

    path: str
    layers: dict[str, list[Array]] = field(default_factory=dict)
    fork: str | None = None


class _Field(NamedTuple):
    number: int
    payload: memoryview
    size: int  # as declared: more than the payload's where the file is cut short


@cache
def _classes() -> dict[str, Any]:
    return message_classes(_SCHEMA)


def read(path: PathLike) -> Weights:
    file = located(path)
    if file.stat().st_size > MAX_FILE_BYTES:
        raise FormatError(f"{path}: a caffemodel may have at most {MAX_FILE_BYTES:,} bytes")
    content = file.read_bytes()
    for magic, what in _OTHER_FORMATS.items():
        if content.startswith(magic):
            raise FormatError(f"{path}: not a caffemodel but {what}")
    weights = Weights(str(path), fork="MyCaffe" if content.endswith(_MYCAFFE_MARK) else None)
    layers = 0
    try:
        for record in _fields(memoryview(content), MAX_LAYERS, weights.fork == "MyCaffe"):
            if record.number in _LAYER_KINDS:
                _read_layer(record, weights)
                layers += 1
    except DecodeError as error:
        where = f" after layer {next(reversed(weights.layers))!r}" if weights.layers else ""
        raise FormatError(f"{path}: not a caffemodel, or damaged{where}: {error}") from None
    if not layers:
        raise FormatError(f"{path}: not a caffemodel: it holds no layers")
    return weights


def _fields(data: memoryview, limit: int, has_trailer: bool = False) -> Iterator[_Field]:
    """Split a message into its fields.

    The runtime refuses a cut file whole, and would allocate for any number of empty layers.
    Framing it here lets errors name the layer, and limits apply first.
    """
    end = 0
    for _ in range(limit + 1):
        if end >= len(data) or (has_trailer and data[end] == 0):
            return
        number, start, end = field_at(data, end)
        if number is not None:
            yield _Field(number, data[start:end], end - start)
    raise DecodeError(f"a message has more than {limit:,} fields")


def _read_layer(record: _Field, weights: Weights) -> None:
    kind = _LAYER_KINDS[record.number]
    name = ""
    for part in _fields(record.payload, MAX_LAYER_FIELDS):
        if part.number == _SCHEMA[kind]["name"][0]:
            name = bytes(part.payload).decode(errors="replace")
            if len(record.payload) < record.size:
                break
    where = f"{weights.path}: layer {name!r:.80}"
    if len(record.payload) < record.size:
        raise FormatError(
            f"{where} is truncated: the file ends after {len(record.payload):,} "
            f"of its {record.size:,} bytes"
        )
    layer = _classes()[kind].FromString(record.payload)
    if kind == "V1Layer" and layer.HasField("v0"):
        raise FormatError(
            f"{weights.path}: the V0 format is not supported; convert it with Caffe's "
            "upgrade_net_proto_binary"
        )
    if layer.blobs:
        weights.layers[name] = [_array(blob, weights, where) for blob in layer.blobs]


def _array(content: bytes, weights: Weights, where: str) -> Array:
    blob = _classes()["Blob"].FromString(content)
    if blob.HasField("raw_data"):
        weights.fork = "NVCaffe"
        if blob.raw_data_type not in _RAW_TYPES:
            raise FormatError(f"{where} has raw data of the unknown type {blob.raw_data_type}")
        data, dtype = blob.raw_data, _RAW_TYPES[blob.raw_data_type]
    elif blob.double_data:
        data, dtype = b"".join(blob.double_data), "<f8"
    elif blob.data:
        data, dtype = b"".join(blob.data), "<f4"
    else:
        loose = _classes()["UnpackedBlob"].FromString(content)
        data, dtype = np.array(loose.double_data or loose.data, "<f8").tobytes(), "<f8"
    if len(blob.shape.dim) > MAX_AXES:
        raise FormatError(f"{where} has a blob with more than {MAX_AXES} axes")
    legacy = (blob.num, blob.channels, blob.height, blob.width)
    shape = legacy if any(legacy) else tuple(blob.shape.dim)
    count = len(data) / np.dtype(dtype).itemsize
    if min(shape, default=1) < 1 or math.prod(shape) != count:
        raise FormatError(f"{where} has a blob of shape {shape} that holds {count:.12g} values")
    return np.frombuffer(data, dtype).reshape(shape)


def to_bytes(layers: Sequence[tuple[str, str, Sequence[Array]]]) -> bytes:
    """A caffemodel of float32 blobs, from each layer's name, type and arrays."""
    classes = _classes()
    size = sum(4 * array.size for *_, arrays in layers for array in arrays)
    if size > MAX_FILE_BYTES:
        raise FormatError(f"a caffemodel may have at most {MAX_FILE_BYTES:,} bytes, not {size:,}")
    net = classes["Net"]()
    for name, kind, arrays in layers:
        layer = net.layer.add(name=name.encode(), type=kind.encode())
        for array in arrays:
            blob = classes["Blob"](data=[array.astype("<f4").tobytes()], shape={"dim": array.shape})
            layer.blobs.append(blob.SerializeToString())
    return bytes(net.SerializeToString())
