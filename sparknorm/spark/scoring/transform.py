"""Adding a module's output to a DataFrame."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame

from sparknorm.core.context import Value
from sparknorm.core.inference import require_sizes
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, SchemaError, ShapeError, SparknormWarning
from sparknorm.frames.outputs import VECTOR, Output, column_type
from sparknorm.frames.scorer import (
    ONNXRUNTIME,
    ColumnPerValue,
    Head,
    Scorer,
    chosen_engine,
    column_per_tensor,
)
from sparknorm.spark.columns.outputs import as_struct, with_sizes
from sparknorm.spark.columns.sources import Source, element_of, matching
from sparknorm.spark.columns.sparse_vectors import kept_sparse
from sparknorm.spark.scoring import nets, routes
from sparknorm.spark.scoring.origins import ORIGINS, Origin


def transform(
    df: DataFrame,
    module: Module,
    source: Source,
    output: str | Sequence[str],
    *,
    output_type: str | None,
    skip: bool,
    route: str,
    engine: str | None,
) -> DataFrame:
    """Add the column `output`, or with a list of names one scalar column for each value."""
    head: Head
    types = nets.output_kinds(module, [*_possible_types(df, module, source), source.input_types])
    if isinstance(output, str):
        kind = output_type or source.output_kind
        kind = f"array<{source.number_type}>" if kind == "array" else kind
        outputs = [Output(name, column_type(given, kind)) for name, given in types.items()]
        if len(outputs) == 1:
            outputs = [outputs[0]._replace(name=output)]
        head, struct = column_per_tensor, output if len(outputs) > 1 else None
    elif len(types) > 1:
        raise ConfigError(
            f"{module.label} has several outputs, which need outputCol, not outputCols"
        )
    else:
        (given,) = types.values()
        outputs = [
            Output(name, column_type(given.reshaped((0,)), source.number_type)) for name in output
        ]
        head, struct = ColumnPerValue(len(outputs)), None
        if source.is_scalar and not source.spec.strict and not skip:
            source = _keeping_good_values(df, module, source, output)
    return add_columns(
        df, module, source, outputs, head, skip=skip, route=route, engine=engine, struct=struct
    )


def add_columns(
    df: DataFrame,
    module: Module,
    source: Source,
    outputs: list[Output],
    head: Head,
    *,
    skip: bool,
    route: str,
    engine: str | None,
    struct: str | None = None,
) -> DataFrame:
    """Add `outputs` under their own names, or together as the column `struct`. Starts no job."""
    names = [out.name for out in outputs] if struct is None else [struct]
    check_new_columns(df, names, source)
    for layer in module.modules().values():
        require_sizes(layer)
    if (empty := source.probe(module)) is not None:
        try:
            head(empty)
        except ShapeError as error:
            raise SchemaError(str(error)) from None
    engine = chosen_engine(engine)
    net, read = (module, source) if engine == ONNXRUNTIME else kept_sparse(module, source)
    request = routes.Request(df, read, Scorer(net, read.spec, outputs, head, engine), route, skip)
    chosen = routes.choose(request)
    scored, columns = chosen.run(request)
    if skip:
        scored = scored.where(columns[0].isNotNull())
    sizes = None
    if any(out.kind == VECTOR for out in outputs):
        sizes = nets.output_sizes(module, head, _possible_types(df, module, source))
    values = columns if struct is None else [as_struct(columns, outputs, sizes)]
    scratch = set(scored.columns) - set(df.columns)
    result = scored.withColumns(dict(zip(names, values, strict=True))).drop(*scratch)
    if struct is None and sizes:
        result = with_sizes(result, outputs, sizes)
    ORIGINS[result] = Origin(request, chosen.name, struct)
    return result


def _keeping_good_values(
    df: DataFrame, module: Module, source: Source, output_names: Sequence[str]
) -> Source:
    """For `keep` with scalar outputs: lose only the invalid cell, or warn that more is lost."""
    if nets.works_column_by_column(module):
        return replace(source, spec=replace(source.spec, keeps_invalid_cells=True))
    if len(source.columns) > 1 and any(matching(df, name) for name in output_names):
        warnings.warn(
            f"{module.label} may mix its columns, so one invalid value makes all the outputs of "
            "its row null, and they replace inputs; to keep those, give outputCols new names",
            SparknormWarning,
            stacklevel=2,
        )
    return source


def _possible_types(df: DataFrame, module: Module, source: Source) -> list[Value]:
    """The type of the input if the schema tells it, and otherwise those that are worth trying."""
    if source.parts:
        known = [_described_type(df, part) for part in source.parts]
        return [tuple(known)]
    kind = _described_type(df, source)
    if kind.shape is not None or element_of(source.types[0])[1] > 1:
        return [kind]
    return [TensorType(kind.kind, shape) for shape in nets.likely_flat_shapes(module)]


def _described_type(df: DataFrame, source: Source) -> TensorType:
    """The type of one input, with the size that MLlib's metadata gives a Vector."""
    kind: TensorType = source.input_types
    if kind.shape is None and source.is_vector:
        described = df.select(source.columns[0]).schema[0].metadata.get("ml_attr", {})
        if described.get("num_attrs", 0) > 0:
            return TensorType(kind.kind, (described["num_attrs"],))
    return kind


def check_new_columns(df: DataFrame, names: Sequence[str], source: Source) -> None:
    """Refuse output names that repeat, or that would replace a column which is not an input."""
    if not names or len({name.lower() for name in names}) != len(names):
        raise SchemaError(f"the output columns need distinct names, got {list(names)}")
    inputs = {field.name for name in source.spec.names for field in matching(df, name)}
    for name in names:
        if any(field.name not in inputs for field in matching(df, name)):
            raise SchemaError(f"the output column {name!r} already exists, and is not an input")
