"""Adding a module's output to a DataFrame."""

import math
import warnings
from collections.abc import Callable, Sequence

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm import kernels
from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, SchemaError, ShapeError, SparknormWarning
from sparknorm.nn import Graph, Sequential
from sparknorm.spark import expressions, routes
from sparknorm.spark.columns import Source, column_spec, matching, packed
from sparknorm.spark.images import ImageOptions
from sparknorm.spark.scoring import ONNXRUNTIME, Head, Scalars, Scorer, whole
from sparknorm.spark.session import spark_version
from sparknorm.spark.writer import TENSOR_TYPES, Output

ROUTE = checks.one_of("auto", "sql", "parquet", "arrow", "pandas")
ENGINE = checks.optional(checks.one_of(*kernels.ENGINES, ONNXRUNTIME))
OUTPUT_TYPE = checks.one_of(*TENSOR_TYPES, "array")

_LARGEST_SAFE_BATCH = 256 << 20


def module_udf(
    module: Module,
    *,
    input_shape: Sequence[int] | None = None,
    image: ImageOptions | None = None,
    output_type: str = "array<double>",
    handle_invalid: str = "error",
    route: str = "auto",
    engine: str | None = None,
) -> Callable[..., Column]:
    """A column function that runs `module.predict` on a tensor column, or on scalar columns.

    A UDF must declare its type before it meets a schema, so it gives `array<double>`, which loses
    nothing, unless `output_type` is "array<float>" or "vector". A graph with several outputs
    gives a struct. The other arguments are those of `sparknorm.ml.ModuleTransformer`, but a
    column cannot drop rows, so `handle_invalid` is "error" or "keep".
    """
    kind = checks.checked("module_udf", "output_type", checks.one_of(*TENSOR_TYPES), output_type)
    checks.checked("module_udf", "handle_invalid", checks.one_of("error", "keep"), handle_invalid)
    checks.checked("module_udf", "route", checks.one_of("auto", "arrow", "pandas"), route)
    column_spec(["input"], input_shape, image, handle_invalid)
    snapshot, chosen_engine = checked_module(module).clone(), _engine(engine)
    outputs = [Output(name, kind) for name in output_names(module)]

    def call(*columns: Column | str) -> Column:
        if not columns:
            raise ConfigError("name at least one input column")
        zero_copy = routes.has_arrow_udf(SparkSession.getActiveSession())
        if route == "arrow" and not zero_copy:
            raise ConfigError("module_udf needs Spark 4.1 or later for the arrow route")
        pandas = route == "pandas" or not zero_copy
        names = [
            c if isinstance(c, str) else str(c).removeprefix("Column<'").removesuffix("'>")
            for c in columns
        ]
        spec = column_spec(names, input_shape, image, handle_invalid)
        udf = routes.udf_of(Scorer(snapshot, spec, outputs, whole, chosen_engine), pandas=pandas)
        given = [sf.col(c) if isinstance(c, str) else c for c in columns]
        result = routes.fed_by_rows(udf(packed(given)))
        return _structured(routes.unpacked(result, outputs, pandas=pandas), outputs)

    return call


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
    kind = {None: source.output_kind, "array": f"array<{source.number_type}>"}.get(
        output_type, output_type
    )
    if isinstance(output, str):
        outputs = [Output(name, str(kind)) for name in output_names(module)]
        return add_columns(
            df, module, source, outputs, whole, skip=skip, route=route, engine=engine, struct=output
        )
    if len(output_names(module)) > 1:
        raise ConfigError(
            f"{module.label} has several outputs, which need outputCol, not outputCols"
        )
    outputs = [Output(name, source.number_type) for name in output]
    head = Scalars(len(outputs))
    return add_columns(df, module, source, outputs, head, skip=skip, route=route, engine=engine)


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
    _check_new(df, names, source)
    if (empty := source.probe(module)) is not None:
        try:
            head(empty)
        except ShapeError as error:
            raise SchemaError(str(error)) from None
    has_udf = routes.has_arrow_udf(df.sparkSession)
    if route == "parquet" or (route == "auto" and has_udf):
        source = source.from_files(df, required=route == "parquet")
    warn_of_large_batches(df, source)
    scorer = Scorer(module, source.spec, outputs, head, _engine(engine))
    plain = head is whole or isinstance(head, Scalars)
    chain = expressions.lowered(module, source) if plain and route in ("auto", "sql") else None
    if chain is not None:
        scored, columns = expressions.through_sql(df, source, chain, outputs)
    elif route == "sql":
        raise ConfigError(
            f"the sql route takes up to {expressions.MAX_COLUMNS} scalar columns through "
            "MulConstant, Scale, BatchNorm, ReLU and a last Normalize with p = 1, 2 or infinity"
        )
    elif route in ("auto", "arrow") and not has_udf and routes.survives_arrow(df):
        scored, columns = routes.through_map_in_arrow(df, source, scorer)
    elif route == "arrow" and not has_udf:
        raise ConfigError("before Spark 4.1 the arrow route needs a batch of only numeric columns")
    else:
        pandas = route == "pandas" or not has_udf
        scored, columns = routes.through_udf(df, source, scorer, pandas=pandas, once=skip)
    if skip:
        scored = scored.where(columns[0].isNotNull())
    values = columns if struct is None else [_structured(columns, outputs)]
    scratch = set(scored.columns) - set(df.columns)
    return scored.withColumns(dict(zip(names, values, strict=True))).drop(*scratch)


def checked_module(module: object) -> Module:
    if not isinstance(module, Module):
        raise ConfigError(f"expected a sparknorm module, got {module!r:.80}")
    if module.takes_several:
        raise ConfigError(f"{module.label} takes several inputs, but a row gives one tensor")
    return module


def output_names(module: Module) -> Sequence[str]:
    while isinstance(module, Sequential) and len(module):
        module = module[-1]
    return module.output_names if isinstance(module, Graph) else ["output"]


def warn_of_large_batches(df: DataFrame, source: Source) -> None:
    """Spark limits a batch's bytes from 4.1 on. Before that only the user can."""
    if (
        source.spec.shape is None
        or source.spec.in_parquet
        or spark_version(df.sparkSession) >= (4, 1)
    ):
        return
    setting = "spark.sql.execution.arrow.maxRecordsPerBatch"
    fitting = max(_LARGEST_SAFE_BATCH // (8 * math.prod(source.spec.shape)), 1)
    if not 0 < int(df.sparkSession.conf.get(setting) or 0) <= fitting:
        message = (
            f"rows of shape {source.spec.shape} may exhaust memory; set {setting} to {fitting}"
        )
        warnings.warn(message, SparknormWarning, stacklevel=2)


def _engine(engine: str | None) -> str:
    return str(checks.checked("transform", "engine", ENGINE, engine) or kernels.requested_engine())


def _structured(columns: Sequence[Column], outputs: Sequence[Output]) -> Column:
    if len(columns) == 1:
        return columns[0]
    fields = [column.alias(out.name) for column, out in zip(columns, outputs, strict=True)]
    return sf.when(columns[0].isNotNull(), sf.struct(*fields))


def _check_new(df: DataFrame, names: Sequence[str], source: Source) -> None:
    if not names or len({name.lower() for name in names}) != len(names):
        raise SchemaError(f"the output columns need distinct names, got {list(names)}")
    inputs = {name.lower() for name in source.spec.names}
    for name in names:
        if matching(df, name) and name.lower() not in inputs:
            raise SchemaError(f"the output column {name!r} already exists, and is not an input")
