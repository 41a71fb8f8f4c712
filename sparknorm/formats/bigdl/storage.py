"""BigDL's tensors: strided views of flat storages, which lie in the model or in a weights file."""

import hashlib
import math
import struct
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.formats.guards import MAX_FIELDS, Budget, FatalError

_MAGIC = 3721
_TYPES = {0: ">f4", 1: ">f8"}
_TRAILER_BYTES = 4 + 16  # the length of an MD5, and the MD5


class Storages:
    def __init__(self, budget: Budget) -> None:
        self._by_id: dict[int, Array] = {}
        self._budget = budget
        self._has_file = False

    def add_embedded(self, tensor: Any) -> None:
        stored = tensor.storage
        if stored.floats or stored.doubles:
            dtype = np.float32 if stored.floats else np.float64
            self._by_id[stored.id] = np.array(stored.floats or stored.doubles, dtype)

    def add_file(self, content: bytes) -> None:
        """Read a big-endian weights file: magic, count, records (id, type, size, data), MD5."""
        body = memoryview(content)[:-_TRAILER_BYTES]
        magic, count = struct.unpack_from(">iI", body)
        if magic != _MAGIC:
            raise ValueError(f"it does not start with {_MAGIC}")
        if hashlib.md5(body, usedforsecurity=False).digest() != content[-16:]:
            raise ValueError("its checksum does not match")
        if count > MAX_FIELDS:
            raise FormatError(f"{count:,} storages are over the limit of {MAX_FIELDS:,}")
        position = 8
        for _ in range(count):
            key, kind, size = struct.unpack_from(">iiI", body, position)
            if kind not in _TYPES:
                raise FormatError(f"it holds values of type {kind}; floats and doubles are read")
            self._by_id[key] = np.frombuffer(body, _TYPES[kind], size, position + 12)
            position += 12 + self._by_id[key].nbytes
        self._budget.earn(len(content))
        self._has_file = True

    def array(self, tensor: Any) -> Array:
        self.add_embedded(tensor)
        if tensor.storage.id not in self._by_id:
            raise FatalError(
                "the weights file belongs to another model, or to another save of this one"
                if self._has_file
                else "its weights are in a separate file; pass that as `weights`"
            )
        flat, shape, strides = self._by_id[tensor.storage.id], tensor.shape, tensor.strides
        if not 0 < len(shape) <= 8 or min(shape) < 1 or min(strides) < 0 or tensor.offset < 1:
            raise FormatError("a tensor has an impossible shape")
        last = tensor.offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
        if last > flat.size:
            raise FormatError(f"a tensor needs {last} values, but its storage has {flat.size}")
        self._budget.spend(math.prod(shape))
        steps = [step * flat.itemsize for step in strides]
        view = np.lib.stride_tricks.as_strided(flat[tensor.offset - 1 :], tuple(shape), steps)
        return view.astype(flat.dtype.newbyteorder("="))
