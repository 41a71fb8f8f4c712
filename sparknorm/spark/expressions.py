"""A chain of per-feature layers on scalar columns, as Spark SQL expressions: no Python runs.

The SQL text holds only generated names and numbers. Users' column names enter through the
Column API.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf

from sparknorm.core.inference import plan_of
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.core.tracing import trace
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.norms import Norm
from sparknorm.plan import Pointwise
from sparknorm.spark.columns import Source, scratch_name
from sparknorm.spark.reader import invalid_message
from sparknorm.spark.remote_errors import sql_error
from sparknorm.spark.scoring import ColumnPerValue, Scorer, column_per_tensor
from sparknorm.spark.writer import TENSOR_TYPES, Output

# Past this Spark's generated method outgrows what the JVM will compile, and Arrow is faster.
MAX_COLUMNS = 32


class Formula(NamedTuple):
    """A net that is no more than some maps of each column, and then perhaps a norm of the row."""

    maps: list[Affine]
    norm: Norm | None


def formula_of(scorer: Scorer, source: Source) -> Formula | str:
    """The formula that does what the scorer does, or the reason why there is none."""
    width = len(source.columns)
    if (
        source.input_types != TensorType(FLOAT, (width,))
        or not source.is_scalar
        or width > MAX_COLUMNS
    ):
        return "the input is not such a row"
    if not (scorer.head is column_per_tensor or isinstance(scorer.head, ColumnPerValue)):
        return "a prediction takes more than that"
    formula = _fused(scorer.module, width)
    if formula is None or (formula.norm is not None and formula.norm.p not in (1, 2, math.inf)):
        return f"{scorer.module.label} is not such a chain"
    constants = [part for each in formula.maps for part in (each.center, each.scale, each.shift)]
    if formula.norm is not None:
        constants.append(formula.norm.weight)
    if not all(np.isfinite(values).all() for values in constants):
        return f"{scorer.module.label} has weights that are not finite"
    return formula


def _fused(module: Module, width: int) -> Formula | None:
    """The module's formula, if its whole plan is one pointwise step."""
    steps = [step.run for step in plan_of(trace(module)).instructions.values()]
    if len(steps) != 1 or not isinstance(step := steps[0], Pointwise):
        return None
    maps = [affine.rounded(width, np.float64) for affine, _ in step.folded((0, width))]
    return Formula(maps, step.norm)


def through_sql(
    df: DataFrame, source: Source, formula: Formula, outputs: Sequence[Output]
) -> tuple[DataFrame, list[Column]]:
    """`df` with scratch columns, and the outputs in terms of them."""
    prefix = scratch_name()
    inputs = [f"{prefix}_x{i}" for i in range(len(source.columns))]
    mapped = [f"{prefix}_y{i}" for i in range(len(source.columns))]
    pairs = zip(inputs, source.columns, strict=True)
    df = df.withColumns({name: column.cast("double") for name, column in pairs})
    df = df.selectExpr(
        "*", *(f"{_mapped(formula, i, x)} AS {mapped[i]}" for i, x in enumerate(inputs))
    )
    factor = f"{prefix}_factor"
    df = _with_factor(df, factor, source, inputs, _inverse_norm(formula.norm, mapped))
    weights = np.ones(len(inputs)) * (1 if formula.norm is None else formula.norm.weight)
    number = "FLOAT" if outputs[0].dtype is np.float32 else "DOUBLE"
    values = []
    for x, y, weight in zip(inputs, mapped, weights, strict=True):
        # Without `coalesce`, a filter on the output would let Spark drop null inputs unchecked.
        cell = (
            f"IF({_finite([x])}, {y}, NULL)"
            if source.spec.keeps_invalid_cells
            else f"coalesce({y}, 0D)"
        )
        weighted = "" if weight == 1 else f" * {_number(weight)}"
        values.append(f"CAST({cell} * {factor}{weighted} AS {number})")
    if outputs[0].kind not in TENSOR_TYPES:
        return df, [sf.expr(value) for value in values]
    array = sf.expr(f"IF({factor} IS NULL, NULL, array({', '.join(values)}))")
    return df, [outputs[0].from_array(array)]


def _with_factor(
    df: DataFrame, name: str, source: Source, inputs: Sequence[str], inverse_norm: str
) -> DataFrame:
    """Add the factor of every output: the inverse norm, or for an invalid row null or an error.

    It comes out of a generator of one row, through which Spark moves only filters on other
    columns. So no filter on an output is moved below a join, or grows by the text of every stage
    before it. The error is raised after the generator, so only if an output is used.
    """
    valid = sf.lit(True) if source.spec.keeps_invalid_cells else sf.expr(_finite(inputs))
    factor = sf.when(valid, sf.expr(inverse_norm))
    if not source.spec.strict:
        return df.select("*", sf.stack(sf.lit(1), factor).alias(name))
    unchecked, fault = f"{name}_unchecked", f"{name}_fault"
    both = sf.stack(sf.lit(1), factor, sf.when(~valid, _first_fault(inputs)))
    error = _error_for(sf.col(fault), source.spec.names)
    checked = sf.when(sf.col(fault).isNull(), sf.col(unchecked)).otherwise(error)
    return df.select("*", both.alias(unchecked, fault)).withColumn(name, checked)


def _mapped(formula: Formula, column: int, value: str) -> str:
    for center, scale, shift, relu in formula.maps:
        constants = [_number(values[column]) for values in (center, scale, shift)]
        value = "(({} - {}) * {} + {})".format(value, *constants)
        value = f"greatest({value}, 0D)" if relu else value
    return value


def _number(value: float) -> str:
    return f"({float(value)!r}D)"


def _sum(terms: Sequence[str]) -> str:
    return " + ".join(terms)


def _finite(values: Sequence[str]) -> str:
    # 0 * x is NaN for NaN and infinity, and null for null.
    return f"({_sum([f'0D * {value}' for value in values])}) <=> 0D"


def _inverse_norm(norm: Norm | None, values: Sequence[str]) -> str:
    if norm is None:
        return "1D"
    eps = _number(norm.eps)
    if norm.p == 2:
        length = f"sqrt({_sum([f'{value} * {value}' for value in values])} + {eps})"
    elif norm.p == 1:
        length = f"{_sum([f'abs({value})' for value in values])} + {eps}"
    else:
        length = f"greatest(0D, {', '.join(f'abs({value})' for value in values)}) + {eps}"
    return f"coalesce(try_divide(1D, {length}), 1D)"


_CAUSES = ("has a null row", "holds NaN", "holds infinity")


def _first_fault(inputs: Sequence[str]) -> Column:
    """A number for the first invalid column of a row and its cause: 3 * column + cause."""
    branches = (
        f"WHEN NOT ({_finite([x])}) THEN {3 * i} + IF({x} IS NULL, 0, IF(isnan({x}), 1, 2))"
        for i, x in enumerate(inputs)
    )
    return sf.expr(f"CASE {' '.join(branches)} END")


def _error_for(fault: Column, names: Sequence[str]) -> Column:
    """An expression that raises the error for a `_first_fault`, worded as on the other routes."""
    openings = sf.array(*(sf.lit(f"column {name!r} ") for name in names))
    causes = sf.array(*map(sf.lit, _CAUSES))
    ending = invalid_message("", "\0").partition("\0")[2]
    return sql_error(openings[(fault / 3).cast("int")], causes[fault % 3], ending)
