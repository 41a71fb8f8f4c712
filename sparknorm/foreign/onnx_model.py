"""An ONNX model as a layer, which onnxruntime runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Value, arrays_in
from sparknorm.core.fields import Converted, config, content, transient
from sparknorm.core.records import Record, setting
from sparknorm.core.signature import FLOAT, INTEGER, TEXT, Meaning, TensorType
from sparknorm.errors import ConfigError, DataError, ShapeError
from sparknorm.foreign.base import Wrapped, chunks, joined
from sparknorm.foreign.sessions import Session, one_line, session_for
from sparknorm.kernels.threads import thread_count

# The input values of one run, which bound its memory. An id grows into a vector, so it counts more.
_VALUES_PER_RUN = 1 << 17
_VALUES_PER_ID = 256
_KINDS = {"f": FLOAT, "i": INTEGER, "u": INTEGER, "b": INTEGER, "O": TEXT}
_DTYPES = [np.dtype(code).name for code in "efdbhiqBHIQ?O"]


@dataclass(frozen=True)
class Port(Record):
    """An input or an output of an ONNX model.

    Args:
        dtype: NumPy's name for its elements, with "object" for text.
        shape: That of one row, with None for a free size.
        has_batch_axis: False where the model's whole tensor belongs to one row.
    """

    name: str = setting(checks.text)
    dtype: str = setting(checks.one_of(*_DTYPES))
    shape: tuple[int | None, ...] = setting(checks.sequence(checks.optional(checks.integer(0))))
    has_batch_axis: bool = setting(checks.flag, True)

    @property
    def kind(self) -> str:
        return _KINDS[np.dtype(self.dtype).kind]

    @property
    def type(self) -> TensorType:
        return TensorType(self.kind, None if self.kind == TEXT else self.shape)

    @property
    def text_count(self) -> int:
        """How many texts a row has. Each is an input or an output of the layer."""
        return math.prod(size or 1 for size in self.shape) if self.kind == TEXT else 0

    @property
    def names(self) -> list[str]:
        count = self.text_count
        return [f"{self.name}_{index}" for index in range(count)] if count > 1 else [self.name]

    def fits(self, row: Sequence[int | None]) -> bool:
        if len(row) == len(self.shape):
            return all(size in (None, given) for size, given in zip(self.shape, row, strict=True))
        # A lone number comes from Spark as a scalar or as a vector, whichever its type suggests.
        return {*row, *self.shape} <= {1}

    def to_tensor(self, parts: Sequence[Array]) -> Array:
        """The model's tensor, from the batch of each of `names`."""
        if self.kind == TEXT:
            return np.stack(parts, 1).reshape(len(parts[0]), *(size or 1 for size in self.shape))
        (values,) = parts
        tensor = np.ascontiguousarray(values, self.dtype)
        if self.kind == INTEGER and values.dtype != tensor.dtype and (tensor != values).any():
            raise DataError(
                f"{self.name} takes {self.dtype}, which cannot hold {values[tensor != values][0]}"
            )
        return tensor if tensor.ndim == len(self.shape) + 1 else tensor.reshape(-1, *self.shape)

    def from_tensor(self, tensor: Array) -> list[Array]:
        """The batch of each of `names`, from the model's tensor."""
        if self.kind == TEXT:
            return list(tensor.reshape(len(tensor), self.text_count).T)
        wide = np.int64 if self.kind == INTEGER else np.result_type(tensor, np.float32)
        return [tensor.astype(wide, copy=False)]


_PORTS = checks.sequence(Port.parse)


