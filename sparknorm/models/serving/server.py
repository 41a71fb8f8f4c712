"""A model's prediction for one row."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from sparknorm import kernels, nn
from sparknorm.arrow_tables import as_table
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError, InvalidRowsError
from sparknorm.frames.inputs import Inputs
from sparknorm.kernels.reference import NumpyKernels
from sparknorm.models.prediction import predicted
from sparknorm.models.tasks import (
    Classification,
    FeatureExtraction,
    Regression,
    SupervisedTask,
    Task,
)
from sparknorm.nn.tables.encoder import encoder_of

if TYPE_CHECKING:
    from sparknorm.models.serving.table_server import TableServer

Row: TypeAlias = Mapping[str, object]


class Served(Protocol):
    """The parts of a `Model`."""

    @property
    def module(self) -> nn.Module: ...
    @property
    def task(self) -> Task: ...
    @property
    def inputs(self) -> Inputs: ...


# Beside the models and not in them, so that a model stays plain to copy and to send.
_SERVERS: WeakKeyDictionary[Served, TableServer] = WeakKeyDictionary()


def predicted_one(model: Served, row: Row) -> dict[str, object]:
    """The columns that `Model.predict` adds, for one row."""
    if not isinstance(row, Mapping):
        raise ConfigError(
            f"predict_one takes a dict of one row's values, not {type(row).__name__}; "
            "for a frame use predict"
        )
    server = _server_of(model)
    if server is not None:
        with suppress(InvalidRowsError):  # The way of frames knows what such a row gives.
            return server(row)
    return _as_a_frame(model, row)


def _server_of(model: Served) -> TableServer | None:
    """Threads that come at once may each make one, and any of those will do."""
    if not isinstance(model.task, SupervisedTask) or type(kernels.active()) is NumpyKernels:
        return None
    server = _SERVERS.get(model)
    if server is not None and server.still_holds():
        return server
    encoder = encoder_of(model.module) if table_columns(model.module) else None
    if type(encoder) is not nn.TableEncoder:
        return None
    from sparknorm.models.serving.table_server import TableServer

    server = _SERVERS[model] = TableServer(model.module, encoder, model.task, model.inputs)
    return server


def _as_a_frame(model: Served, row: Row) -> dict[str, object]:
    net, task, inputs = model.module, model.task, model.inputs
    if inputs.handle_invalid == "skip":
        inputs = replace(inputs, handle_invalid="keep")
    read = _columns_read(model)
    # The other keys only lend their names to the error for a column that is missing.
    table = as_table(
        {key: [v if read is None or str(key).lower() in read else None] for key, v in row.items()}
    )
    scored = predicted(net, task, inputs, table)
    # An added column may replace an input of its name. No added column has the type null.
    kept = {name for name in table.column_names if not _is_output(name, task)}
    return {
        name: column[0].as_py()
        for name, column in zip(scored.column_names, scored.columns, strict=True)
        if name not in kept and column.type != pa.null()
    }


def _is_output(name: str, task: Task) -> bool:
    if isinstance(task, FeatureExtraction):
        return name in (task.output_cols or [task.output_col])
    is_quantiles = isinstance(task, Regression) and task.quantiles and name == task.quantiles_col
    return bool(is_quantiles) or (isinstance(task, SupervisedTask) and name in task.output_names())


def _columns_read(model: Served) -> set[str] | None:
    """In lower case. None where the model finds its columns only among those of a frame."""
    net, task, inputs = model.module, model.task, model.inputs
    if isinstance(net, nn.ColumnScaler) or not (table_columns(net) or inputs.columns):
        return None
    names = inputs.spec(net, np.float32, lambda name: False).names
    label = [task.label_col] if isinstance(task, Classification) else []
    return {name.lower() for name in (*names, *label)}
