"""An MLflow model that takes a frame of named columns, and gives one of predictions."""

import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, wraps
from importlib import import_module
from typing import IO, Any

import pandas as pd
import pyarrow as pa
from mlflow.models import ModelSignature
from mlflow.models import utils as enforcement
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, DataType, Schema
from mlflow.types.schema import AnyType
from mlflow.types.schema import Array as ArrayType

from sparknorm.core.module import Module
from sparknorm.core.signature import TABLE
from sparknorm.errors import DataError
from sparknorm.frames.inputs import float_type_of
from sparknorm.models.model import Model
from sparknorm.models.stored import sized_regression
from sparknorm.models.tasks import Classification, Regression
from sparknorm.nn.tables.codings import Binned, Scaled
from sparknorm.nn.tables.encoder import encoder_of

_ORDER = ("predictedLabel", "prediction", "probability", "quantiles")
# Up to so many rows of a table are scored sooner one by one.
_FEW_ROWS = 8
_TYPES = {pa.int64(): DataType.long, pa.bool_(): DataType.boolean, pa.string(): DataType.string}


class FramePyfunc:
    """Gives a row for each row, in the columns of `_ORDER` whatever the model calls them."""

    def __init__(self, model: Model) -> None:
        task, inputs = model.task, model.inputs
        if isinstance(task, Classification):
            task = replace(
                task,
                prediction_col="prediction",
                probability_col="probability",
                predicted_label_col="predictedLabel",
                raw_prediction_col="",
                label_index_col="",
            )
        else:
            criterion = task.criterion if isinstance(task, Regression) else None
            task = sized_regression(Regression(criterion=criterion), model.module, inputs)
        if inputs.handle_invalid == "skip":
            inputs = replace(inputs, handle_invalid="keep")
        self._model = replace(model, task=task, inputs=inputs)
        spec = inputs.spec(model.module, float_type_of(model.module), lambda name: False)
        self._columns, self._takes_table = list(dict.fromkeys(spec.names)), spec.kind == TABLE
        empty = pa.table(dict.fromkeys(self._columns, pa.nulls(0)))
        scored = self._model.predict(empty)
        # An input that has the name of an output is still of no type, unless it was replaced.
        added = [field.name for field in scored.schema if field.type != pa.null()]
        self._outputs = scored.select(sorted(added, key=_ORDER.index))

    def get_raw_model(self) -> Module:
        return self._model.module

    def signature(self) -> ModelSignature:
        """Inputs may have any type.

        MLflow would refuse integers for a double, a null among integers, and a date as text. The
        model takes all of those, and checks the rest itself.
        """
        outputs = []
        for name, kind in zip(self._outputs.column_names, self._outputs.schema.types, strict=True):
            single = _TYPES.get(kind, DataType.double)
            outputs.append(ColSpec(ArrayType(single) if pa.types.is_list(kind) else single, name))
        inputs = [ColSpec(AnyType(), name) for name in self._columns]
        return ModelSignature(Schema(inputs), Schema(outputs))

    def predict(self, model_input: pd.DataFrame, params: object = None) -> pd.DataFrame:
        model, zone = self._model, _zone_of_spark_udf()
        if zone is not None:
            _check_not_rounded(model.module, model_input)
            known = model.inputs.time_zones
            zones = dict.fromkeys(self._columns if known is None else known, zone)
            model = replace(model, inputs=replace(model.inputs, time_zones=zones))
        names = self._outputs.column_names
        if self._takes_table and zone is None and 0 < len(model_input) <= _FEW_ROWS:
            added = _row_by_row(model, model_input, names)
        else:
            added = model.predict(model_input)[names]
            # MLflow's server writes lists as JSON, but not arrays.
            added = added.map(lambda cell: cell.tolist() if hasattr(cell, "tolist") else cell)
        has_gaps = added.isna().to_numpy().any()  # And NaN is no JSON.
        if has_gaps:
            added = added.astype(object).where(added.notna(), None)
        return pd.DataFrame(added)