class OnnxModel(Wrapped):
    """Runs an ONNX model in onnxruntime. `onnx.wrap` makes one from a file.

    Args:
        files: The model, followed by its files of weights. `file_sizes` tells where they end.
        batch_size: The number of rows that the model insists on, if any.
        row_by_row: Whether each row runs alone, because its neighbours could change its result.
        meaning: What the first output of floats stands for.
    """

    takes_mixed_lengths = False

    files: Converted[Array, bytes | Array] = content()
    file_sizes: tuple[int, ...] = config(checks.sequence(checks.integer(0)))
    inputs: tuple[Port, ...] = config(_PORTS)
    outputs: tuple[Port, ...] = config(_PORTS)
    batch_size: int | None = config(checks.optional(checks.integer(1)), default=None)
    row_by_row: bool = config(checks.flag, default=False)
    meaning: str = config(checks.one_of(*(m.value for m in Meaning)), default="scores")
    _session: Session | None = transient()

    def validate(self) -> None:
        if sum(self.file_sizes) != len(self.files) or not self.inputs or not self.outputs:
            raise ConfigError(f"{self.label}: it needs inputs, outputs, and files of those sizes")

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for port in self.inputs for name in port.names)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(name for port in self.outputs for name in port.names)

    @property
    def takes_several(self) -> bool:
        return len(self.input_names) > 1

    @property
    def output_count(self) -> int:
        return len(self.output_names)

    @property
    def input_type(self) -> tuple[TensorType, ...]:
        return tuple(port.type for port in self.inputs for _ in port.names)

    def output_type(self, x: Value) -> Value:
        ports = [port for port in self.inputs for _ in port.names]
        for port, given in zip(ports, self._in_order(x), strict=True):
            if given.kind != port.kind and {given.kind, port.kind} != {FLOAT, INTEGER}:
                raise ShapeError(f"{self.label}: {port.name} takes {port.kind}, not {given.kind}")
            if port.kind != TEXT and not port.fits(given.shape):
                raise ShapeError(
                    f"{self.label}: {port.name} takes rows of shape {port.shape}, not {given.shape}"
                )
        return self._in_output_form([port.type for port in self.outputs for _ in port.names])

    def output_meaning(self, given: Meaning) -> Meaning:
        return Meaning(self.meaning)

    def infer(self, x: Value, ctx: Context) -> Value:
        parts = self._in_order(x)
        if len({len(part) for part in parts}) > 1:
            raise DataError(f"the inputs have {' and '.join(str(len(p)) for p in parts)} rows")
        if len(parts[0]):
            self.output_type(tuple(map(TensorType.of, parts)))
        remaining = iter(parts)
        tensors = [port.to_tensor([next(remaining) for _ in port.names]) for port in self.inputs]
        runs = [
            self._checked_run([tensor[rows] for tensor in tensors])
            for rows in chunks(len(parts[0]), self._rows_per_run(tensors))
        ]
        types = [port.type for port in self.outputs for _ in port.names]
        return self._in_output_form(
            [joined([run[index] for run in runs], kind) for index, kind in enumerate(types)]
        )

    def _in_order(self, x: Value) -> list[Any]:
        names = self.input_names
        if len(arrays_in(x)) != len(names) or (isinstance(x, dict) and x.keys() != set(names)):
            raise ShapeError(f"{self.label}: expected the inputs {', '.join(names)}")
        return [x[name] for name in names] if isinstance(x, dict) else arrays_in(x)

    def _in_output_form(self, parts: list[Any]) -> Value:
        return dict(zip(self.output_names, parts, strict=True)) if parts[1:] else parts[0]

    def _rows_per_run(self, tensors: list[Array]) -> int:
        if self.row_by_row:
            return 1
        values = sum(
            math.prod(tensor.shape[1:]) * (_VALUES_PER_ID if tensor.dtype.kind == "i" else 1)
            for tensor in tensors
        )
        return self.batch_size or _VALUES_PER_RUN // max(values, 1)

    def _checked_run(self, tensors: list[Array]) -> list[Array]:
        rows, batches = len(tensors[0]), []
        for port, result in zip(self.outputs, self.run(tensors), strict=True):
            tensor = result if port.has_batch_axis else result[None]
            expected = (self.batch_size if port.has_batch_axis else 1) or rows
            if tensor.shape[:1] != (expected,) or not port.fits(tensor.shape[1:]):
                raise ShapeError(
                    f"{self.label}: {port.name} has shape {result.shape} for {expected} rows, "
                    f"where each should have shape {port.shape}"
                )
            batches += port.from_tensor(tensor[:rows])
        return batches

    def run(self, tensors: Sequence[Array]) -> list[Array]:
        """One call of the model on a batch for each of `inputs`, with its outputs as they come.

        A fixed batch is filled up with copies of the last row.
        """
        feeds = {}
        for port, tensor in zip(self.inputs, tensors, strict=True):
            if not port.has_batch_axis:
                tensor = tensor[0, ...]
            elif (missing := (self.batch_size or 0) - len(tensor)) > 0:
                tensor = np.concatenate([tensor, tensor[-1:].repeat(missing, axis=0)])
            feeds[port.name] = tensor
        session = self._opened()
        try:
            return list(session.run([port.name for port in self.outputs], feeds))
        except Exception as error:  # onnxruntime's errors have no common base.
            raise DataError(f"{self.label} fails on these rows: {one_line(error)}") from None

    def _opened(self) -> Session:
        session = self._session
        if (
            session is None
            or session.threads != thread_count()
            or session.content is not self.files
        ):
            session = self._session = session_for(self.files, self.file_sizes)
            self.files = session.content
        return session
