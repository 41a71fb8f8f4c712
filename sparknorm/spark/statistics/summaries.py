"""One pass over a table that summarizes its columns, for all rows and for each group.

Tasks summarize the rows that they have before anything is shuffled. So a group sends a few rows
from each task however large it is, and no task gets more than its share.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.errors import DataError
from sparknorm.frames.reader import ColumnSpec, Reader
from sparknorm.nn.norms.column_scaler import ColumnScaler
from sparknorm.spark.columns.groups import (
    group_codes,
    key_columns,
    key_names,
    key_schema,
    run_edges,
)
from sparknorm.spark.columns.sources import Source, find
from sparknorm.spark.parquet.files import StoredColumn
from sparknorm.spark.parquet.row_groups import LocatedGroups, locate_groups, read_groups
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.scoring.routes import refusal
from sparknorm.summaries.histograms import Resolution
from sparknorm.summaries.summary import Packed, Recipe, Summary

# A task sorts this many values by group at a time. More would send fewer rows for each group.
CHUNK_VALUES = 1 << 24
# It summarizes this many at a time, which bounds the memory where every row is its own group.
SLAB_VALUES = 1 << 19

# After the keys. The summary of all rows has null keys, as the group of nulls has.
SUMMARY_SCHEMA = ("is_whole boolean", "moments binary", "histograms binary")
PARAMETER_SCHEMA = (*(f"{n} array<double>" for n in ("center", "scale", "fill")), "size bigint")


class Rows(NamedTuple):
    """What a pass reads: keys and then values, or with `stored` where to find them in files."""

    df: DataFrame
    spec: ColumnSpec
    stored: list[StoredColumn] | None = None


def rows_of(df: DataFrame, source: Source, scaler: ColumnScaler, route: str) -> Rows:
    """The quickest way to the scaler's columns of `df` that `route` allows."""
    keys = key_columns(df, scaler.group_columns, scaler.key_kinds)
    if route in ("auto", "parquet"):
        columns = [*(find(df, name)[0] for name in scaler.group_columns), *source.columns]
        groups: LocatedGroups | str = "a group column holds neither integers nor booleans"
        if set(scaler.key_kinds) <= {"integer", "boolean"}:
            groups = locate_groups(df, columns, at_any_cost=route == "parquet")
        if not isinstance(groups, str):
            return Rows(groups.locators, source.spec, groups.columns)
        if not isinstance(found := source.locate_in_files(df, at_any_cost=route == "parquet"), str):
            source = source.read_from_files(found)
        elif route == "parquet":
            raise refusal(route, groups)
    named = (key.alias(name) for key, name in zip(keys, key_names(scaler.key_kinds), strict=True))
    return Rows(df.select(*named, source.column().alias("x")), source.spec)


def summarized(
    rows: Rows, scaler: ColumnScaler, whole: Resolution | None, each: Resolution
) -> DataFrame:
    """Summaries of parts of the rows: of all unless `whole` is None, and of `each` group."""
    job = _Summarizer(rows.spec, rows.stored, scaler.key_kinds, scaler.value_names, whole, each)
    return on_workers(rows.df, job, [*key_schema(scaler.key_kinds), *SUMMARY_SCHEMA])


def merged(
    parts: DataFrame,
    kinds: Sequence[str],
    whole: Resolution,
    each: Resolution,
    recipe: Recipe | None,
) -> DataFrame:
    """One row for each group of `parts`. With a `recipe`, it has the group's parameters too."""
    keys = ["is_whole", *key_names(kinds)]
    schema = [*key_schema(kinds), *SUMMARY_SCHEMA]
    if recipe is not None:
        schema += [*PARAMETER_SCHEMA, "is_rough boolean"]
    together = parts.repartition(*keys).sortWithinPartitions(*keys)
    return on_workers(together, _Merger(whole, each, recipe), schema)


