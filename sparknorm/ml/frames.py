"""Scoring a pandas frame in this process, through the reader and the scorer that Spark uses."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_datetime64_dtype

from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TABLE
from sparknorm.errors import ConfigError, SchemaError, SparknormWarning
from sparknorm.frames.from_pandas import to_arrow
from sparknorm.frames.reader import ColumnSpec, Tile
from sparknorm.frames.scorer import Scorer
from sparknorm.frames.typed_readers import as_sent
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.spark.columns.inputs import Columns, float_type_of, wanted_inputs
from sparknorm.spark.columns.sources import column_names, column_spec, joint_spec
from sparknorm.spark.platform.internals import active_session, is_dataframe, setting

_TABLE_ROWS_AT_ONCE = 8192


def checked_frame(frame: object, caller: str) -> pd.DataFrame:
    if not isinstance(frame, pd.DataFrame):
        given, remedy = type(frame).__name__, "make one, or for arrays use module.predict"
        if is_dataframe(frame):
            given, remedy = "a Spark DataFrame", "use transform"
        raise ConfigError(f"{caller} takes a pandas DataFrame, not {given}; {remedy}")
    return frame


def warn_of_local_times(frame: pd.DataFrame, net: Module) -> None:
    """`toPandas` gives the times of the session's zone without the zone, and they count as UTC."""
    encoder, spark = encoder_of(net), active_session()
    if encoder is None or spark is None:
        return
    read = set(encoder.columns)
    naive = [
        name for name, kind in frame.dtypes.items() if name in read and is_datetime64_dtype(kind)
    ]
    zone = setting(spark, "spark.sql.session.timeZone") if naive else "UTC"
    if zone.removeprefix("Etc/") not in ("UTC", "GMT", "Z", "+00:00"):
        warnings.warn(
            f"column {naive[0]!r} has times without a zone, which count as UTC; if they are times "
            f"in the session's zone, as toPandas gives them, call .dt.tz_localize({zone!r}) on it",
            SparknormWarning,
            stacklevel=3,
        )


def spec_for(
    module: Module, frame: pd.DataFrame, columns: Columns, shape: Any, image: Any, invalid: str
) -> ColumnSpec:
    """How to read the columns that feed `module`, where there is no Spark schema to check."""
    wanted = wanted_inputs(module, columns if isinstance(columns, Mapping) else None)
    given = [columns[name] for name in wanted] if isinstance(columns, Mapping) else [columns]
    dtype = float_type_of(module)
    parts = []
    for each, kind in zip(given, wanted.values(), strict=True):
        names = checks.checked("input", "columns", column_names, each)
        # Among several inputs, image options apply to each column of files that must give floats.
        decodes = not module.takes_several or (kind.kind == FLOAT and _holds_files(frame, names[0]))
        parts.append(column_spec(names, shape, image if decodes else None, invalid, dtype, kind))
    return joint_spec(parts, dtype) if module.takes_several else parts[0]


def _holds_files(frame: pd.DataFrame, name: str) -> bool:
    return any(isinstance(value, bytes | bytearray) for value in frame.get(name, ()))


def scored_columns(frame: pd.DataFrame, scorer: Scorer) -> dict[str, Any]:
    """Each of the scorer's outputs as a NumPy array, in which a Vector is an array too."""
    scorer.outputs = [output.as_array for output in scorer.outputs]
    if scorer.spec.kind == TABLE:
        pieces = list(map(scorer.encoded, _tiles(frame)))
    else:
        pieces = list(scorer.stream([_input_of(frame, scorer.spec)], from_pandas=True))
    return {
        output.name: pa.concat_arrays([piece[i] for piece in pieces]).to_numpy(False, True)
        if pieces
        else np.empty(0, object if output.is_array else output.dtype)
        for i, output in enumerate(scorer.outputs)
    }


def _tiles(frame: pd.DataFrame) -> Iterator[Tile]:
    for start in range(0, len(frame), _TABLE_ROWS_AT_ONCE):
        rows = frame.iloc[start : start + _TABLE_ROWS_AT_ONCE]
        yield Tile(rows, np.ones(len(rows), bool))


def _input_of(frame: pd.DataFrame, spec: ColumnSpec) -> Any:
    for name in spec.names:
        if name not in frame:
            hint = checks.suggestion(name, map(str, frame))
            raise SchemaError(f"there is no column {name!r}; {hint}")
    return as_sent(spec, (to_arrow(frame[name]) for name in spec.names))
