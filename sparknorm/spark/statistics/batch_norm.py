"""Cluster-wide batch-norm statistics: executors sum exactly, and the driver rounds once."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm import kernels
from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, DataError
from sparknorm.frames.from_pandas import to_arrow
from sparknorm.frames.reader import ColumnSpec, Reader
from sparknorm.frames.scorer import column_in_shape_errors
from sparknorm.frames.typed_readers import reader_for
from sparknorm.nn.norms import statistics
from sparknorm.spark.columns.images import ImageOptions
from sparknorm.spark.columns.inputs import Columns, sized_by_table, source_for
from sparknorm.spark.columns.sources import warn_of_large_batches
from sparknorm.spark.platform import internals
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.scoring.nets import checked_module
from sparknorm.spark.scoring.routes import ROUTE, refusal
from sparknorm.summaries.exact import ExactMoments

# The most that one pass sends to the driver at once.
DRIVER_BYTES = 128 << 20
# Narrow moments meet that by giving each task several partitions, which needs no shuffle. Wide
# ones would leave fewer tasks than this, so executors merge them first.
FEWEST_TASKS = 1024
# Of usual data: two counts, two extremes, and twelve digits of sums.
_BYTES_PER_FEATURE = 80
# Wide moments travel in slices, so that no row of Spark's is large.
SLICE_FEATURES = 1 << 14
_MERGING_TASKS = 64
# The JVM holds several copies of the layers, which have 24 bytes for each feature, while it sends
# them out, and the slices while it shuffles them.
_HEAP_BYTES_PER_FEATURE = 512
_SMALLEST_HEAP = 450 << 20  # Spark starts with no less.

_SCHEMA = "layer string, start long, moments binary"
_ARROW_SCHEMA = pa.schema({"layer": pa.string(), "start": pa.int64(), "moments": pa.binary()})

# By layer and first feature.
_Slices = dict[tuple[str, int], ExactMoments]


def fit_statistics(
    module: Module,
    df: DataFrame,
    columns: Columns,
    *,
    ddof: int = 1,
    input_shape: Sequence[int] | None = None,
    image: ImageOptions | None = None,
    handle_invalid: str = "error",
    route: str = "auto",
) -> Module:
    """A copy of `module` whose BatchNorm layers hold the mean and variance of all of `df`.

    The sums are exact, so the result has the same bits however the rows are ordered and split.
    Stacked layers take one pass for each depth, so cache a DataFrame that is costly to compute.
    Frozen layers, and those with `use_global_stats=True`, keep their statistics.

    Args:
        columns: A Vector or array column, or a list of scalar columns. For a net with several
            inputs, a dict with such for each.
        ddof: 1 gives the sample variance, as Spark's StandardScaler; 0 that of scikit-learn's.
        handle_invalid: "skip" and "keep" both leave invalid rows out of the statistics.
        route: As for `ModuleTransformer`, where "sql" means "arrow".
    """
    checks.checked("fit_statistics", "route", ROUTE, route)
    if checked_dataframe(df, "fit_statistics").isStreaming:
        raise DataError("statistics need a DataFrame with an end, not a stream")
    source = source_for(checked_module(module), df, columns, input_shape, image, handle_invalid)
    module = sized_by_table(module, df, source)
    source.probe(module)
    check_heap(df, sum(layer.num_features for layer in statistics.fitted_layers(module).values()))
    if route in ("auto", "parquet"):
        found = source.locate_in_files(df, at_any_cost=route == "parquet")
        if not isinstance(found, str):
            source = source.read_from_files(found)
        elif route == "parquet":
            raise refusal(route, found)
    warn_of_large_batches(df, source)
    scan = partial(
        _scan,
        df.select(source.column(for_pandas=route == "pandas").alias("x")),
        source.spec,
        route == "pandas",
    )
    return statistics.fit_by_depth(module, scan, ddof)


@dataclass
class _Reduction:
    """Reduces the rows of one task to the moments of the `pending` layers."""

    net: Module
    pending: list[str]
    spec: ColumnSpec
    engine: str

    def arrow(self, batches: Iterator[Any]) -> Iterator[Any]:
        return self._reduce(reader_for(self.spec), (batch.column(0) for batch in batches))

    def pandas(self, frames: Iterator[Any]) -> Iterator[Any]:
        reader = reader_for(self.spec, from_pandas=True)
        for batch in self._reduce(reader, (to_arrow(frame["x"]) for frame in frames)):
            yield batch.to_pandas()

    def _reduce(self, reader: Reader, columns: Iterable[Any]) -> Iterator[Any]:
        tiles = (tile.x for tile in reader.stream(columns) if tile.valid.any())
        with kernels.engine(self.engine), column_in_shape_errors(self.spec):
            found = statistics.observe(self.net, self.pending, tiles)
        return _batches(_sliced(found))


def _scan(
    data: DataFrame, spec: ColumnSpec, pandas: bool, net: Module, pending: list[str]
) -> statistics.LayerMoments:
    """One pass over the data. The moments are task results, so a retried task counts once."""
    receive = ship(_Reduction(net, pending, spec, kernels.requested_engine()), data.sparkSession)
    layers = statistics.fitted_layers(net)
    task_bytes = sum(_BYTES_PER_FEATURE * layers[path].num_features + 256 for path in pending)
    affordable = DRIVER_BYTES // task_bytes
    if affordable >= FEWEST_TASKS:
        data = data.coalesce(affordable)
    if pandas:
        parts = data.mapInPandas(lambda frames: receive().pandas(frames), _SCHEMA)
    else:
        parts = data.mapInArrow(lambda batches: receive().arrow(batches), _SCHEMA)
    if affordable < FEWEST_TASKS:
        parts = _merged_on_executors(parts, min(max(affordable, 1), _MERGING_TASKS))
    if not (found := _collected(parts, at_once=affordable > 1)):
        raise DataError(f"{spec.label} has no valid rows to take statistics from")
    return found


def _merged_on_executors(parts: DataFrame, copies: int) -> DataFrame:
    """At most so many rows for each slice."""
    # With no number, Spark sizes the shuffle by its bytes: a few partitions make one small task.
    share = sf.spark_partition_id() % copies
    grouped = parts.withColumn("share", share).repartition("layer", "start", "share")
    return grouped.drop("share").mapInArrow(_merge_batches, _SCHEMA)


def _collected(parts: DataFrame, *, at_once: bool = True) -> statistics.LayerMoments:
    with plain_errors():
        slices = _merged(parts.collect() if at_once else parts.toLocalIterator())
    by_layer = groupby(sorted(slices), key=itemgetter(0))
    return {layer: ExactMoments.joined([slices[key] for key in keys]) for layer, keys in by_layer}


def _merged(rows: Iterable[Sequence[Any]]) -> _Slices:
    slices: _Slices = {}
    for layer, start, packed in rows:
        moments, known = ExactMoments.unpack(bytes(packed)), slices.get((layer, start))
        slices[layer, start] = moments if known is None else known.merge(moments)
    return slices


def _merge_batches(batches: Iterable[Any]) -> Iterator[Any]:
    rows = ([cell.as_py() for cell in row] for b in batches for row in zip(*b.columns, strict=True))
    return _batches(_merged(rows).items())


def _sliced(found: statistics.LayerMoments) -> Iterator[tuple[tuple[str, int], ExactMoments]]:
    for layer, moments in found.items():
        for start in range(0, len(moments), SLICE_FEATURES):
            yield (layer, start), moments.take(slice(start, start + SLICE_FEATURES))


def _batches(slices: Iterable[tuple[tuple[str, int], ExactMoments]]) -> Iterator[Any]:
    for (layer, start), moments in slices:
        yield pa.record_batch([[layer], [start], [moments.pack()]], schema=_ARROW_SCHEMA)


def check_heap(df: DataFrame, features: int, bytes_each: int = _HEAP_BYTES_PER_FEATURE) -> None:
    """Refuse statistics so wide that they might end the session by filling the driver's JVM."""
    if (needed := features * bytes_each) <= _SMALLEST_HEAP:
        return
    given = internals.setting(df.sparkSession, "spark.driver.memory", "1g").lower()
    number, unit = re.findall(r"(\d+)\s*([kmgt]?)", given)[0]
    if needed > int(number) << 10 * (1 + "kmgt".index(unit or "m")):
        raise ConfigError(
            f"statistics of {features:,} features need more than the driver's {given} of memory; "
            f"start Spark with spark.driver.memory={math.ceil(needed / 2**30)}g or more"
        )