def _row_by_row(model: Model, frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    rows = (dict(zip(frame.columns, cells, strict=True)) for cells in frame.to_numpy(object))
    scored = list(map(model.predict_one, rows))
    return pd.DataFrame({name: [row[name] for row in scored] for name in names}, frame.index)


def _check_not_rounded(net: Module, frame: pd.DataFrame) -> None:
    """Spark hands `spark_udf` floats for the integers of a batch that has a null."""
    encoder = encoder_of(net)
    for coding in encoder.codings if encoder else ():
        if not (isinstance(coding, Binned | Scaled) and coding.origin):
            continue
        values = frame[coding.column]
        if values.dtype.kind == "f" and values.hasnans and values.notna().any():
            raise DataError(
                f"column {coding.column!r} has nulls and large integers, which Spark rounds for "
                "spark_udf; cast it to string, or use as_stage(model).transform"
            )


def _zone_of_spark_udf() -> str | None:
    """In MLflow's `spark_udf`: the session's time zone, in which Spark hands over naive times.

    Spark tells it only to its own worker loop, so it is read from that loop's variables.
    """
    for frame, _ in traceback.walk_stack(None) if "pyspark.taskcontext" in sys.modules else ():
        if frame.f_globals.get("__package__", "") in ("pyspark", "pyspark.sql.pandas"):
            own = frame.f_locals
            zone = getattr(own.get("runner_conf"), "timezone", None)  # From Spark 4.2.
            zone = zone or getattr(own.get("self"), "_timezone", None)
            if zone:
                return str(zone)
    return None


@cache
def keep_requests_exact() -> None:
    """Stop MLflow from guessing the types of columns whose signature leaves them open.

    It has pandas infer them, which rounds large integers beside a null and takes "NA" for null,
    and it refuses CSV for such a signature. MLflow has no setting for this, so its readers
    are wrapped. They work as before for every signature that has a typed column.
    """
    # The attribute mlflow.pyfunc may be a lazy stand-in for the module.
    _wrap(import_module("mlflow.pyfunc"), "_enforce_schema", _enforce_on_frame)
    _wrap(enforcement, "_enforce_named_col_schema", _select)
    _wrap(scoring_server, "parse_csv_input", _read_csv)
    _wrap(scoring_server, "dataframe_from_parsed_json", _read_json)
    _wrap(scoring_server, "parse_tf_serving_input", _read_instances)


def _wrap(module: object, name: str, exact: Callable[..., object]) -> None:
    original = getattr(module, name)

    @wraps(original)
    def read(*arguments: object, **named: object) -> object:
        schemas = [each for each in (*arguments, *named.values()) if isinstance(each, Schema)]
        if schemas and all(isinstance(kind, AnyType) for kind in schemas[0].input_types()):
            return exact(original, *arguments, **named)
        return original(*arguments, **named)

    setattr(module, name, read)


def _enforce_on_frame(original: Callable[..., object], given: Any, *others: object) -> object:
    """Make the frame of a list of rows, or of a dict of columns, before pandas infers types."""
    is_columns = isinstance(given, dict) and all(isinstance(v, list) for v in given.values())
    is_table = is_columns or _is_rows(given)
    return original(pd.DataFrame(given, dtype=object) if is_table else given, *others)


def _is_rows(given: object) -> bool:
    return isinstance(given, list) and all(isinstance(row, dict) for row in given)


def _read_instances(
    original: Callable[..., object], request: Mapping[str, object], schema: Schema
) -> object:
    """MLflow would join the values of each key, and so shift them where a row lacks one."""
    rows = request.get("instances")
    return rows if len(request) == 1 and _is_rows(rows) else original(request, schema)


def _select(original: object, frame: pd.DataFrame, schema: Schema) -> pd.DataFrame:
    return frame[[name for name in schema.input_names() if name in frame]]


def _read_csv(original: object, csv_input: IO[str], schema: Schema) -> pd.DataFrame:
    return pd.read_csv(
        csv_input, dtype=str, keep_default_na=False, skip_blank_lines=len(schema) > 1
    )


def _read_json(
    original: Callable[..., pd.DataFrame], decoded_input: Any, pandas_orient: str, schema: Schema
) -> pd.DataFrame:
    checked = original(decoded_input, pandas_orient, schema)
    rows = decoded_input["data"] if isinstance(decoded_input, Mapping) else decoded_input
    return pd.DataFrame(rows, checked.index, checked.columns, dtype=object)
