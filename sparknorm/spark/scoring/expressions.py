"""A chain of per-feature layers on scalar columns, as Spark SQL expressions: no Python runs.

The expressions do what the kernels do, operation for operation and in the same types, so a row gets
the bits that `Module.predict` gives it. The SQL text holds only generated names and numbers. Users'
column names enter through the Column API.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf

from sparknorm.core.inference import plan_of
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.core.tracing import trace
from sparknorm.errors import invalid_message
from sparknorm.frames.outputs import TENSOR_TYPES, Output
from sparknorm.frames.scorer import ColumnPerValue, Scorer, column_per_tensor
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.norms import Norm
from sparknorm.kernels.reference import RESCALE, SMALLEST_SAFE_SUM
from sparknorm.plan import Pointwise
from sparknorm.spark.columns.outputs import from_array
from sparknorm.spark.columns.sources import Source, scratch_name
from sparknorm.spark.platform.remote_errors import sql_error

# Past this Spark's generated method outgrows what the JVM will compile, and Arrow is faster.
MAX_COLUMNS = 32
# The kernels add value i of a row to partial sum i mod 16.
_PARTIAL_SUMS = 16


class Formula(NamedTuple):
    """A net that is no more than some maps of each column, and then perhaps a norm of the row."""

    maps: list[Affine]
    norm: Norm | None


def formula_of(scorer: Scorer, source: Source) -> Formula | str:
    """The formula that does what the scorer does, or the reason why there is none."""
    width = len(source.types)
    if (
        source.input_types != TensorType(FLOAT, (width,))
        or not source.is_scalar
        or width > MAX_COLUMNS
    ):
        return "the input is not such a row"
    if not (scorer.head is column_per_tensor or isinstance(scorer.head, ColumnPerValue)):
        return "a prediction takes more than that"
    formula = _fused(scorer.module, width, source.spec.dtype or np.float64)
    if formula is None or (formula.norm is not None and formula.norm.p not in (1, 2, math.inf)):
        return f"{scorer.module.label} is not such a chain"
    constants = [part for each in formula.maps for part in (each.center, each.scale, each.shift)]
    if formula.norm is not None:
        constants.append(formula.norm.weight)
    if not all(np.isfinite(values).all() for values in constants):
        return f"{scorer.module.label} has weights that are not finite"
    return formula


def _fused(module: Module, width: int, dtype: type[np.floating]) -> Formula | None:
    """The module's formula, if its whole plan is one pointwise step."""
    steps = [step.run for step in plan_of(trace(module)).instructions.values()]
    if len(steps) != 1 or not isinstance(step := steps[0], Pointwise):
        return None
    maps, norm = [affine for affine, _ in step.folded((0, width))], step.norm
    if norm is not None and norm.p == 2 and not maps:
        maps = [Affine.of()]  # The kernel always maps first, which turns -0.0 into 0.0.
    with np.errstate(over="ignore", invalid="ignore"):
        norm = norm and replace(norm, weight=norm.weight.astype(dtype))
        return Formula([affine.rounded(width, dtype) for affine in maps], norm)


def through_sql(
    df: DataFrame, source: Source, formula: Formula, outputs: Sequence[Output]
) -> tuple[DataFrame, list[Column]]:
    """`df` with scratch columns, and the outputs in terms of them."""
    prefix = scratch_name()
    inputs = [f"{prefix}_x{i}" for i in range(len(source.columns))]
    mapped = [f"{prefix}_y{i}" for i in range(len(source.columns))]
    pairs = zip(inputs, source.columns, strict=True)
    computed = source.number_type
    df = df.withColumns({name: column.cast(computed) for name, column in pairs})
    # Without `coalesce`, a filter on the output would let Spark drop null inputs unchecked. With
    # it, the generated code also need not test for null at every step.
    cells = [_mapped(formula, i, f"coalesce({x}, 0F)") for i, x in enumerate(inputs)]
    df = df.selectExpr("*", *(f"double({c}) AS {y}" for c, y in zip(cells, mapped, strict=True)))
    rescale = None
    if formula.norm is not None and computed == "double":
        rescale = f"{prefix}_rescale"
        df = _with_rescale(df, rescale, _total(formula.norm, mapped, None))
        mapped = [f"({y} * {rescale})" for y in mapped]
    factor = f"{prefix}_factor"
    df = _with_factor(df, factor, source, inputs, _inverse_norm(formula.norm, mapped, rescale))
    weights = np.ones(len(inputs)) * (1 if formula.norm is None else formula.norm.weight)
    number = "float" if outputs[0].dtype is np.float32 else "double"
    values = []
    for x, y, weight in zip(inputs, mapped, weights, strict=True):
        cell = f"IF({_finite([x])}, {y}, NULL)" if source.spec.keeps_invalid_cells else y
        weighted = "" if weight == 1 else f" * {number_literal(weight)}"
        values.append(f"{number}({computed}({cell} * {factor}{weighted}))")
    if outputs[0].kind not in TENSOR_TYPES:
        return df, [sf.expr(value) for value in values]
    array = sf.expr(f"IF({factor} IS NULL, NULL, array({', '.join(values)}))")
    return df, [from_array(outputs[0], array)]


