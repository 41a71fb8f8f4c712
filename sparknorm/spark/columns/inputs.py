"""Matching a net's inputs with the columns of a DataFrame."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as st

from sparknorm.core.context import Value, arrays_in
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TensorType
from sparknorm.core.type_inference import sized, table_columns, unsized_layers
from sparknorm.errors import DataError, SchemaError
from sparknorm.frames.inputs import Inputs, float_type_of, require_columns
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.typed_readers import TEXT_FOR_INTEGERS, reader_for
from sparknorm.spark.columns.sources import Source, element_of, type_of
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.platform.shipping import ship


def source_for(
    module: Module, df: DataFrame, inputs: Inputs, dtype: type[np.floating] | None = None
) -> Source:
    """The columns that feed `module`, each checked against the type that it takes there."""
    own = table_columns(module)
    if own is not None:
        require_columns(module, own)
        table = table_source(df, own, dtype or float_type_of(module), inputs.time_zones or ())
        return replace(table, spec=replace(table.spec, strict=inputs.handle_invalid == "error"))
    parts = []
    for names, wanted in inputs.by_input(module):
        kinds = [type_of(df, name) for name in names]
        for name, kind in zip(names, kinds, strict=True):
            if wanted.kind == INTEGER and isinstance(element_of(kind)[0], st.StringType):
                raise SchemaError(f"column {name!r} {TEXT_FOR_INTEGERS}")
        if wanted.kind != FLOAT and not module.takes_several:
            # Integers have no float type of their own to pass on to the output.
            dtype = dtype or float_type_of(module)
        image = inputs.image_for(module, wanted, isinstance(kinds[0], st.BinaryType))
        parts.append(
            Source.of(df, names, inputs.shape, image, inputs.handle_invalid, dtype, wanted)
        )
    if not module.takes_several:
        return parts[0]
    floats = [part.spec.dtype or np.float64 for part in parts if part.spec.kind == FLOAT]
    return Source.together(parts, np.result_type(*floats or [float_type_of(module)]).type)


def sized_by_table(module: Module, df: DataFrame, source: Source) -> Module:
    """`module`, or a copy whose open sizes suit the columns. It reads one row if it has to."""
    if not unsized_layers(module):
        return module
    types = source.input_types
    if any(kind.shape is None for kind in arrays_in(types)):
        types = types_of_first_row(df, source)
    sized(copy := module.clone(), types, seed=0)
    return copy


def types_of_first_row(df: DataFrame, source: Source) -> Value:
    """The input types where the schema lacks a shape. It takes one small job."""
    present = reduce(and_, (column.isNotNull() for column in source.columns))
    first = df.where(present).select(source.column().alias("x")).limit(1)
    receive = ship(partial(_described_rows, source.spec), df.sparkSession)
    with plain_errors():
        found = first.mapInArrow(lambda batches: receive()(batches), "types string").collect()
    if not found:
        raise DataError(f"{source.spec.label} has no row from which to take the net's sizes")
    types = tuple(map(TensorType.parse, json.loads(found[0].types)))
    return types if source.parts else types[0]


def _described_rows(spec: ColumnSpec, batches: Iterator[Any]) -> Iterator[Any]:
    for batch in batches:
        # A row with NaN in it still has its shape.
        x = reader_for(replace(spec, keeps_invalid_cells=True)).read(batch.column(0)).x
        types = json.dumps([TensorType.of(part).to_json() for part in arrays_in(x)])
        yield pa.record_batch([pa.array([types])], ["types"])
