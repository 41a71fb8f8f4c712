"""Applying a scaler to a DataFrame, and undoing it.

Scalar columns, and any column that is scaled by group, stay in the JVM as SQL expressions that do
`ColumnScaler`'s arithmetic. An array or Vector without groups takes the routes of any module.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm.errors import SchemaError
from sparknorm.frames.outputs import Output
from sparknorm.models.tasks import FeatureExtraction
from sparknorm.nn.norms.column_scaler import ColumnScaler, unseen_message
from sparknorm.spark.columns import groups
from sparknorm.spark.columns.outputs import from_array, with_sizes
from sparknorm.spark.columns.sources import Source, element_of, find, scratch_name
from sparknorm.spark.platform.remote_errors import sql_error
from sparknorm.spark.scoring.expressions import number_literal
from sparknorm.spark.scoring.transform import check_new_columns, transform
from sparknorm.spark.statistics.scaler_state import ScalerState
from sparknorm.summaries.summary import Summary

_PARAMETERS = ("center", "scale", "fill")
# The code for more values than this is too long for one compiled method.
_MOST_VALUES, _MOST_GROUPED_VALUES = 40, 16


def source_of(df: DataFrame, names: Sequence[str], width: int | None) -> Source:
    """Columns whose gaps reach the reader's tiles as NaN. Scalars are read as doubles."""
    source = Source.of(df, names, None, None, "keep")
    if element_of(source.types[0])[1] > 1:
        raise SchemaError(f"{source.spec.label} holds nested arrays; flatten them first")
    if source.is_scalar and width not in (None, len(names)):
        raise SchemaError(f"the scaler has {width} values a row, but got {len(names)} columns")
    dtype = np.float64 if source.is_scalar else source.spec.dtype
    shape = None if width is None else (width,)
    spec = replace(source.spec, shape=shape, dtype=dtype, keeps_invalid_cells=True)
    return replace(source, spec=spec)


def check_outputs(
    df: DataFrame, source: Source, output: str | Sequence[str], group_columns: Sequence[str]
) -> None:
    names = [output] if isinstance(output, str) else output
    check_new_columns(df, names, source)
    if source.is_scalar and not isinstance(output, str) and len(names) != len(source.columns):
        raise SchemaError(f"{len(source.columns)} input columns need as many outputCols")
    for name in group_columns:
        if name.lower() in map(str.lower, names):
            raise SchemaError(f"the output column {name!r} would replace a group column")


def scale(
    df: DataFrame,
    state: ScalerState,
    inputs: Sequence[str],
    output: str | Sequence[str],
    *,
    output_type: str | None,
    unseen: str,
    route: str,
    inverse: bool = False,
) -> DataFrame:
    """Add the array or Vector column `output`, or with a list one column for each value."""
    scaler = state.scaler
    source = source_of(df, inputs, scaler.width)
    names = [output] if isinstance(output, str) else list(output)
    if not isinstance(output, str) and len(names) != scaler.width:
        raise SchemaError(f"{scaler.width} values a row do not fill {len(names)} output columns")
    if not inverse:
        check_outputs(df, source, output, scaler.group_columns)
    is_plain = not (source.is_scalar or scaler.group_columns or inverse)
    if is_plain and isinstance(output, str) and route != "sql":
        task = FeatureExtraction(output, output_type=output_type)
        module = scaler.without_groups()
        return transform(df, module, source, task, skip=False, route=route, engine=None)
    arithmetic = _Arithmetic(scaler, inverse)
    joined = df
    if scaler.group_columns:
        joined = _with_groups(df, state, source, arithmetic.prefix)
        if unseen == "error":
            joined = _refusing_unseen(joined, scaler.group_columns, arithmetic.prefix)
    joined, values = (arithmetic.of_scalars if source.is_scalar else arithmetic.of_array)(
        joined, source
    )
    if isinstance(output, str):
        kind = output_type or source.output_kind
        out = Output(output, f"array<{source.number_type}>" if kind == "array" else kind)
        columns = [from_array(out, sf.expr(values if isinstance(values, str) else _array(values)))]
    else:
        each = [f"{values}[{i}]" for i in range(len(names))] if isinstance(values, str) else values
        columns = list(map(sf.expr, each))
    scratch = set(joined.columns) - set(df.columns)
    result = joined.withColumns(dict(zip(names, columns, strict=True))).drop(*scratch)
    return with_sizes(result, [out], [scaler.width]) if isinstance(output, str) else result


