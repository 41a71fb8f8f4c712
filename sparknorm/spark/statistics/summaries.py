"""One pass over a table that summarizes its columns, for all rows and for each group.

Tasks summarize the rows that they have before anything is shuffled. So a group sends a few rows
from each task however large it is, and no task gets more than its share.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm.arrays import Array
from sparknorm.errors import DataError
from sparknorm.frames.reader import ColumnSpec, Reader
from sparknorm.nn.norms.column_scaler import ColumnScaler
from sparknorm.spark.columns.groups import (
    as_stored,
    group_codes,
    key_columns,
    key_names,
    key_schema,
    run_edges,
)
from sparknorm.spark.columns.sources import Source
from sparknorm.spark.scoring.routes import Batches, RoutedRows, choose_rows
from sparknorm.spark.statistics.aggregation import Codec, Job, aggregate, on_workers
from sparknorm.summaries.histograms import FINE, Resolution
from sparknorm.summaries.summary import Packed, Recipe, Summary

# A task sorts this many values by group at a time. More would send fewer rows for each group.
CHUNK_VALUES = 1 << 24
# It summarizes this many at a time, which bounds the memory where every row is its own group.
SLAB_VALUES = 1 << 19

# After the keys. The summary of all rows has null keys, as the group of nulls has.
SUMMARY_SCHEMA = ("is_whole boolean", "moments binary", "histograms binary")
PARAMETER_SCHEMA = (*(f"{n} array<double>" for n in ("center", "scale", "fill")), "size bigint")


class ScalerRows(NamedTuple):
    """The keys and then the values of a scaler's rows, and the spec by which to read the values."""

    rows: RoutedRows
    spec: ColumnSpec


def rows_of(df: DataFrame, source: Source, scaler: ColumnScaler, route: str) -> ScalerRows:
    """The quickest way to the scaler's columns of `df` that `route` allows."""
    source = replace(source, spec=replace(source.spec, shape=(scaler.width,)))
    keys = key_columns(df, scaler.group_columns, scaler.key_kinds)
    return ScalerRows(*choose_rows(df, source, route, keys))


def whole_summary(
    given: ScalerRows, scaler: ColumnScaler, resolution: Resolution
) -> Summary | None:
    """That of all rows of a scaler without groups, or None if there are none."""
    job = _Summarizer(given.spec, (), scaler.value_names, resolution, resolution)
    codec = Codec(_as_bytes, _from_bytes, partial(Summary.merged, resolution=resolution))
    task_bytes = scaler.width * usual_bytes(resolution)
    return aggregate(given.rows, job.as_part, codec, task_bytes).get("whole")


def usual_bytes(resolution: Resolution) -> int:
    """The size of the summary of one column of a large table."""
    return 100_000 if resolution == FINE else 1500


def summarized(
    given: ScalerRows, scaler: ColumnScaler, whole: Resolution | None, each: Resolution
) -> DataFrame:
    """Summaries of parts of the rows: of all unless `whole` is None, and of `each` group."""
    job = _Summarizer(given.spec, scaler.key_kinds, scaler.value_names, whole, each)
    schema = [*key_schema(scaler.key_kinds), *SUMMARY_SCHEMA]
    return on_workers(given.rows.df, partial(job.as_table, given.rows.read), schema)


def merged(
    parts: DataFrame, scaler: ColumnScaler, whole: Resolution, each: Resolution, *, to_fit: bool
) -> DataFrame:
    """One row for each group of `parts`. With `to_fit`, it has the group's parameters too."""
    keys = ["is_whole", *key_names(scaler.key_kinds)]
    schema = [*key_schema(scaler.key_kinds), *SUMMARY_SCHEMA, *(PARAMETER_SCHEMA if to_fit else ())]
    job = _Merger(whole, each, scaler.recipe if to_fit else None, scaler.value_names)
    return on_workers(parts.repartition(*keys).sortWithinPartitions(*keys), job, schema)


def packed_in(moments: pa.Array, histograms: pa.Array) -> list[Packed]:
    """The summaries in two Arrow columns."""
    return list(map(Packed, moments.to_pylist(), histograms.to_pylist()))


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


def _as_bytes(summary: Summary) -> bytes:
    ((moments, histograms),) = summary.pack()
    return len(moments).to_bytes(8, "little") + moments + histograms


def _from_bytes(content: bytes) -> Summary:
    end = 8 + int.from_bytes(content[:8], "little")
    return Summary.unpack([Packed(content[8:end], content[end:])])


def _list_array(rows: Array) -> pa.Array:
    """The rows of a matrix, with null for NaN."""
    offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(rows.reshape(-1), from_pandas=True))


def _summary_arrays(summary: Summary, *, is_whole: bool) -> list[pa.Array]:
    samples = summary.pack()
    flags = pa.array(np.full(len(samples), is_whole))
    return [flags, *(pa.array(part, pa.binary()) for part in zip(*samples, strict=True))]


@dataclass
class _Summarizer:
    """Takes batches of keys and values, and gives summaries."""

    spec: ColumnSpec
    key_kinds: tuple[str, ...]
    names: list[str]
    whole: Resolution | None
    each: Resolution

    def as_part(self, batches: Batches) -> Iterator[tuple[str, Summary]]:
        seen: list[Summary] = []
        for _, x in self._chunks(batches):
            seen = self._with_rows(seen, x, self.each)
        if seen:
            yield "whole", Summary.merged(seen, self.each)

    def as_table(self, read: Job, batches: Batches) -> Batches:
        seen: list[Summary] = []
        for keys, x in self._chunks(read(batches)):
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

    def _by_group(self, keys: list[pa.Array], x: Array) -> Batches:
        codes = group_codes(keys)
        # NumPy sorts integers of up to 16 bits by radix, which is several times as fast.
        order = np.argsort(codes.astype(np.min_scalar_type(codes.max())), kind="stable")
        for rows in self._slabs(len(x)):
            edges = run_edges(codes[order[rows]])
            summary = self._checked(Summary.of(x.take(order[rows], axis=0), self.each, edges))
            firsts = order[rows][edges[:-1]]
            yield [*(key.take(firsts) for key in keys), *_summary_arrays(summary, is_whole=False)]

    def _chunks(self, batches: Batches) -> Iterator[tuple[list[pa.Array], Array]]:
        """Keys and values of many rows. The values are overwritten by those of the next chunk."""
        x, filled, keys = None, 0, list[list[pa.Array]]()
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

    def _tiles(self, batches: Batches) -> Iterator[tuple[list[pa.Array], Array]]:
        """A row that is null has a gap in every place."""
        reader = Reader(self.spec)
        for *keys, column in batches:
            keys = list(map(as_stored, keys, self.key_kinds))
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
    names: list[str]

    def __call__(self, batches: Batches) -> Batches:
        # The last group of a batch may go on in the next, so it waits, merged into one row.
        waiting: list[pa.Array] = []
        for arrays in batches:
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

    def _merged(
        self, arrays: list[pa.Array], edges: Array, recipe: Recipe | None
    ) -> list[pa.Array]:
        *keys, flags, moments, histograms = (array[: edges[-1]] for array in arrays)
        is_whole = flags[0].as_py()
        summary = Summary.unpack(packed_in(moments, histograms))
        summary = summary.merge_runs(edges, self.whole if is_whole else self.each)
        keys = [key.take(edges[:-1]) for key in keys]
        result = [*keys, *_summary_arrays(summary, is_whole=is_whole)]
        if recipe is not None:
            recipe.check_quartiles(summary, self.names)
            result += map(_list_array, recipe.parameters(summary).transpose(1, 0, 2))
            result.append(pa.array(summary.rows))
        return result
