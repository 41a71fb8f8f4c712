"""A report of drift as columns, and that of a table model on a frame in memory."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa

from sparknorm.arrays import Array
from sparknorm.core.module import Module
from sparknorm.nn.tables.drift import Baseline, Observed, baselines_of
from sparknorm.nn.tables.raw import columns_of
from sparknorm.summaries.drift import Drift

_MEASURES = "mean_shift deviation_ratio null_share fitted_null_share psi unseen_share"
DRIFT_SCHEMA = ("column string", "count bigint", *(f"{name} double" for name in _MEASURES.split()))
# What a verdict and a picture need besides.
BIN_SCHEMA = (
    "psi_p_value double",
    "shift_p_value double",
    "bin_edges array<double>",
    "bin_names array<string>",
    "fitted_bins array<bigint>",
    "new_bins array<bigint>",
)
BIN_COLUMNS = [field.split()[0] for field in BIN_SCHEMA]


def drift_report(
    net: Module, frame: pd.DataFrame | pa.Table, *, bins: bool = False
) -> pd.DataFrame:
    """How the rows of `frame` differ from those fitted, with a row for each column of the net."""
    baselines = baselines_of(net)
    observed: dict[str, Observed] = {}
    for name, column in zip(baselines, columns_of(frame, list(baselines)), strict=True):
        if len(column):
            observed[name] = reduce(Observed.merge, map(baselines[name].observe, column.pieces()))
    fields = [field.split() for field in (*DRIFT_SCHEMA, *BIN_SCHEMA)]
    report = pd.DataFrame(report_rows(baselines, observed), columns=[name for name, _ in fields])
    report = report.astype({name: float for name, kind in fields if kind == "double"})
    return report if bins else report.drop(columns=BIN_COLUMNS)


def report_rows(
    baselines: Mapping[str, Baseline], observed: Mapping[str, Observed]
) -> list[tuple[object, ...]]:
    """The rows of a table model's report, in Python's own types."""
    rows: list[tuple[object, ...]] = []
    for name, baseline in baselines.items():
        if name in observed:
            arrays = report_arrays(baseline.names, baseline.drift(observed[name]))
            rows += zip(*(array.to_pylist() for array in arrays), strict=True)
    return rows


def report_arrays(names: Sequence[str], drift: Drift) -> list[pa.Array]:
    """The columns of both schemas, with null for NaN. Bins that have no width are left out."""
    *measures, edges, bin_names, fitted_bins, new_bins = drift
    kept = np.ones((len(names), 0) if new_bins is None else new_bins.shape, bool)
    if edges is not None:
        kept[:, 1:-1] = edges[:, :-1] != edges[:, 1:]
    return [
        pa.array(names, pa.string()),
        *(pa.array(measure, from_pandas=True) for measure in measures),
        _lists(edges, kept[:, 1:], pa.float64()),
        _lists(None if bin_names is None else np.array(bin_names, object), kept, pa.string()),
        _lists(fitted_bins, kept, pa.int64()),
        _lists(new_bins, kept, pa.int64()),
    ]


def _lists(rows: Array | None, kept: Array, kind: pa.DataType) -> pa.Array:
    if rows is None:
        return pa.nulls(len(kept), pa.list_(kind))
    offsets = np.append(0, np.cumsum(kept.sum(axis=1))).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(rows[kept], kind))
