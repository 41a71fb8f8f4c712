"""Statistics of a table so small that starting a Python worker would take longer than the work."""

from functools import partial

import pyarrow as pa

from sparknorm import nn
from sparknorm.cli.io.inputs import Features
from sparknorm.errors import DataError
from sparknorm.frames.reader import Reader
from sparknorm.nn.norms import statistics
from sparknorm.spark.columns.sources import Source, quoted
from sparknorm.spark.platform.remote_errors import plain_errors

_MOST_CELLS = 100_000


def is_small(features: Features) -> bool:
    """Whether the table is known to be small. Only that of a CSV file is, before it is read."""
    rows = features.table.most_rows
    return rows is not None and rows * len(features.table.features) <= _MOST_CELLS


def fit_on_driver(module: nn.Module, features: Features, ddof: int) -> nn.Module:
    """What `fit_statistics` gives, by the same reader and kernels, for columns of doubles."""
    df, names = features.table.df, features.table.features
    inputs = features.inputs
    source = Source.of(df, names, inputs.shape, inputs.image, inputs.handle_invalid)
    source.probe(module)
    with plain_errors():
        rows = df.select(*map(quoted, names)).collect()
    columns = [pa.array([row[i] for row in rows], pa.float64()) for i in range(len(names))]
    column = columns[0] if len(names) == 1 else pa.StructArray.from_arrays(columns, names)
    batches = [tile.x for tile in Reader(source.spec).stream([column]) if len(tile.x)]
    if not batches:
        raise DataError(f"{source.spec.label} has no valid rows to take statistics from")
    return statistics.fit_by_depth(module, partial(statistics.observe, batches=batches), ddof)
