"""Training on rows in memory, which are dealt to threads as Spark deals them to workers."""

import sys
from collections.abc import Sequence

import numpy as np

from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective, run_on_threads
from sparknorm.core.context import arrays_in
from sparknorm.errors import DataError, ShapeError
from sparknorm.nn.criteria.losses import check_weights
from sparknorm.optim.data.hold_out import HoldOut
from sparknorm.optim.data.inputs import training_dtype, training_inputs
from sparknorm.optim.data.row_hash import Files, row_hashes
from sparknorm.optim.data.shard import Rows, RowTypes, Shard
from sparknorm.optim.data.virtual_shards import owners, shard_count, shards_of
from sparknorm.optim.fitting.loop import Fit, ProgressCallback
from sparknorm.optim.fitting.planner import FitPlan, Trained


def train_on_threads(
    plan: FitPlan,
    rows: Rows,
    marked: Array,
    workers: int,
    on_progress: ProgressCallback | None,
    files: Sequence[Files | None] = (),
) -> Trained:
    """`marked` has the validation rows, and `files` the files of each input that was decoded."""
    settings, dtype = plan.settings, training_dtype(plan.net)
    shards = shard_count(settings.batch_size)
    workers = min(workers, shards)
    x, input_types = training_inputs(plan.net, rows.x, dtype)
    rows = rows._replace(x=x)
    _check_rows(rows, marked)
    parts = arrays_in(x)
    hashed = [
        part if file is None else file
        for part, file in zip(parts, files or [None] * len(parts), strict=True)
    ]
    hashes = row_hashes(*hashed, rows.target)
    ordered = np.lexsort((rows.weights, hashes))
    held_out = np.empty_like(marked)
    hold_out = HoldOut(settings.validation_fraction, settings.seed, plan.copies_together)
    held_out[ordered] = hold_out(hashes[ordered], marked[ordered])
    ranks = np.take(owners(workers, shards), shards_of(hashes[ordered], shards))
    types = RowTypes(dtype, input_types, rows.target.shape[1:])

    def work(collective: Collective) -> Trained:
        mine = ordered[ranks == collective.rank]
        stores = Shard(types, shards, sys.maxsize), Shard(types, shards, sys.maxsize)
        parts = mine[~held_out[mine]], mine[held_out[mine]]
        for store, chosen in zip(stores, parts, strict=True):
            store.append(rows.select(chosen), hashes[chosen])
        fit = Fit(plan.net, settings, *stores, collective, on_progress)
        return Trained(*fit.run(), fit.criterion)

    return work(ALONE) if workers == 1 else run_on_threads(workers, work)[0]


def _check_rows(rows: Rows, held_out: Array) -> None:
    inputs = arrays_in(rows.x)
    named = [("x", part) for part in inputs]
    named += [("target", rows.target), ("weights", rows.weights), ("is_validation", held_out)]
    for name, array in named:
        if array.shape[:1] != (len(inputs[0]),):
            raise ShapeError(f"{name} has shape {array.shape}, but there are {len(inputs[0])} rows")
        numbers = array if array.dtype == object else [array]
        if not all(isinstance(part, str | bytes) or np.isfinite(part).all() for part in numbers):
            raise DataError(f"{name} holds NaN or infinity")
    if held_out.ndim != 1:
        raise ShapeError(f"is_validation has shape {held_out.shape}; give one flag for each row")
    check_weights(rows.weights)
    if (rows.weights < 0).any():
        raise DataError("weights must not be negative")