def _with_factor(
    df: DataFrame, name: str, source: Source, inputs: Sequence[str], inverse_norm: str
) -> DataFrame:
    """Add the factor of every output: the inverse norm, or for an invalid row null or an error.

    It comes out of a generator of one row, through which Spark moves only filters on other
    columns. So no filter on an output is moved below a join, or grows by the text of every stage
    before it. The error is raised after the generator, so only if an output is used.
    """
    # With `coalesce`, the generated code need not test for null at every step, and so is shorter.
    is_finite = _finite([f"coalesce({x}, float('nan'))" for x in inputs])
    valid = sf.lit(True) if source.spec.keeps_invalid_cells else sf.expr(is_finite)
    factor = sf.when(valid, sf.expr(inverse_norm))
    if not source.spec.strict:
        return _through_generator(df, {name: factor})
    unchecked, fault = f"{name}_unchecked", f"{name}_fault"
    df = _through_generator(df, {unchecked: factor, fault: sf.when(~valid, _first_fault(inputs))})
    error = _error_for(sf.col(fault), source.spec.names)
    return df.withColumn(name, sf.when(sf.col(fault).isNull(), sf.col(unchecked)).otherwise(error))


def _through_generator(df: DataFrame, columns: dict[str, Column]) -> DataFrame:
    """Add `columns` as the output of a generator of one row."""
    # Spark puts a generator's arguments and all that follows it into one method, which the JVM
    # compiles only if it is short. So the arguments are computed in a projection of their own.
    before = {f"{name}_before": value for name, value in columns.items()}
    return df.withColumns(before).select("*", sf.stack(sf.lit(1), *before).alias(*columns))


def _mapped(formula: Formula, column: int, value: str) -> str:
    for center, scale, shift, relu in formula.maps:
        constants = [number_literal(values[column]) for values in (center, scale, shift)]
        value = "(({} - {}) * {} + {})".format(value, *constants)
        value = f"greatest({value}, 0F)" if relu else value
    return value


def number_literal(value: float) -> str:
    """A literal. One of float32 keeps Spark's arithmetic on floats in that type."""
    text = f"({float(value)!r}D)" if math.isfinite(value) else f"(double('{value}'))"
    return f"float{text}" if isinstance(value, np.float32) else text


def _sum(terms: Sequence[str]) -> str:
    return " + ".join(terms)


def _ordered_sum(terms: Sequence[str]) -> str:
    """The sum in the order of the kernels' `sum_along`."""
    partial = [f"({_sum(terms[i::_PARTIAL_SUMS])})" for i in range(min(len(terms), _PARTIAL_SUMS))]
    for half in (8, 4, 2, 1):
        partial = [f"({_sum(partial[i::half])})" for i in range(min(len(partial), half))]
    return partial[0]


def _finite(values: Sequence[str]) -> str:
    # 0 * x is NaN for NaN and infinity, and null for null.
    return f"({_sum([f'0D * {value}' for value in values])}) <=> 0D"


def _total(norm: Norm, values: Sequence[str], rescale: str | None) -> str:
    """The row's length, or for p = 2 its square. `values` are already times `rescale`."""
    eps = number_literal(float(norm.eps))
    if rescale is not None:
        eps = " * ".join([eps, *[rescale] * (2 if norm.p == 2 else 1)])
    terms = [f"{value} * {value}" if norm.p == 2 else f"abs({value})" for value in values]
    whole = f"greatest(0D, {', '.join(terms)})" if norm.p == math.inf else _ordered_sum(terms)
    return f"{whole} + {eps}"


def _with_rescale(df: DataFrame, name: str, total: str) -> DataFrame:
    """Add the power of two that brings a row whose `total` overflows or underflows into range."""
    unscaled = f"{name}_total"
    least, up, down = map(number_literal, (SMALLEST_SAFE_SUM, RESCALE, 1 / RESCALE))
    return df.selectExpr("*", f"{total} AS {unscaled}").selectExpr(
        "*",
        f"CASE WHEN {unscaled} < {least} THEN {up} "
        f"WHEN {unscaled} = double('inf') THEN {down} ELSE 1D END AS {name}",
    )


def _inverse_norm(norm: Norm | None, values: Sequence[str], rescale: str | None) -> str:
    if norm is None:
        return "1D"
    total = _total(norm, values, rescale)
    return f"coalesce(try_divide(1D, {f'sqrt({total})' if norm.p == 2 else total}), 1D)"


_CAUSES = ("has a null row", "holds NaN", "holds infinity")


def _first_fault(inputs: Sequence[str]) -> Column:
    """A number for the first invalid column of a row and its cause: 3 * column + cause."""
    cause = "IF(x IS NULL, 0, IF(isnan(x), 1, 2))"
    fault = f"IF({_finite(['x'])}, NULL, 3 * i + {cause})"
    return sf.expr(f"array_min(transform(array({', '.join(inputs)}), (x, i) -> {fault}))")


def _error_for(fault: Column, names: Sequence[str]) -> Column:
    """An expression that raises the error for a `_first_fault`, worded as on the other routes."""
    openings = sf.array(*(sf.lit(f"column {name!r} ") for name in names))
    causes = sf.array(*map(sf.lit, _CAUSES))
    ending = invalid_message("", "\0").partition("\0")[2]
    return sql_error(openings[(fault / 3).cast("int")], causes[fault % 3], ending)
