"""A module as a function of columns, for use in any expression."""

from collections.abc import Callable, Sequence

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as sf

from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.inference import require_sizes
from sparknorm.core.module import Module
from sparknorm.core.signature import TABLE, TensorType
from sparknorm.core.type_inference import named_inputs
from sparknorm.errors import ConfigError
from sparknorm.frames.outputs import TENSOR_TYPES, VECTOR, Output, column_type
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.scorer import Scorer, chosen_engine, column_per_tensor
from sparknorm.spark.columns.images import ImageOptions
from sparknorm.spark.columns.outputs import as_struct, with_size
from sparknorm.spark.columns.sources import as_one_column, column_spec, joint_spec
from sparknorm.spark.platform import internals
from sparknorm.spark.scoring import udfs
from sparknorm.spark.scoring.nets import checked_module, output_kinds, output_sizes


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

    A net with several inputs takes one column for each, in their order.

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
    for layer in snapshot.modules().values():
        require_sizes(layer)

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
        spec, types = _spec_and_types(snapshot, names, input_shape, image, handle_invalid)
        kinds = output_kinds(snapshot, [types])
        outputs = [Output(name, column_type(given, kind)) for name, given in kinds.items()]
        scorer = Scorer(snapshot, spec, outputs, column_per_tensor, engine_now)
        listed = [sf.col(c) if isinstance(c, str) else c for c in columns]
        given = as_one_column(listed, as_struct=bool(spec.parts))
        result = udfs.udf_of(scorer, pandas=pandas)(internals.marked_as_fallible(given))
        parts = udfs.output_columns(internals.fed_by_rows(result), outputs, pandas=pandas)
        sizes = output_sizes(snapshot, column_per_tensor, [types]) if kind == VECTOR else None
        if len(parts) > 1:
            return as_struct(parts, outputs, sizes)
        return with_size(parts[0], outputs[0], sizes[0]) if sizes else parts[0]

    return call


def _spec_and_types(
    module: Module,
    names: list[str],
    shape: Sequence[int] | None,
    image: ImageOptions | None,
    handle_invalid: str,
) -> tuple[ColumnSpec, Value]:
    """How to read the columns, and as much of their types as is known without a schema."""
    if not module.takes_several:
        (wanted,) = named_inputs(module).values()
        spec = column_spec(names, shape, image, handle_invalid, wanted=wanted)
        if wanted.kind == TABLE:
            return spec, wanted
        return spec, TensorType(wanted.kind, spec.shape or (len(names),) * (len(names) > 1) or None)
    if len(module.input_names or names) != len(names) or shape or image:
        raise ConfigError(
            f"{module.label} takes one column for each of its inputs, without input_shape or image"
        )
    kinds = tuple(
        named_inputs(
            module, dict.fromkeys(module.input_names or map(str, range(len(names))))
        ).values()
    )
    pairs = zip(names, kinds, strict=True)
    parts = [column_spec([name], None, None, handle_invalid, wanted=kind) for name, kind in pairs]
    return joint_spec(parts), kinds
