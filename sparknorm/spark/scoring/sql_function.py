"""A model as a SQL function of a struct of its columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql import types as st
from pyspark.sql.pandas.types import from_arrow_schema

from sparknorm.arrow_tables import VECTOR, as_table, column_names
from sparknorm.core.module import Module
from sparknorm.core.type_inference import named_inputs, table_columns
from sparknorm.errors import DataError, SchemaError
from sparknorm.frames.inputs import Inputs
from sparknorm.frames.reader import VECTOR_FIELDS
from sparknorm.frames.scorer import chosen_engine
from sparknorm.models.model import Model
from sparknorm.models.prediction import predicted
from sparknorm.models.tasks import Arrival, Classification, Task
from sparknorm.spark import internals
from sparknorm.spark.scoring import udfs

_TIME_ZONE = "spark.sql.session.timeZone"
_COLUMNAR_INPUT = "spark.sql.execution.arrow.pythonUDF.columnarInput.enabled"
_NOT_A_STRUCT = "a model finds its columns by name, so call it on struct(*) in SQL"
_NEEDS_ARROW = "before Spark 4.1 a SQL function cannot read that exactly, so use transform"


def register(spark: SparkSession, name: str, model: Model, engine: str | None) -> None:
    """Make `name(struct(*))` give a struct of the columns that `model.predict` adds."""
    net, task, inputs = model.module.clone(), model.task, model.inputs
    columns = table_columns(net)
    zoned = (columns or ()) if inputs.time_zones is None else inputs.time_zones
    columns = columns or tuple(name for part, _ in inputs.by_input(net) for name in part)
    # A function cannot drop a row, and Spark gives each time the zone that it has.
    handle_invalid = "error" if inputs.handle_invalid == "error" else "keep"
    function = _Function(
        net,
        task,
        replace(inputs, handle_invalid=handle_invalid, time_zones=None),
        chosen_engine(engine),
        tuple(dict.fromkeys(columns)),
        _result_schema(net, task, inputs),
        frozenset(zoned),
        internals.setting(spark, _TIME_ZONE),
    )
    pandas = not internals.has_arrow_udf(spark)
    run = function.on_pandas if pandas else function.on_arrow
    result = st.StructType(from_arrow_schema(function.schema).fields)
    # With it, Spark 4.3 refuses any UDF on a scan that has a Vector column.
    spark.conf.set(_COLUMNAR_INPUT, "false")
    spark.udf.register(name, udfs.iterator_udf(run, result, pandas=pandas, spark=spark))


def _result_schema(net: Module, task: Task, inputs: Inputs) -> pa.Schema:
    """SQL needs the types before it tells the columns, so they are those of no rows."""
    if table_columns(net) is None:
        kinds = tuple(kind for _, kind in inputs.by_input(net))
    else:
        kinds = tuple(named_inputs(net).values())
    arrival = Arrival([kinds if net.takes_several else kinds[0]], "double")
    outputs, _, struct = task.decoding(net, arrival)
    scored = {out.name: out.as_array.encode(np.empty(0), np.empty(0, bool)) for out in outputs}
    if struct is not None:
        scored = {struct: pa.StructArray.from_arrays([*scored.values()], [*scored])}
    added = task.finished(net, pa.table(dict.fromkeys(_label_of(task), pa.nulls(0))), scored)
    return pa.schema({name: _nullable(column.type) for name, column in added.items()})


def _nullable(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _nullable(field.type) for field in kind})
    return pa.list_(_nullable(kind.value_type)) if pa.types.is_list(kind) else kind


def _label_of(task: Task) -> list[str]:
    """The label, where the task numbers it for a table that has it."""
    return [task.label_col] if isinstance(task, Classification) else []


@dataclass(frozen=True)
class _Function:
    net: Module
    task: Task
    inputs: Inputs
    engine: str
    columns: tuple[str, ...]
    schema: pa.Schema
    # The columns whose times have a zone, which Spark takes off for pandas.
    zoned: frozenset[str]
    default_zone: str

    def on_arrow(self, batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
        for batch in batches:
            if not isinstance(batch, pa.StructArray):
                raise SchemaError(_NOT_A_STRUCT)
            # Other fields stay untouched, as pyarrow has no class for some of Spark's types.
            names = [field.name for field in batch.type]
            places = self._places(names)
            table = pa.table([pc.struct_field(batch, [i]) for i in places], [*places.values()])
            yield self._results(self._inputs_in(table), batch.is_valid())

    def on_pandas(self, batches: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        for batch in batches:
            if not isinstance(batch, pd.DataFrame):
                raise SchemaError(_NOT_A_STRUCT)
            table = self._inputs_in(batch.take(list(self._places(column_names(batch))), axis=1))
            table = pa.table({name: self._restored(name, table) for name in table.column_names})
            results = self._results(table, pa.array(np.ones(len(table), bool))).flatten()
            yield pd.DataFrame(
                dict(zip(self.schema.names, map(udfs.to_series, results), strict=True))
            )

    def _places(self, names: list[str]) -> Mapping[int, str]:
        wanted = {name.lower() for name in (*self.columns, *_label_of(self.task))}
        places = {place: name for place, name in enumerate(names) if name.lower() in wanted}
        missing = {name.lower() for name in self.columns} - {name.lower() for name in names}
        if missing:
            raise SchemaError(f"the struct has no field {min(missing)!r}, which the model reads")
        return places

    def _inputs_in(self, fields: pa.Table | pd.DataFrame) -> pa.Table:
        present = {name.lower() for name in column_names(fields)}
        label = [name for name in _label_of(self.task) if name.lower() in present]
        return as_table(fields, list(dict.fromkeys([*self.columns, *label])))

    def _results(self, table: pa.Table, is_row: pa.BooleanArray) -> pa.StructArray:
        """A null in place of the struct gives nulls."""
        scored = predicted(self.net, self.task, self.inputs, table.filter(is_row), self.engine)
        columns = [
            scored[field.name].combine_chunks().cast(field.type)
            if field.name in scored.column_names
            else pa.nulls(len(scored), field.type)
            for field in self.schema
        ]
        results = pa.StructArray.from_arrays(columns, self.schema.names)
        if len(results) == len(table):
            return results
        mask = is_row.to_numpy(zero_copy_only=False)
        return results.take(pa.array(np.cumsum(mask) - 1, mask=~mask))

    def _restored(self, name: str, table: pa.Table) -> pa.Array | pa.ChunkedArray:
        """A column as it was before pandas, or an error where that cannot be told."""
        column = table[name]
        if pa.types.is_struct(column.type) and {f.name for f in column.type} == set(VECTOR_FIELDS):
            parts = [pc.struct_field(column, f.name).combine_chunks().cast(f.type) for f in VECTOR]
            return pa.StructArray.from_arrays(parts, VECTOR_FIELDS, mask=parts[0].is_null())
        is_list = pa.types.is_list(column.type)
        values = pc.list_flatten(column) if is_list else column
        may_be_rounded = values.type == pa.float64() and values.null_count
        if may_be_rounded and pc.any(pc.greater_equal(pc.abs(values), 2.0**53)).as_py():
            raise DataError(f"column {name!r} has nulls and numbers from 2^53; {_NEEDS_ARROW}")
        if not pa.types.is_timestamp(values.type) or name not in self.zoned:
            return column
        task = TaskContext.get()
        zone = (task and task.getLocalProperty(_TIME_ZONE)) or self.default_zone
        if zone in ("UTC", "Etc/UTC"):
            return column
        if is_list:
            raise DataError(f"column {name!r} has arrays of times in {zone}; {_NEEDS_ARROW}")
        try:
            return pc.assume_timezone(column, zone)
        except pa.ArrowInvalid:
            raise DataError(
                f"column {name!r} has a time that is ambiguous in {zone}; {_NEEDS_ARROW}, or set "
                f"{_TIME_ZONE} to UTC"
            ) from None
