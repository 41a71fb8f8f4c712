"""Running a module over Arrow columns: the core that every route and `Model.predict` share."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter

import numpy as np
import pyarrow as pa

from sparknorm import kernels
from sparknorm.arrays import Array, is_frame
from sparknorm.core import checks
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.inference import Predictor
from sparknorm.core.layer import Layer
from sparknorm.core.module import Module
from sparknorm.core.signature import TABLE, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import output_types
from sparknorm.errors import ConfigError, DataError, InvalidRowsError, ShapeError, invalid_message
from sparknorm.frames.outputs import Output
from sparknorm.frames.reader import ColumnSpec, Tile
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.optim.fitting.trunk import Split, split_trunk

ONNXRUNTIME = "onnxruntime"
ENGINE = checks.optional(checks.one_of(*kernels.ENGINES, ONNXRUNTIME))

# No layer gives more values at once than this, unless a few rows have that many.
_MOST_VALUES, _FEWEST_ROWS = 1 << 21, 8
# The widened codes of so many rows of a table stay in the cache.
_BLOCK_ROWS = 528

# From a module's output to one array for each output column.
Head = Callable[[Value], Sequence[Array]]


def chosen_engine(engine: str | None) -> str:
    """The engine that the user named, or else the default that holds on the driver now."""
    return str(checks.checked("transform", "engine", ENGINE, engine) or kernels.requested_engine())


@contextmanager
def column_in_shape_errors(spec: ColumnSpec) -> Iterator[None]:
    """Within this block, a layer's complaint about a shape also names the input column."""
    try:
        yield
    except ShapeError as error:
        raise ShapeError(f"{spec.label}: {error}") from None


def _widest_row(net: Module, x: Value) -> int:
    """The most values that any layer gives for one of these rows, as far as types tell."""
    widths = [1]

    def note(layer: Layer, taken: Value, given: Value) -> None:
        widths.extend(math.prod(filter(None, kind.shape or ())) for kind in arrays_in(given))

    # A user's layer may refuse a trial on no rows in any way. A real fault shows when it runs.
    with suppress(Exception):
        types = TensorType(TABLE) if is_frame(x) else map_arrays(TensorType.of, x)
        output_types(trace(net, types), types, note)
    return max(widths)


def _in_blocks(predict: Callable[[Value], Value], codes: Array) -> Value:
    starts = range(0, len(codes), _BLOCK_ROWS)
    blocks = [predict(codes[start : start + _BLOCK_ROWS]) for start in starts]
    by_output = zip(*map(arrays_in, blocks), strict=True)
    return map_arrays(lambda _: np.concatenate(next(by_output)), blocks[0])


def column_per_tensor(output: Value) -> Sequence[Array]:
    """A head that gives each of the module's outputs its own column."""
    return arrays_in(output)


@dataclass(frozen=True)
class ColumnPerValue:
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
    """All that a worker needs to turn an input column into the output columns."""

    module: Module
    spec: ColumnSpec
    outputs: Sequence[Output]
    head: Head
    engine: str
    _plans: dict[object, Callable[[Value], Value]] = field(default_factory=dict)
    _rows_at_once: int | None = None

    def pieces(self, tile: Tile) -> Iterator[Tile]:
        """The tile in smaller ones, where the net makes its rows far wider than they came."""
        if not tile.valid.any():
            yield tile
            return
        if self._rows_at_once is None:
            self._rows_at_once = max(_MOST_VALUES // _widest_row(self.module, tile.x), _FEWEST_ROWS)
        if len(tile.valid) > self._rows_at_once and self.spec.kind == TABLE:
            tile = self._coded(tile)
        done = 0
        for start in range(0, len(tile.valid), self._rows_at_once):
            valid = tile.valid[start : start + self._rows_at_once]
            rows = slice(done, done + int(valid.sum()))
            yield Tile(map_arrays(itemgetter(rows), tile.x), valid)
            done = rows.stop

    @cached_property
    def _split(self) -> Split | None:
        """The net cut after its codings, if those give each row equally many codes."""
        split = split_trunk(self.module, TensorType(TABLE)) if encoder_of(self.module) else None
        return None if split is None or split.types[0].varies else split

    def _coded(self, tile: Tile) -> Tile:
        """Coding a column has a fixed cost, so a table is coded before it is cut into pieces."""
        if self.engine == ONNXRUNTIME or self._split is None:
            return tile
        try:
            with kernels.engine(self.engine):
                return Tile(self._split.trunk.predict(tile.x), tile.valid)
        except InvalidRowsError:  # The pieces will deal with it.
            return tile

    def encoded(self, tile: Tile) -> list[pa.Array]:
        """Score one tile, and give an Arrow array for each output."""
        by_cell = self.spec.keeps_invalid_cells and isinstance(self.head, ColumnPerValue)
        if by_cell and not (cells := np.isfinite(tile.x)).all():
            return self._encoded_by_cell(tile, cells)
        try:
            arrays = self._score(tile.x) if tile.valid.any() else [np.empty(0)] * len(self.outputs)
        except InvalidRowsError as error:
            return self.encoded(self._without_invalid(tile, error))
        return [out.encode(a, tile.valid) for out, a in zip(self.outputs, arrays, strict=True)]

    def _without_invalid(self, tile: Tile, error: InvalidRowsError) -> Tile:
        if self.spec.strict:
            raise DataError(
                invalid_message(error.column or self.spec.names[0], error.cause)
            ) from None
        valid = tile.valid.copy()
        valid[np.flatnonzero(valid)[error.rows]] = False
        kept = np.flatnonzero(valid[tile.valid])
        return Tile(
            tile.x.take(kept) if is_frame(tile.x) else map_arrays(itemgetter(kept), tile.x), valid
        )

    def _encoded_by_cell(self, tile: Tile, cells: Array) -> list[pa.Array]:
        # No other output depends on an invalid cell, so any number can stand in for it.
        arrays = self._score(np.where(cells, tile.x, 1))
        encoded = []
        usable_by_column = cells.reshape(len(cells), -1).T
        for out, values, usable in zip(self.outputs, arrays, usable_by_column, strict=True):
            valid = tile.valid.copy()
            valid[tile.valid] = usable
            encoded.append(out.encode(values[usable], valid))
        return encoded

    def _score(self, x: Value) -> Sequence[Array]:
        engine = "auto" if self.engine == ONNXRUNTIME else self.engine
        with kernels.engine(engine), column_in_shape_errors(self.spec):
            arrays = self.head(self._plan(x)(x))
            if any(len(array) != len(arrays_in(x)[0]) for array in arrays):
                raise ShapeError(f"{self.module.label} must give one row of output for each row")
            return arrays

    def _plan(self, x: Value) -> Callable[[Value], Value]:
        if self.engine == ONNXRUNTIME and self.spec.kind == TABLE:
            raise ConfigError(
                "the onnxruntime engine takes no raw table; leave out engine, or use onnx.save"
            )
        split = self._split if self.spec.kind == TABLE and not is_frame(x) else None
        key = map_arrays(TensorType.of, x) if self.engine == ONNXRUNTIME else split is None
        if key not in self._plans:
            if self.engine == ONNXRUNTIME:
                from sparknorm.formats.runtime import compile_with_onnxruntime

                self._plans[key] = compile_with_onnxruntime(self.module, key)
            elif split is None:
                self._plans[key] = Predictor(self.module)
            else:
                self._plans[key] = partial(_in_blocks, Predictor(split.rest))
        return self._plans[key]
