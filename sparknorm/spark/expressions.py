"""A chain of per-feature layers on scalar columns, as Spark SQL expressions: no Python runs.

The SQL text holds only generated names and numbers. Users' column names enter through the
Column API.
"""

import math
from collections.abc import Sequence

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf

from sparknorm.core.module import Module
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.norms import Norm
from sparknorm.plan import Pointwise
from sparknorm.spark.columns import Source, scratch_name
from sparknorm.spark.reader import invalid_message
from sparknorm.spark.shipping import sql_error
from sparknorm.spark.writer import TENSOR_TYPES, Output

# Past this Spark's generated method outgrows what the JVM will compile, and Arrow is faster.
MAX_COLUMNS = 32


def lowered(module: Module, source: Source) -> tuple[list[Affine], Norm | None] | None:
    """The maps and the final norm that do what `module` does, if it is no more than that."""
    width = len(source.columns)
    if not source.is_scalar or source.row_shape != (width,) or width > MAX_COLUMNS:
        return None
    steps = [step.run for step in module._plan().steps.values()]
    if len(steps) != 1 or not isinstance(step := steps[0], Pointwise):
        return None
    lines = [line.rounded(width, np.float64) for line, _ in step.folded((0, width))]
    constants = [values for line in lines for values in line[:3]]
    if step.norm is not None:
        constants.append(step.norm.weight)
        if step.norm.p not in (1, 2, math.inf):
            return None
    return (lines, step.norm) if all(np.isfinite(c).all() for c in constants) else None


def through_sql(
    df: DataFrame,
    source: Source,
    chain: tuple[list[Affine], Norm | None],
    outputs: Sequence[Output],
) -> tuple[DataFrame, list[Column]]:
    """`df` with scratch columns, and the outputs in terms of them."""
    lines, norm = chain
    prefix = scratch_name()
    inputs = [f"{prefix}_x{i}" for i in range(len(source.columns))]
    df = df.withColumns(dict(zip(inputs, source.columns, strict=True)))
    values = [f"CAST({name} AS DOUBLE)" for name in inputs]
    # 0 * x is NaN for NaN and infinity, and null for null.
    valid = sf.expr(f"({_sum([f'0D * {value}' for value in values])}) <=> 0D")
    if source.spec.strict:
        valid = sf.when(valid, True).otherwise(_complaint(source, values))
    for center, scale, shift, relu in lines:
        values = [
            f"(({value} - {_number(center[i])}) * {_number(scale[i])} + {_number(shift[i])})"
            for i, value in enumerate(values)
        ]
        values = [f"greatest({value}, 0D)" for value in values] if relu else values
    # One factor carries both the norm and the row's validity, as null.
    factor, weights = f"{prefix}_factor", np.ones(len(values))
    if norm is not None:
        names = [f"{prefix}_y{i}" for i in range(len(values))]
        df = df.selectExpr("*", *(f"{v} AS {name}" for v, name in zip(values, names, strict=True)))
        values, weights = names, weights * norm.weight
    df = df.withColumn(factor, sf.when(valid, sf.expr(_inverse_norm(norm, values))))
    number = "FLOAT" if outputs[0].dtype is np.float32 else "DOUBLE"
    values = [
        f"CAST({value} * {factor}{'' if weight == 1 else f' * {_number(weight)}'} AS {number})"
        for value, weight in zip(values, weights, strict=True)
    ]
    if outputs[0].kind not in TENSOR_TYPES:
        return df, [sf.expr(value) for value in values]
    array = sf.expr(f"IF({factor} IS NULL, NULL, array({', '.join(values)}))")
    return df, [outputs[0].from_array(array)]


def _number(value: float) -> str:
    return f"({float(value)!r}D)"


def _sum(terms: Sequence[str]) -> str:
    return " + ".join(terms)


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


def _complaint(source: Source, values: Sequence[str]) -> Column:
    """The error for the first invalid column of a row, worded as the other routes word it."""
    row = f"array({', '.join(values)})"
    place = f"CAST(array_position(transform({row}, v -> 0D * v <=> 0D), false) AS INT)"
    value = sf.expr(f"element_at({row}, {place})")
    cause = (
        sf.when(value.isNull(), "has a null row")
        .when(sf.isnan(value), "holds NaN")
        .otherwise("holds infinity")
    )
    openings = [f"column {name!r} " for name in source.spec.names]
    ending = invalid_message("", "\0").partition("\0")[2]
    opening = sf.element_at(sf.array(*map(sf.lit, openings)), sf.expr(place))
    return sql_error(opening, cause, ending)
