"""Stored tensors as arrays, from the model's own file or from data files in its folder."""

import math
import os
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.files import AnyPath
from sparknorm.formats.guards import Budget

FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
INTEGERS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32, TensorProto.INT64)


def dtype_of(data_type: int) -> np.dtype:
    if data_type not in (*FLOATS, *INTEGERS, TensorProto.BOOL):
        raise FormatError(f"the type {TensorProto.DataType.Name(data_type)} is not supported")
    return np.dtype(helper.tensor_dtype_to_np_dtype(data_type))


def external_file(model: AnyPath, tensor: str, location: str) -> AnyPath:
    """The file of weights at `location`, which must lie in the folder of the file `model`.

    In Hugging Face's cache both are links into one folder of blobs, so that folder counts too.
    """
    where = f"the tensor {tensor!r} is stored in {location!r}"
    if not isinstance(model, Path):
        if (remote := model.parent.file_within(location)) is None:
            raise FormatError(f"{where}, but there is no such file beside the model")
        return remote
    named = Path(os.path.abspath(model.parent / location))  # noqa: PTH100 (links must stay)
    path, blobs = Path(os.path.realpath(model.parent / location)), model.resolve().parent
    is_cached = path.parent == blobs and named.is_relative_to(model.parent.absolute())
    if not (is_cached or path.is_relative_to(model.parent.resolve())):
        raise FormatError(f"{where}, which is outside the model's folder")
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on too long a name)
        raise FormatError(f"{where}, but there is no such file beside the model")
    return path


class TensorReader:
    def __init__(self, model: AnyPath, budget: Budget) -> None:
        self._model = model
        self._budget = budget
        self._files_seen: set[tuple[int, int]] = set()
        self._fetched: dict[AnyPath, bytes] = {}

    def read(self, tensor: TensorProto) -> Array:
        dtype = dtype_of(tensor.data_type)
        if min(tensor.dims, default=0) < 0 or len(tensor.dims) > 32:
            raise FormatError(f"the tensor {tensor.name!r} has an impossible shape")
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._read_external(tensor, dtype.newbyteorder("<"))
        return numpy_helper.to_array(tensor)

    def _read_external(self, tensor: TensorProto, dtype: np.dtype) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries["location"], int(entries.get("offset", 0))
        where = f"the tensor {tensor.name!r} is stored in {location!r}"
        path = external_file(self._model, tensor.name, location)
        count = math.prod(tensor.dims)
        size, available = count * dtype.itemsize, self._counted_size(path)
        if int(entries.get("length", size)) != size or not 0 <= offset <= available - size:
            raise FormatError(f"{where}, which lacks its {size} bytes at offset {offset}")
        self._budget.spend(count)
        if isinstance(path, Path):
            return np.fromfile(path, dtype, count, offset=offset).reshape(tensor.dims)
        return np.frombuffer(self._fetched[path], dtype, count, offset).reshape(tensor.dims)

    def _counted_size(self, path: AnyPath) -> int:
        """The bytes of a data file, which add to the budget once. A remote one is fetched."""
        if not isinstance(path, Path):
            if path not in self._fetched:
                self._fetched[path] = path.read_bytes()
                self._budget.earn(len(self._fetched[path]))
            return len(self._fetched[path])
        status = path.stat()
        if (status.st_dev, status.st_ino) not in self._files_seen:
            self._files_seen.add((status.st_dev, status.st_ino))
            self._budget.earn(status.st_size)
        return status.st_size
