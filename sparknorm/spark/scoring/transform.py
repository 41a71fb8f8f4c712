"""Adding a module's output to a DataFrame."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm.core.context import Value
from sparknorm.core.inference import require_sizes
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, SchemaError, ShapeError
from sparknorm.frames import nets
from sparknorm.frames.inputs import float_type_of
from sparknorm.frames.outputs import VECTOR, Output
from sparknorm.frames.scorer import (
    ONNXRUNTIME,
    ColumnPerValue,
    Head,
    Scorer,
    chosen_engine,
)
from sparknorm.models.model import Model
from sparknorm.models.tasks import SCRATCH, Arrival, Classification, FeatureExtraction, Task
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.nn.criteria.predictions import are_named
from sparknorm.optim.fitting.labels import Label
from sparknorm.spark.columns.inputs import source_for
from sparknorm.spark.columns.labels import by_class, label_index
from sparknorm.spark.columns.outputs import as_struct, with_sizes
from sparknorm.spark.columns.sources import Source, element_of, matching, quoted
from sparknorm.spark.columns.sparse_vectors import kept_sparse
from sparknorm.spark.scoring import routes
from sparknorm.spark.scoring.origins import ORIGINS, ClassNaming, Origin


def predictions(df: DataFrame, model: Model, route: str, engine: str | None) -> DataFrame:
    """`df` with the columns that `model.predict` adds to a frame. It starts no job."""
    net, task = model.module, model.task
    source = source_for(
        net, df, model.inputs, float_type_of(net) if task.reads_as_trained else None
    )
    skip = model.inputs.handle_invalid == "skip"
    scored = transform(df, net, source, task, skip=skip, route=route, engine=engine)
    classes = class_names_of(net)
    if isinstance(task, FeatureExtraction) and task.top_k:
        return _with_top_classes(scored, task.output_col, classes)
    if isinstance(task, Classification) and classes is not None and are_named(classes):
        return _with_class_names(scored, task, classes)
    return scored


def transform(
    df: DataFrame,
    module: Module,
    source: Source,
    task: Task,
    *,
    skip: bool,
    route: str,
    engine: str | None,
) -> DataFrame:
    """Add the columns that the task decodes from the module's output."""
    types = [source.input_types]
    if isinstance(task, FeatureExtraction):
        types = [*_possible_types(df, module, source), *types]
    arrival = Arrival(types, source.number_type, source.output_kind == VECTOR)
    outputs, head, struct = task.decoding(module, arrival)
    if isinstance(head, ColumnPerValue) and source.is_scalar and not (source.spec.strict or skip):
        source = _keeping_good_values(df, module, source, [output.name for output in outputs])
    return add_columns(
        df, module, source, outputs, head, skip=skip, route=route, engine=engine, struct=struct
    )


def _with_top_classes(df: DataFrame, name: str, classes: Sequence[Label] | None) -> DataFrame:
    """Turn a struct of two arrays into an array of (label, probability)."""
    both = quoted(name)
    labels = both["index"]
    if classes is not None and len(classes) > 1:
        labels = sf.transform(labels, lambda index: by_class(classes, index))
    pairs = sf.arrays_zip(labels.alias("label"), both["probability"].alias("probability"))
    return df.withColumn(name, pairs)


def _with_class_names(df: DataFrame, task: Classification, classes: Sequence[Label]) -> DataFrame:
    naming = ClassNaming(task.predicted_label_col, task.prediction_col or SCRATCH, classes)
    from_input = {}
    if task.label_index_col:
        with suppress(SchemaError):  # New rows have no label.
            from_input[task.label_index_col] = label_index(df, task.label_col, classes)
    added = {naming.column: by_class(classes, quoted(naming.output)), **from_input}
    added.pop("", None)
    for name in added:
        if matching(df, name):
            raise SchemaError(f"the output column {name!r} already exists")
    named = df.select("*", *(column.alias(name) for name, column in added.items()))
    result = named if task.prediction_col else named.drop(SCRATCH)
    ORIGINS[result] = ORIGINS[df]._replace(
        from_input=from_input, naming=naming if naming.column else None
    )
    return result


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
    """For `keep` with scalar outputs: lose only the invalid cell, or refuse to lose inputs."""
    if nets.works_column_by_column(module):
        return replace(source, spec=replace(source.spec, keeps_invalid_cells=True))
    if len(source.types) > 1 and any(matching(df, name) for name in output_names):
        raise ConfigError(
            f"{module.label} may mix its columns, so one invalid value would make all the outputs "
            "of its row null, and they replace inputs; give outputCols new names"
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
