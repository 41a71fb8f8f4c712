"""A module as a function of columns, for use in any expression."""

from collections.abc import Callable, Sequence

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as sf

from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError
from sparknorm.spark import internals, udfs
from sparknorm.spark.columns import as_one_column, column_spec
from sparknorm.spark.images import ImageOptions
from sparknorm.spark.nets import checked_module, output_names, output_sizes
from sparknorm.spark.scoring import Scorer, chosen_engine, column_per_tensor
from sparknorm.spark.writer import TENSOR_TYPES, VECTOR, Output, as_struct, with_size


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
    snapshot, engine_now = checked_module(module).clone(), chosen_engine(engine)
    outputs = [Output(name, kind) for name in output_names(module)]

    def call(*columns: Column | str) -> Column:
        if not columns:
            raise ConfigError("name at least one input column")
        zero_copy = internals.has_arrow_udf(SparkSession.getActiveSession())
        if route == "arrow" and not zero_copy:
            raise ConfigError("module_udf needs Spark 4.1 or later for the arrow route")
        pandas = route == "pandas" or not zero_copy
        names = [
            c if isinstance(c, str) else str(c).removeprefix("Column<'").removesuffix("'>")
            for c in columns
        ]
        spec = column_spec(names, input_shape, image, handle_invalid)
        scorer = Scorer(snapshot, spec, outputs, column_per_tensor, engine_now)
        given = as_one_column([sf.col(c) if isinstance(c, str) else c for c in columns])
        result = udfs.udf_of(scorer, pandas=pandas)(internals.marked_as_fallible(given))
        parts = udfs.output_columns(internals.fed_by_rows(result), outputs, pandas=pandas)
        shape = spec.shape or ((len(columns),) if len(columns) > 1 else None)
        sizes = None
        if kind == VECTOR and shape:
            sizes = output_sizes(snapshot, column_per_tensor, [shape])
        if len(parts) > 1:
            return as_struct(parts, outputs, sizes)
        return with_size(parts[0], outputs[0], sizes[0]) if sizes else parts[0]

    return call
