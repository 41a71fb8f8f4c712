"""A model's predictions for a frame in memory."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from sparknorm.arrow_tables import arrays_named, as_table, column_names, matching
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import SchemaError
from sparknorm.frames.columns import Frame, InputColumns, check_new_columns, with_columns
from sparknorm.frames.inputs import Inputs, float_type_of
from sparknorm.frames.nets import works_column_by_column
from sparknorm.frames.outputs import Output
from sparknorm.frames.reader import float_type_for, present_rows
from sparknorm.frames.scorer import ColumnPerValue, Scorer, chosen_engine
from sparknorm.models.tasks import Arrival, FeatureExtraction, Task
from sparknorm.nn import ColumnScaler


def predicted(
    net: Module, task: Task, inputs: Inputs, frame: Frame, engine: str | None = None
) -> Frame:
    """`frame` with the columns of the task, as a Spark stage with these parts would add them."""
    if isinstance(net, ColumnScaler) and isinstance(task, FeatureExtraction) and net.columns:
        return with_columns(frame, _scaled(net, task, frame), None)
    if inputs.columns is None and table_columns(net) is None:
        inputs = replace(inputs, columns=_likely_columns(net, column_names(frame)))
    columns = InputColumns.of(frame, net, inputs, float_type_of(net))
    spec = columns.spec
    floats = [name for part in spec.parts or [spec] if part.kind == FLOAT for name in part.names]
    if floats and not task.reads_as_trained:
        kinds = [float_type_for(column.type) for column in as_table(frame, floats).columns]
        columns = InputColumns.of(frame, net, inputs, np.result_type(*kinds).type)
        spec = columns.spec
    arrival = Arrival([columns.types()], "float" if spec.dtype is np.float32 else "double")
    outputs, head, struct = task.decoding(net, arrival)
    by_cell = isinstance(head, ColumnPerValue) and len(spec.names) > 1
    if by_cell and inputs.handle_invalid == "keep" and works_column_by_column(net):
        spec = replace(spec, keeps_invalid_cells=True)
    outputs = [output.as_array for output in outputs]
    scored = columns.scored(Scorer(net, spec, outputs, head, chosen_engine(engine)))
    is_valid = scored[outputs[0].name].is_valid()
    if struct is not None:
        mask = scored[outputs[0].name].is_null()
        scored = {struct: pa.StructArray.from_arrays([*scored.values()], [*scored], mask=mask)}
    kept = is_valid.to_pylist() if inputs.handle_invalid == "skip" else None
    added = task.finished(net, frame, scored)
    check_new_columns(frame, list(added), spec.names)
    return with_columns(frame, added, kept)


def _scaled(scaler: ColumnScaler, task: FeatureExtraction, frame: Frame) -> dict[str, pa.Array]:
    """A scaler finds each row's group itself, and takes a null for a gap and not for a fault."""
    values = scaler.predict(frame)
    is_single = scaler.takes_scalars and scaler.width == 1 and not task.output_type
    names = task.output_cols or ([task.output_col] if is_single else None)
    if names:
        return {
            name: pa.array(v, from_pandas=True) for name, v in zip(names, values.T, strict=True)
        }
    is_present = (
        np.ones(len(values), bool)
        if scaler.takes_scalars
        else present_rows(arrays_named(frame, scaler.columns)[0])
    )
    kind = task.output_type or scaler.types[scaler.columns[0]]
    output = Output(task.output_col, kind if kind == "array<float>" else "array<double>")
    return {output.name: output.encode(values[is_present], is_present)}


def _likely_columns(net: Module, names: list[str]) -> str | dict[str, str]:
    """For a net that was saved alone: the columns that are named as its inputs, or "features"."""
    own = net.input_names or ()
    if own and all(matching(names, name) for name in own):
        return {name: name for name in own}
    if not net.takes_several and (len(names) == 1 or matching(names, "features")):
        return names[0] if len(names) == 1 else "features"
    wanted = ", ".join(map(repr, own or ["features"]))
    raise SchemaError(
        f"the model does not say which columns {net.label} reads; name them {wanted}, or for "
        "arrays use model.module.predict"
    )
