"""Matching a net's inputs with the columns of a DataFrame."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as st

from sparknorm.core import checks
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.inference import require_sizes
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TensorType
from sparknorm.core.type_inference import named_inputs, sized, unsized_layers
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.typed_readers import TEXT_FOR_INTEGERS, reader_for
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.spark.columns.images import ImageOptions
from sparknorm.spark.columns.sources import Source, column_names, element_of, type_of
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.platform.shipping import ship

# One column or a list of scalar columns, or such for each input of a net, by its name.
Columns: TypeAlias = str | Sequence[str] | Mapping[str, str | Sequence[str]]


def input_map(value: object) -> object:
    """The check of an `inputMap`."""
    checked = checks.mapping(column_names)(value)
    return {name: names[0] if len(names) == 1 else list(names) for name, names in checked.items()}


def source_for(
    module: Module,
    df: DataFrame,
    columns: Columns,
    shape: Sequence[int] | None = None,
    image: ImageOptions | None = None,
    handle_invalid: str = "error",
    dtype: type[np.floating] | None = None,
) -> Source:
    """The columns that feed `module`, each checked against the type that it takes there.

    A TableEncoder knows the names of its own.
    """
    if (encoder := encoder_of(module)) is not None:
        require_sizes(encoder)
        return table_source(df, encoder.columns, dtype or float_type_of(module))
    wanted = wanted_inputs(module, columns if isinstance(columns, Mapping) else None)
    given = [columns[name] for name in wanted] if isinstance(columns, Mapping) else [columns]
    for names, kind in zip(given, wanted.values(), strict=True):
        if kind.kind == INTEGER:
            _refuse_text(df, names)
    if not module.takes_several:
        (kind,) = wanted.values()
        # Integers have no float type of their own to pass on to the output.
        dtype = dtype or (None if kind.kind == FLOAT else float_type_of(module))
        return Source.of(df, given[0], shape, image, handle_invalid, dtype, kind)
    if shape is not None:
        raise ConfigError(
            f"{module.label} has several inputs, so give their shapes in its input_types, "
            "not as inputShape"
        )
    parts = [
        Source.of(df, names, None, _for_files(image, df, names, kind), handle_invalid, dtype, kind)
        for names, kind in zip(given, wanted.values(), strict=True)
    ]
    floats = [part.spec.dtype or np.float64 for part in parts if part.spec.kind == FLOAT]
    return Source.together(parts, np.result_type(*floats or [float_type_of(module)]).type)


def _refuse_text(df: DataFrame, names: str | Sequence[str]) -> None:
    for name in checks.checked("input", "columns", column_names, names):
        if isinstance(element_of(type_of(df, name))[0], st.StringType):
            raise SchemaError(f"column {name!r} {TEXT_FOR_INTEGERS}")


def wanted_inputs(module: Module, mapped: Mapping[str, object] | None) -> dict[str, TensorType]:
    """The type of each input, by name and in order. `mapped` must have exactly those names."""
    if mapped is None:
        if module.takes_several:
            known = ", ".join(module.input_names or ()) or "under any names"
            raise ConfigError(
                f"{module.label} takes several inputs, so set inputMap to a column for each "
                f"({known})"
            )
        return named_inputs(module)
    names = module.input_names or (tuple(mapped) if module.takes_several else tuple(mapped)[:1])
    if set(names) != set(mapped) or not names:
        raise ConfigError(
            f"inputMap names the inputs {', '.join(mapped)}, but {module.label} has "
            f"{', '.join(names) if module.input_names else 'one input'}"
        )
    return named_inputs(module, dict.fromkeys(names))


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


def float_type_of(module: Module) -> type[np.floating]:
    """The widest float type among the parameters, or float32."""
    return np.result_type(np.float32, *{p.dtype for p in module.parameters().values()}).type


def _for_files(
    image: ImageOptions | None, df: DataFrame, names: str | Sequence[str], wanted: TensorType
) -> ImageOptions | None:
    """Among several inputs, image options apply to each binary column that must give floats."""
    first = names if isinstance(names, str) else names[0]
    is_file = wanted.kind == FLOAT and isinstance(type_of(df, first), st.BinaryType)
    return image if is_file else None
