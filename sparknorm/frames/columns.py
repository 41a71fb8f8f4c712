"""Scoring a pandas or Arrow frame in this process, through the scorer that Spark's workers use."""

from collections.abc import Mapping, Sequence
from typing import TypeVar, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrow_tables import as_table, column_names, matching
from sparknorm.core.context import Value, map_arrays
from sparknorm.core.module import Module
from sparknorm.core.signature import TABLE, TensorType
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.frames.inputs import Inputs
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.scorer import Scorer
from sparknorm.frames.streaming import scored_tiles
from sparknorm.frames.typed_readers import as_sent, reader_for

Frame = TypeVar("Frame", bound="pd.DataFrame | pa.Table | pa.RecordBatch")

# Spark sends no more at once, and a reader takes all the rows that it gets for a first tile.
_ROWS_AT_ONCE = 10_000


def check_frame(frame: object, caller: str, on_spark: str = "transform") -> None:
    """Refuse what is not a frame. `on_spark` is what to use for a Spark DataFrame."""
    if isinstance(frame, pd.DataFrame | pa.Table | pa.RecordBatch):
        return
    given, remedy = type(frame).__name__, "make one, or for arrays use the module itself"
    if type(frame).__module__.startswith("pyspark.sql"):
        given, remedy = "a Spark DataFrame", f"use {on_spark}"
    raise ConfigError(f"{caller} takes a pandas DataFrame or an Arrow table, not {given}; {remedy}")


class InputColumns:
    """The columns of a frame that feed a net, with the `spec` by which they are read."""

    def __init__(self, table: pa.Table, spec: ColumnSpec) -> None:
        self.table, self.spec = table, spec

    @classmethod
    def of(
        cls, frame: Frame, net: Module, inputs: Inputs, dtype: type[np.floating] | None
    ) -> "InputColumns":
        def holds_files(name: str) -> bool:
            return inputs.image is not None and "binary" in str(as_table(frame, [name])[0].type)

        spec = inputs.spec(net, dtype, holds_files)
        return cls(in_time_zones(as_table(frame, spec.names), inputs.time_zones or {}), spec)

    def batches(self) -> list[pa.Array]:
        """The rows, in the form in which Spark sends them to a UDF."""
        is_table = self.spec.kind == TABLE
        columns = [
            column.combine_chunks() if is_table else _with_exact_decimals(column.combine_chunks())
            for column in self.table.columns
        ]
        whole = as_sent(self.spec, iter(columns))
        return [whole.slice(start, _ROWS_AT_ONCE) for start in range(0, len(whole), _ROWS_AT_ONCE)]

    def types(self) -> Value:
        """The type of each input, as its first valid row shows it."""
        if self.spec.kind == TABLE:
            return TensorType(TABLE, columns=self.spec.names)
        for tile in reader_for(self.spec, from_pandas=True).stream(self.batches()):
            if tile.valid.any():
                return map_arrays(TensorType.of, tile.x)
        parts = tuple(TensorType(part.kind, part.shape) for part in self.spec.parts)
        return parts or TensorType(self.spec.kind, self.spec.shape)

    def scored(self, scorer: Scorer) -> dict[str, pa.Array]:
        """Each of the scorer's outputs, under its name."""
        pieces = list(scored_tiles(scorer, self.batches(), from_pandas=True))
        nothing = np.empty(0), np.empty(0, bool)
        return {
            output.name: pa.concat_arrays(
                [piece[i] for piece in pieces] or [output.encode(*nothing)]
            )
            for i, output in enumerate(scorer.outputs)
        }


def _with_exact_decimals(column: pa.Array) -> pa.Array:
    """Arrow's own cast of a decimal to a float may be off in the last bit, where Spark's is not."""
    if pa.types.is_decimal(column.type) and column.type.scale > 0:
        return column.cast(pa.string()).cast(pa.float64())
    return column


def in_time_zones(table: pa.Table, zones: Mapping[str, str]) -> pa.Table:
    """`table`, in which these columns' times get their zone if they came without one."""
    for column, zone in zones.items():
        for name in matching(table.column_names, column):
            kind = table.schema.field(name).type
            if zone == "UTC" or not pa.types.is_timestamp(kind) or kind.tz is not None:
                continue
            try:
                zoned = pc.assume_timezone(
                    table[name], zone, ambiguous="earliest", nonexistent="latest"
                )
            except pa.ArrowInvalid:
                raise DataError(
                    f"column {name!r} has times without a zone, and the zone {zone!r} of the Spark "
                    "session is unknown here; give the column its zone with .dt.tz_localize"
                ) from None
            table = table.set_column(table.column_names.index(name), name, zoned)
    return table


def check_new_columns(frame: Frame, added: Sequence[str], inputs: Sequence[str]) -> None:
    """Refuse to replace a column that is not an input, as a stage does."""
    names = column_names(frame)
    read = {own for name in inputs for own in matching(names, name)}
    for name in added:
        if set(matching(names, name)) - read:
            raise SchemaError(
                f"the output column {name!r} already exists, and is not an input; drop or rename it"
            )


def with_columns(frame: Frame, added: Mapping[str, pa.Array], kept: Sequence[bool] | None) -> Frame:
    """A frame of the same kind with these columns too, and with only the rows that are `kept`."""
    if isinstance(frame, pd.DataFrame):
        series = {name: _as_series(column, frame.index) for name, column in added.items()}
        result = frame.assign(**series)
        return result if kept is None else result.loc[np.asarray(kept)]
    columns = [
        (name, column)
        for name, column in zip(frame.schema.names, frame.columns, strict=True)
        if name not in added
    ]
    names, arrays = zip(*columns, *added.items(), strict=True)
    table = type(frame).from_arrays(list(arrays), list(names), metadata=frame.schema.metadata)
    return cast(Frame, table if kept is None else table.filter(pa.array(kept, pa.bool_())))


def _as_series(column: pa.Array, index: pd.Index) -> pd.Series:
    # A null would otherwise round large integers to floats.
    return pd.Series(column.to_pandas(integer_object_nulls=True).array, index)
