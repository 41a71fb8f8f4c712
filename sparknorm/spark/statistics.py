"""Cluster-wide batch-norm statistics: executors reduce, and the driver merges in a fixed order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from sparknorm import kernels
from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import DataError
from sparknorm.moments import Moments, merge_in_order
from sparknorm.nn import statistics
from sparknorm.spark.columns import warn_of_large_batches
from sparknorm.spark.images import ImageOptions
from sparknorm.spark.inputs import Columns, sized_by_table, source_for
from sparknorm.spark.nets import checked_module
from sparknorm.spark.pandas_bridge import to_arrow
from sparknorm.spark.reader import ColumnSpec, Reader
from sparknorm.spark.remote_errors import plain_errors
from sparknorm.spark.routes import ROUTE, refusal
from sparknorm.spark.scoring import column_in_shape_errors
from sparknorm.spark.session import checked_dataframe
from sparknorm.spark.shipping import ship
from sparknorm.spark.typed_readers import reader_for

# The most that one pass sends to the driver.
DRIVER_BYTES = 128 << 20
# Narrow moments meet that by giving each task several partitions, which needs no shuffle. Wide
# ones would leave fewer tasks than this, so executors merge them in groups instead.
FEWEST_TASKS = 4096
_MOST_GROUPS = 64

_SCHEMA = "layer string, part int, moments binary"
_ARROW_SCHEMA = pa.schema({"layer": pa.string(), "part": pa.int32(), "moments": pa.binary()})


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
        yield self._reduce(reader_for(self.spec), (batch.column(0) for batch in batches))

    def pandas(self, frames: Iterator[Any]) -> Iterator[Any]:
        reader = reader_for(self.spec, from_pandas=True)
        yield self._reduce(reader, (to_arrow(frame["x"]) for frame in frames)).to_pandas()

    def _reduce(self, reader: Reader, columns: Iterable[Any]) -> Any:
        tiles = (tile.x for tile in reader.stream(columns) if tile.valid.any())
        with kernels.engine(self.engine), column_in_shape_errors(self.spec):
            found = statistics.observe(self.net, self.pending, tiles)
        task = TaskContext.get()
        part = task.partitionId() if task else 0
        return _batch([(layer, part, moments) for layer, moments in found.items()])


def _scan(
    data: DataFrame, spec: ColumnSpec, pandas: bool, net: Module, pending: list[str]
) -> statistics.LayerMoments:
    """One pass over the data. The moments are task results, so a retried task counts once."""
    receive = ship(_Reduction(net, pending, spec, kernels.requested_engine()))
    layers = statistics.fitted_layers(net)
    affordable = DRIVER_BYTES // sum(24 * layers[path].num_features + 256 for path in pending)
    if affordable >= FEWEST_TASKS:
        data = data.coalesce(affordable)
    if pandas:
        parts = data.mapInPandas(lambda frames: receive().pandas(frames), _SCHEMA)
    else:
        parts = data.mapInArrow(lambda batches: receive().arrow(batches), _SCHEMA)
    if affordable < FEWEST_TASKS:
        parts = _merged_in_groups(parts, min(max(affordable, 1), _MOST_GROUPS))
    if not (found := _collected(parts)):
        raise DataError(f"{spec.label} has no valid rows to take statistics from")
    return found


def _merged_in_groups(parts: DataFrame, most: int) -> DataFrame:
    # With no number, Spark sizes the shuffle by its bytes: a few partitions make one small group.
    grouped = parts.repartition("part").coalesce(most).sortWithinPartitions("layer", "part")
    return grouped.mapInArrow(_merge_group, _SCHEMA)


def _collected(parts: DataFrame) -> statistics.LayerMoments:
    with plain_errors():
        rows = sorted(parts.collect(), key=lambda row: (row.layer, row.part))
    return {layer: moments for layer, _, moments in _merged(map(tuple, rows))}


def _merged(rows: Iterable[tuple[Any, ...]]) -> Iterator[tuple[str, int, Moments]]:
    """For rows sorted by layer and part: each layer, its first part and its merged moments."""
    for layer, group in groupby(rows, key=lambda row: row[0]):
        members = iter(group)
        _, part, first = next(members)
        serialized = chain([first], (row[2] for row in members))
        yield layer, part, merge_in_order(Moments.unpack(np.frombuffer(p)) for p in serialized)


def _merge_group(batches: Iterable[Any]) -> Iterator[Any]:
    rows = (
        tuple(cell.as_py() for cell in row) for b in batches for row in zip(*b.columns, strict=True)
    )
    yield _batch(list(_merged(rows)))


def _batch(rows: Sequence[tuple[str, int, Moments]]) -> Any:
    records = [{"layer": k, "part": part, "moments": m.pack().tobytes()} for k, part, m in rows]
    return pa.RecordBatch.from_pylist(records, _ARROW_SCHEMA)