def _in_short_methods(value: str) -> str:
    """The same value, which makes Spark split the code of its whole projection into methods.

    Whole-stage code is one method, which the JVM interprets once it passes 8,000 bytes. Spark
    leaves a projection out of the stage if any part of it, such as `zip_with`, has no code.
    """
    return f"zip_with(array({value}), array(0), (v, unused) -> v)[0]"


def _array(values: Sequence[str]) -> str:
    """Within an array, as within a Vector, a gap is NaN."""
    return "array({})".format(", ".join(f"coalesce({value}, double('nan'))" for value in values))


def _with_groups(df: DataFrame, state: ScalerState, source: Source, prefix: str) -> DataFrame:
    """`df` with the parameters and the size of each row's group, under this prefix."""
    scaler = state.scaler
    keys = groups.key_columns(df, scaler.group_columns, scaler.key_kinds)
    table = state.parameter_table(df.sparkSession)
    own = table.columns[len(keys) :]
    table = table.toDF(*table.columns[: len(keys)], *(prefix + name for name in own))
    if state.is_broadcast:
        return groups.broadcast_join(df, keys, table)
    all_rows = int(Summary.unpack([state.whole]).rows[0])
    return groups.shuffled_join(df, keys, table, sf.hash(*source.columns), all_rows)


def _refusing_unseen(df: DataFrame, group_columns: Sequence[str], prefix: str) -> DataFrame:
    opening, _, ending = unseen_message(group_columns).format("\0").partition("\0")
    texts = (find(df, name)[0].cast("string") for name in group_columns)
    key = sf.concat_ws(", ", *(sf.coalesce(text, sf.lit("null")) for text in texts))
    # The error comes after a generator, so no filter on an output moves it below a join.
    gated = df.select("*", sf.stack(sf.lit(1), sf.col(prefix + "size")).alias(prefix + "seen"))
    center = sf.when(sf.col(prefix + "seen").isNull(), sql_error(opening, key, ending))
    return gated.withColumn(prefix + "center", center.otherwise(sf.col(prefix + "center")))


class _Arithmetic:
    """Writes the SQL. It holds only generated names and numbers."""

    def __init__(self, scaler: ColumnScaler, inverse: bool) -> None:
        self.prefix = scratch_name()
        self._scaler = scaler
        self._inverse = inverse

    def of_scalars(self, df: DataFrame, source: Source) -> tuple[DataFrame, Sequence[str]]:
        """`df` with scratch columns, and an expression for each value."""
        names = [f"{self.prefix}x{i}" for i in range(len(source.columns))]
        values = [
            self._value(name, str(i), [number_literal(value) for value in whole])
            for i, (name, whole) in enumerate(zip(names, self._scaler.table[0].T, strict=True))
        ]
        most = _MOST_GROUPED_VALUES if self._scaler.group_columns else _MOST_VALUES
        # Recurring, so that it holds whichever of the outputs a query keeps.
        values[most :: most // 2] = map(_in_short_methods, values[most :: most // 2])
        return df.withColumns(dict(zip(names, source.converted(), strict=True))), values

    def of_array(self, df: DataFrame, source: Source) -> tuple[DataFrame, Sequence[str]]:
        """`df` with scratch columns, and one expression, not in a list, for the whole array."""
        (column,), width = source.columns, self._scaler.width
        if source.is_vector:
            column = sf.when(column.isNotNull(), vector_to_array(column))
        else:
            (column,) = source.converted()
        length, label = sf.size(column), source.spec.label
        error = sql_error(
            f"{label} has a row of length ", length.cast("string"), f", where {width} is expected"
        )
        checked = sf.when(column.isNotNull() & (length != width), error).otherwise(column)
        # Spark folds each of these into one constant, however wide it is.
        texts = (",".join(map(repr, row)) for row in self._scaler.table[0].tolist())
        whole = [f"cast(split('{text}', ',') AS array<double>)[i]" for text in texts]
        value = (
            f"{source.number_type}(coalesce({self._value('double(x)', 'i', whole)}, double('nan')))"
        )
        name = f"{self.prefix}x"
        df = df.withColumn(name, checked)
        return df.selectExpr("*", f"transform({name}, (x, i) -> {value}) AS {name}y"), f"{name}y"

    def _value(self, x: str, place: str, whole: Sequence[str]) -> str:
        """`whole` has the whole table's parameters, which hold where a group has none."""
        center, scale, fill = (
            f"coalesce({self.prefix}{name}[{place}], {value})"
            if self._scaler.group_columns
            else value
            for name, value in zip(_PARAMETERS, whole, strict=True)
        )
        if self._inverse:
            return f"({x} * {scale} + {center})"
        if self._scaler.impute:
            x = f"coalesce(nanvl({x}, NULL), {fill})"
        return f"(({x} - {center}) / {scale})"