def on_workers(df: DataFrame, job: Any, schema: Sequence[str]) -> DataFrame:
    """Map Arrow batches by `job`, which gives a list of arrays for each batch of the result."""
    receive = ship(_Job(job, [field.split()[0] for field in schema], kernels.requested_engine()))
    return df.mapInArrow(lambda batches: receive()(batches), ", ".join(schema))


def packed_in(moments: Any, histograms: Any) -> list[Packed]:
    """The summaries in two Arrow columns."""
    return list(map(Packed, moments.to_pylist(), histograms.to_pylist()))


def list_array(rows: Array) -> Any:
    """The rows of a matrix, with null for NaN."""
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(rows.reshape(-1), from_pandas=True))


def width_of(df: DataFrame, source: Source) -> int:
    """The number of values in a row. Of an array or a Vector, the first row tells it."""
    if source.row_shape is not None:
        return source.row_shape[0]
    (column,) = source.columns
    size = sf.size(column)
    if source.is_vector:
        parts = sf.unwrap_udt(column)
        size = sf.coalesce(parts["size"], sf.size(parts["values"]))
    if (first := df.where(column.isNotNull()).select(size).first()) is None or not first[0]:
        raise DataError(f"{source.spec.label} has no values to take statistics from")
    return int(first[0])


@dataclass
class _Job:
    work: Any
    names: list[str]
    engine: str

    def __call__(self, batches: Iterable[Any]) -> Iterator[Any]:
        with kernels.engine(self.engine):
            for arrays in self.work(batch for batch in batches if len(batch)):
                yield pa.record_batch(arrays, self.names)


def _summary_arrays(summary: Summary, *, is_whole: bool) -> list[Any]:
    samples = summary.pack()
    flags = pa.array(np.full(len(samples), is_whole))
    return [flags, *(pa.array(part, pa.binary()) for part in zip(*samples, strict=True))]


