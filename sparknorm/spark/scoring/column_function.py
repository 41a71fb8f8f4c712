"""A module as a function of columns, for use in any expression."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import pyarrow as pa
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as sf

from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.inference import require_sizes
from sparknorm.core.module import Module
from sparknorm.core.signature import INTEGER, TABLE, TensorType
from sparknorm.core.type_inference import named_inputs
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.frames.inputs import column_spec, joint_spec
from sparknorm.frames.nets import checked_module, output_kinds, output_sizes
from sparknorm.frames.outputs import TENSOR_TYPES, VECTOR, Output, column_type
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.scorer import Scorer, chosen_engine, column_per_tensor
from sparknorm.frames.streaming import scored_tiles
from sparknorm.frames.typed_readers import as_sent
from sparknorm.spark import internals
from sparknorm.spark.columns.for_pandas import packed_without_schema
from sparknorm.spark.columns.images import ImageOptions
from sparknorm.spark.columns.outputs import as_struct, with_size
from sparknorm.spark.columns.sources import as_one_column
from sparknorm.spark.scoring import udfs

# What `spark.udf.register` reads of a UDF.
_UDF_ATTRIBUTES = ("asNondeterministic", "deterministic", "evalType", "func", "returnType")
_LONGEST_ARGUMENTS = 40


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

    A net with several inputs takes one column for each, in their order. For SQL, give the
    function to `spark.udf.register`. There a net that reads raw columns takes `struct(*)`.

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
    options = _Options(snapshot, input_shape, image, handle_invalid, kind, engine_now)
    return _ModuleFunction(options, route)


@dataclass(frozen=True)
class _Options:
    """All that a `Scorer` needs but the names of its columns."""

    module: Module
    shape: Sequence[int] | None
    image: ImageOptions | None
    handle_invalid: str
    output_type: str
    engine: str

    def scorer_and_types(self, names: list[str]) -> tuple[Scorer, Value]:
        module = self.module
        spec, types = _spec_and_types(module, names, self.shape, self.image, self.handle_invalid)
        kinds = output_kinds(module, [types]).items()
        outputs = [Output(name, column_type(kind, self.output_type)) for name, kind in kinds]
        return Scorer(module, spec, outputs, column_per_tensor, self.engine), types


class _ModuleFunction:
    """A function of columns, which `spark.udf.register` also takes for a UDF."""

    def __init__(self, options: _Options, route: str) -> None:
        self._options, self._route = options, route

    def __call__(self, *columns: Column | str) -> Column:
        if not columns:
            raise ConfigError("name at least one input column")
        module, pandas = self._options.module, self._uses_pandas()
        names = [
            c if isinstance(c, str) else str(c).removeprefix("Column<'").removesuffix("'>")
            for c in columns
        ]
        scorer, types = self._options.scorer_and_types(names)
        listed = [sf.col(c) if isinstance(c, str) else c for c in columns]
        pack = packed_without_schema if pandas and _pandas_may_alter(scorer.spec) else as_one_column
        given = internals.marked_as_fallible(pack(listed, as_struct=bool(scorer.spec.parts)))
        result = internals.fed_by_rows(udfs.udf_of(scorer, pandas=pandas)(given))
        parts = udfs.output_columns(result, scorer.outputs, pandas=pandas)
        gives_vectors = self._options.output_type == VECTOR
        sizes = output_sizes(module, column_per_tensor, [types]) if gives_vectors else None
        arguments = textwrap.shorten(", ".join(names), _LONGEST_ARGUMENTS, placeholder="...")
        name = f"{type(module).__name__}({arguments})"
        if len(parts) > 1:
            return as_struct(parts, scorer.outputs, sizes).alias(name)
        return with_size(parts[0], scorer.outputs[0], sizes[0]) if sizes else parts[0].alias(name)

    def __getattr__(self, name: str) -> object:
        if name not in _UDF_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(self._for_sql, name)

    def _uses_pandas(self) -> bool:
        zero_copy = internals.has_arrow_udf(SparkSession.getActiveSession())
        if self._route == "arrow" and not zero_copy:
            raise ConfigError("module_udf needs Spark 4.1 or later for the arrow route")
        return self._route == "pandas" or not zero_copy

    @cached_property
    def _for_sql(self) -> object:
        """SQL calls a UDF as it is, with no expression of ours before or after it."""
        options, pandas = self._options, self._uses_pandas()
        scorer, _ = options.scorer_and_types(list(options.module.input_names or ["input"]))
        if pandas and (scorer.spec.kind == TABLE or options.output_type == VECTOR):
            raise ConfigError(
                "in SQL, a module_udf that reads raw columns or gives Vectors needs the arrow "
                "route of Spark 4.1 or later; call it in withColumn, and make a view of the result"
            )
        score = partial(_scored_arguments, options, scorer)
        return udfs.streaming_udf(score, scorer.outputs, pandas=pandas, spark=None)


def _pandas_may_alter(spec: ColumnSpec) -> bool:
    """Whether the columns may hold timestamps, or large integers beside a null that is kept."""
    takes_integers = any(part.kind == INTEGER for part in spec.parts or [spec])
    return spec.kind == TABLE or (takes_integers and not spec.strict)


def _scored_arguments(
    options: _Options,
    scorer: Scorer,
    batches: Iterator[pa.Array | tuple[pa.Array, ...]],
    *,
    from_pandas: bool = False,
) -> Iterator[list[pa.Array]]:
    """Score the arguments of a call in SQL, which only its batches tell."""
    for batch in batches:
        arguments = _named_arguments(batch, needs_names=scorer.spec.kind == TABLE)
        if scorer.spec.names != tuple(arguments):
            spec = options.scorer_and_types(list(arguments))[0].spec
            scorer = replace(scorer, spec=spec)
        column = as_sent(scorer.spec, iter(arguments.values()))
        yield from scored_tiles(scorer, [column], from_pandas=from_pandas)


def _named_arguments(
    batch: pa.Array | tuple[pa.Array, ...], *, needs_names: bool
) -> dict[str, pa.Array]:
    if not needs_names:
        arrays = batch if isinstance(batch, tuple) else [batch]
        return {f"argument {place}": array for place, array in enumerate(arrays, 1)}
    if not isinstance(batch, pa.StructArray):
        raise SchemaError("this net finds its columns by name, so call it on struct(*) in SQL")
    names = [field.name for field in batch.type]
    if len(set(names)) < len(names):
        raise SchemaError(f"several columns are named {max(names, key=names.count)!r}")
    return dict(zip(names, batch.flatten(), strict=True))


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
