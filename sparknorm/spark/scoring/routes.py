"""The table of routes: the ways from a DataFrame into a net and back, and the choice among them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import pyarrow as pa
from pyspark.sql import Column, DataFrame

from sparknorm.core import checks
from sparknorm.core.signature import FLOAT
from sparknorm.errors import ConfigError
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.scorer import Scorer
from sparknorm.spark import internals
from sparknorm.spark.columns.sources import Reference, Source, warn_of_large_batches
from sparknorm.spark.parquet.files import StoredColumn
from sparknorm.spark.parquet.row_groups import FILTERED, locate_groups, read_groups
from sparknorm.spark.parquet.scan import LocatedColumn
from sparknorm.spark.scoring import expressions
from sparknorm.spark.scoring.map_in_arrow import survives_arrow, through_map_in_arrow
from sparknorm.spark.scoring.udfs import through_udf

# A DataFrame with scratch columns, and the output columns in terms of them.
Scored = tuple[DataFrame, list[Column]]
# The rows of one task, as a list of columns for each batch.
Batches: TypeAlias = Iterable[list[pa.Array]]


@dataclass(frozen=True)
class Request:
    """A transform that needs a route. What is costly to find out is found once, on demand."""

    df: DataFrame
    source: Source
    scorer: Scorer
    route: str
    # Whether invalid rows are dropped from the result.
    skip: bool

    @cached_property
    def has_arrow_udf(self) -> bool:
        return internals.has_arrow_udf(self.df.sparkSession)

    @cached_property
    def formula(self) -> expressions.Formula | str:
        return expressions.formula_of(self.scorer, self.source)

    @cached_property
    def located(self) -> LocatedColumn | str:
        if self.route == "auto" and not self.has_arrow_udf:
            return "through a pandas UDF it is no faster"
        return self.source.locate_in_files(self.df, at_any_cost=self.route == "parquet")


class Route(NamedTuple):
    """One row of the table."""

    name: str
    # What the route takes, in words that follow "the ... route takes".
    takes: str
    # The reason why a request cannot go this way, or None if it can.
    why_not: Callable[[Request], str | None]
    run: Callable[[Request], Scored]


def _reason(finding: object) -> str | None:
    return finding if isinstance(finding, str) else None


def _run_sql(request: Request) -> Scored:
    assert not isinstance(request.formula, str)
    return expressions.through_sql(
        request.df, request.source, request.formula, request.scorer.outputs
    )


def _run_parquet(request: Request) -> Scored:
    assert not isinstance(request.located, str)
    source = request.source.read_from_files(request.located)
    scorer = replace(request.scorer, spec=source.spec)
    return through_udf(
        request.df, source, scorer, pandas=not request.has_arrow_udf, skip=request.skip
    )


def _why_not_arrow(request: Request) -> str | None:
    if request.has_arrow_udf or survives_arrow(request.df):
        return None
    return "this Spark is older, and the DataFrame is not such a batch"


def _run_arrow(request: Request) -> Scored:
    warn_of_large_batches(request.df, request.source)
    if request.has_arrow_udf:
        return through_udf(
            request.df, request.source, request.scorer, pandas=False, skip=request.skip
        )
    return through_map_in_arrow(request.df, request.source, request.scorer)


def _run_pandas(request: Request) -> Scored:
    warn_of_large_batches(request.df, request.source)
    return through_udf(request.df, request.source, request.scorer, pandas=True, skip=request.skip)


# From the fastest to the most general.
ROUTES = (
    Route(
        "sql",
        f"up to {expressions.MAX_COLUMNS} scalar columns through MulConstant, Scale, BatchNorm, "
        "ReLU and a last Normalize with p = 1, 2 or infinity",
        lambda request: _reason(request.formula),
        _run_sql,
    ),
    Route(
        "parquet",
        "an array or Vector column that comes unchanged and uncached from plain Parquet files on "
        "a mounted file system, without Spark Connect",
        lambda request: _reason(request.located),
        _run_parquet,
    ),
    Route(
        "arrow",
        "any DataFrame from Spark 4.1, and before that a batch of only numeric columns",
        _why_not_arrow,
        _run_arrow,
    ),
    Route("pandas", "any DataFrame", lambda request: None, _run_pandas),
)
ROUTE = checks.one_of("auto", *(route.name for route in ROUTES))
_BY_NAME = {route.name: route for route in ROUTES}


def choose(request: Request) -> Route:
    """The route that the request names, or for "auto" the first that can take it."""
    if request.route == "auto":
        return next(route for route in ROUTES if route.why_not(request) is None)
    route = _BY_NAME[request.route]
    if (reason := route.why_not(request)) is not None:
        raise refusal(route.name, reason)
    return route


def refusal(name: str, reason: str) -> ConfigError:
    """The error for a route that was asked for by name, and does not apply."""
    return ConfigError(
        f'the {name} route takes {_BY_NAME[name].takes}, but {reason}; set route="auto"'
    )


class RoutedRows(NamedTuple):
    """The input of a summary: what Spark sends to the tasks, and how they read rows from it."""

    df: DataFrame
    read: Callable[[Batches], Batches] = iter

    @classmethod
    def of(cls, df: DataFrame, columns: Sequence[Reference]) -> "RoutedRows":
        """These columns, on the arrow route."""
        return cls(df.select(*columns).toDF(*(f"c{i}" for i in range(len(columns)))))


def choose_rows(
    df: DataFrame, source: Source, route: str, keys: Sequence[Column] = ()
) -> tuple[RoutedRows, ColumnSpec]:
    """The `keys` and then the source as one column, with the spec by which to read that.

    A summary gives back no rows, so the arrow route takes any DataFrame, and stands in for the
    sql and the pandas route. The parquet route reads whole row groups where it can.
    """
    spec, is_asked = source.spec, route == "parquet"
    if route in ("auto", "parquet"):
        reason = "the input is not numbers of one shape"
        if spec.kind == FLOAT and not (source.parts or spec.varies or spec.image):
            groups = locate_groups(df, [*keys, *source.references], at_any_cost=is_asked)
            if not isinstance(groups, str):
                return RoutedRows(
                    groups.locators, partial(_from_files, groups.columns, len(keys))
                ), spec
            reason = groups
        if keys or reason == FILTERED:
            located = source.locate_in_files(df, at_any_cost=is_asked)
            source = source if isinstance(located, str) else source.read_from_files(located)
        if is_asked and source.locator is None:
            raise refusal(route, reason)
    warn_of_large_batches(df, source)
    return RoutedRows.of(df, [*keys, source.column()]), source.spec


def _from_files(stored: Sequence[StoredColumn], key_count: int, locators: Batches) -> Batches:
    for arrays in read_groups(stored, (locator for (locator,) in locators)):
        keys, values = arrays[:key_count], arrays[key_count:]
        names = [f"c{i}" for i in range(len(values))]
        yield [*keys, pa.StructArray.from_arrays(values, names) if values[1:] else values[0]]
