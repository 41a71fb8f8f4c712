"""Running a module over Arrow columns on an executor: the core that every route shares."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.errors import ShapeError
from sparknorm.spark.reader import ColumnSpec, Reader, Tile
from sparknorm.spark.writer import Output

ONNXRUNTIME = "onnxruntime"

# From a module's output to one array for each output column.
Head = Callable[[Value], Sequence[Array]]


@contextmanager
def naming(spec: ColumnSpec) -> Iterator[None]:
    """Add the column to a layer's complaint about a shape."""
    try:
        yield
    except ShapeError as error:
        raise ShapeError(f"{spec.label}: {error}") from None


def whole(output: Value) -> Sequence[Array]:
    return list(output.values()) if isinstance(output, dict) else [output]


@dataclass(frozen=True)
class Scalars:
    """A head that gives each value of a row its own column."""

    count: int

    def __call__(self, output: Array) -> Sequence[Array]:
        if (width := math.prod(output.shape[1:])) != self.count:
            raise ShapeError(
                f"the module gives {width} values a row, for {self.count} output columns"
            )
        return list(output.reshape(len(output), width).T)


@dataclass
class Scorer:
    module: Module
    spec: ColumnSpec
    outputs: Sequence[Output]
    head: Head
    engine: str
    _plans: dict[Shape | None, Callable[[Array], Value]] = field(default_factory=dict)

    def stream(self, columns: Iterable[Any], *, from_pandas: bool = False) -> Iterator[list[Any]]:
        return map(self.encoded, Reader(self.spec, from_pandas=from_pandas).stream(columns))

    def encoded(self, tile: Tile) -> list[Any]:
        """An Arrow array for each output."""
        arrays = self._score(tile.x) if len(tile.x) else [np.empty(0)] * len(self.outputs)
        return [out.encode(a, tile.valid) for out, a in zip(self.outputs, arrays, strict=True)]

    def _score(self, x: Array) -> Sequence[Array]:
        engine = "auto" if self.engine == ONNXRUNTIME else self.engine
        with kernels.engine(engine), naming(self.spec):
            arrays = self.head(self._plan(x.shape[1:])(x))
            if any(len(array) != len(x) for array in arrays):
                raise ShapeError(f"{self.module.label} must give one row of output for each row")
            return arrays

    def _plan(self, shape: Shape) -> Callable[[Array], Value]:
        key = shape if self.engine == ONNXRUNTIME else None
        if key not in self._plans:
            if key is None:
                self._plans[key] = self.module._predictor()
            else:
                from sparknorm.formats.runtime import compile_with_onnxruntime

                self._plans[key] = compile_with_onnxruntime(self.module, shape)
        return self._plans[key]