@dataclass
class _Summarizer:
    """Takes batches of keys and values, and gives summaries."""

    spec: ColumnSpec
    stored: list[StoredColumn] | None
    key_kinds: tuple[str, ...]
    names: list[str]
    whole: Resolution | None
    each: Resolution

    def __call__(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        seen: list[Summary] = []
        for keys, x in self._chunks(batches):
            if self.whole is not None:
                seen = self._with_rows(seen, x, self.whole)
            if keys:
                yield from self._by_group(keys, x)
        if seen and self.whole is not None:
            whole = _summary_arrays(Summary.merged(seen, self.whole), is_whole=True)
            yield [*(pa.nulls(1, key.type) for key in keys), *whole]

    def _with_rows(self, seen: list[Summary], x: Array, resolution: Resolution) -> list[Summary]:
        for rows in self._slabs(len(x)):
            more = (seen[0].of_more if seen else Summary.of)(x[rows], resolution)
            seen = [*seen, self._checked(more)]
            # Waiting until the newcomers outweigh the rest keeps the merging linear.
            sizes = [len(part.histograms.keys) + len(self.names) for part in seen]
            if sum(sizes) > max(4 * sizes[0], SLAB_VALUES // 8):
                seen = [Summary.merged(seen, resolution)]
        return seen

    def _slabs(self, rows: int) -> Iterator[slice]:
        step = max(SLAB_VALUES // len(self.names), 1)
        return (slice(start, start + step) for start in range(0, rows, step))

    def _checked(self, summary: Summary) -> Summary:
        if not (is_finite := summary.moments.is_finite).all():
            name = self.names[is_finite.argmin() % len(self.names)]
            raise DataError(f"column {name!r} holds infinity; replace it by null or by a number")
        return summary

    def _by_group(self, keys: list[Any], x: Array) -> Iterator[list[Any]]:
        codes = group_codes(keys)
        # NumPy sorts integers of up to 16 bits by radix, which is several times as fast.
        order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")
        for rows in self._slabs(len(x)):
            edges = run_edges(codes[order[rows]])
            summary = self._checked(Summary.of(x.take(order[rows], axis=0), self.each, edges))
            firsts = order[rows][edges[:-1]]
            yield [*(key.take(firsts) for key in keys), *_summary_arrays(summary, is_whole=False)]

    def _chunks(self, batches: Iterable[Any]) -> Iterator[tuple[list[Any], Array]]:
        """Keys and values of many rows. The values are overwritten by those of the next chunk."""
        x, filled, keys = None, 0, list[list[Any]]()
        for batch_keys, values in self._tiles(batches):
            if x is None or filled + len(values) > len(x):
                if x is not None:
                    yield list(map(pa.concat_arrays, zip(*keys, strict=True))), x[:filled]
                rows = (CHUNK_VALUES if batch_keys else SLAB_VALUES) // len(self.names)
                if x is None or len(x) < len(values):
                    x = np.empty((max(rows, len(values)), len(self.names)), values.dtype)
                filled, keys = 0, []
            x[filled : filled + len(values)] = values
            filled += len(values)
            keys.append(batch_keys)
        if x is not None:
            yield list(map(pa.concat_arrays, zip(*keys, strict=True))), x[:filled]

    def _columns(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        """The keys and the values, as Spark sends them."""
        if self.stored is None:
            yield from (batch.columns for batch in batches)
            return
        for arrays in read_groups(self.stored, (batch.column(0) for batch in batches)):
            pairs = zip(arrays, self.key_kinds, strict=False)
            keys = [key.cast(pa.int64()) if kind == "integer" else key for key, kind in pairs]
            values = arrays[len(keys) :]
            names = [f"c{i}" for i in range(len(values))]
            yield [*keys, pa.StructArray.from_arrays(values, names) if values[1:] else values[0]]

    def _tiles(self, batches: Iterable[Any]) -> Iterator[tuple[list[Any], Array]]:
        """A row that is null has a gap in every place."""
        reader = Reader(self.spec)
        for *keys, column in self._columns(batches):
            start = 0
            for values, valid in reader.stream([column]):
                if not valid.all():
                    given = values.reshape(-1, len(self.names))
                    values = np.full((len(valid), len(self.names)), np.nan, self.spec.dtype)
                    values[valid] = given
                yield [key.slice(start, len(valid)) for key in keys], values
                start += len(valid)


@dataclass
class _Merger:
    """Takes summaries that are sorted by group, and gives one for each group."""

    whole: Resolution
    each: Resolution
    recipe: Recipe | None

    def __call__(self, batches: Iterable[Any]) -> Iterator[list[Any]]:
        # The last group of a batch may go on in the next, so it waits, merged into one row.
        waiting: list[Any] = []
        for batch in batches:
            arrays = batch.columns
            if waiting:
                pairs = zip(waiting, arrays, strict=True)
                arrays = [pa.concat_arrays([old.cast(new.type), new]) for old, new in pairs]
            edges = run_edges(group_codes(arrays[:-2]))
            # The summary of all rows is sorted last, so it is never among the finished groups.
            if len(edges) > 2:
                yield self._merged(arrays, edges[:-1], self.recipe)
            waiting = self._merged([a[edges[-2] :] for a in arrays], edges[-2:] - edges[-2], None)
        if waiting:
            yield self._merged(waiting, np.array([0, 1]), self.recipe)

    def _merged(self, arrays: list[Any], edges: Array, recipe: Recipe | None) -> list[Any]:
        *keys, flags, moments, histograms = (array[: edges[-1]] for array in arrays)
        is_whole = flags[0].as_py()
        summary = Summary.unpack(packed_in(moments, histograms))
        summary = summary.merge_runs(edges, self.whole if is_whole else self.each)
        keys = [key.take(edges[:-1]) for key in keys]
        result = [*keys, *_summary_arrays(summary, is_whole=is_whole)]
        if recipe is not None:
            result += map(list_array, recipe.parameters(summary).transpose(1, 0, 2))
            result += [pa.array(summary.rows), pa.array(recipe.is_rough(summary))]
        return result
