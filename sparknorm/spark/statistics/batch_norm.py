"""Cluster-wide batch-norm statistics: executors sum exactly, and the driver rounds once."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from pyspark.sql import DataFrame

from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import DataError
from sparknorm.frames.inputs import Columns, Inputs
from sparknorm.frames.nets import checked_module
from sparknorm.frames.reader import ColumnSpec
from sparknorm.frames.scorer import column_in_shape_errors
from sparknorm.frames.typed_readers import reader_for
from sparknorm.nn.norms import statistics
from sparknorm.spark.columns.images import ImageOptions
from sparknorm.spark.columns.inputs import sized_by_table, source_for
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.scoring.routes import ROUTE, Batches, RoutedRows, choose_rows
from sparknorm.spark.statistics.aggregation import Codec, aggregate, check_heap
from sparknorm.summaries.exact import ExactMoments

# Of usual data: two counts, two extremes, and twelve digits of sums.
_BYTES_PER_FEATURE = 80
# Wide moments travel in slices, so that no row of Spark's is large.
SLICE_FEATURES = 1 << 14
# The JVM holds several copies of the layers, which have 24 bytes for each feature, while it sends
# them out, and the slices while it shuffles them.
_HEAP_BYTES_PER_FEATURE = 512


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
        route: As for `ModuleTransformer`, where "sql" and "pandas" mean "arrow".
    """
    checks.checked("fit_statistics", "route", ROUTE, route)
    if checked_dataframe(df, "fit_statistics").isStreaming:
        raise DataError("statistics need a DataFrame with an end, not a stream")
    inputs = Inputs(
        columns, None if input_shape is None else tuple(input_shape), image, handle_invalid
    )
    source = source_for(checked_module(module), df, inputs)
    module = sized_by_table(module, df, source)
    source.probe(module)
    features = sum(layer.num_features for layer in statistics.fitted_layers(module).values())
    check_heap(df, features, _HEAP_BYTES_PER_FEATURE)
    return statistics.fit_by_depth(module, partial(_scan, *choose_rows(df, source, route)), ddof)


def _scan(
    rows: RoutedRows, spec: ColumnSpec, net: Module, pending: list[str]
) -> statistics.LayerMoments:
    """The moments of the inputs of the `pending` layers, from one pass."""
    layers = statistics.fitted_layers(net)
    slices = aggregate(
        rows,
        partial(_sliced_moments, spec, net, pending),
        Codec(ExactMoments.pack, ExactMoments.unpack),
        sum(_BYTES_PER_FEATURE * layers[path].num_features + 256 for path in pending),
    )
    if not slices:
        raise DataError(f"{spec.label} has no valid rows to take statistics from")
    by_layer = groupby(sorted(slices), key=lambda name: name.rpartition(":")[0])
    return {path: ExactMoments.joined([slices[n] for n in names]) for path, names in by_layer}


def _sliced_moments(
    spec: ColumnSpec, net: Module, pending: list[str], batches: Batches
) -> Iterator[tuple[str, ExactMoments]]:
    tiles = reader_for(spec).stream(column for (column,) in batches)
    with column_in_shape_errors(spec):
        found = statistics.observe(net, pending, (tile.x for tile in tiles if tile.valid.any()))
    for path, moments in found.items():
        for start in range(0, len(moments), SLICE_FEATURES):
            yield f"{path}:{start:012}", moments.take(slice(start, start + SLICE_FEATURES))
