"""Fitting on plain arrays."""

import os
import sys

import numpy as np
from numpy.typing import ArrayLike

from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective, run_on_threads
from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import DataError, ShapeError
from sparknorm.files import PathLike
from sparknorm.nn.criteria import Criterion
from sparknorm.optim.loop import Fit, FitResult, ProgressCallback
from sparknorm.optim.optimizers import Optimizer
from sparknorm.optim.order import buckets_of, row_hashes
from sparknorm.optim.settings import FitSettings
from sparknorm.optim.shard import Rows, RowShapes, Shard
from sparknorm.optim.trainer import training_dtype


def fit(
    module: Module,
    x: ArrayLike,
    target: ArrayLike,
    *,
    optimizer: Optimizer,
    criterion: Criterion,
    weights: ArrayLike | None = None,
    is_validation: ArrayLike | None = None,
    batch_size: int = 128,
    max_epochs: int = 10,
    max_steps: int | None = None,
    seed: int = 0,
    precise_statistics: bool = False,
    patience: int | None = None,
    checkpoint_dir: PathLike | None = None,
    checkpoint_interval: int | None = None,
    num_workers: int = 1,
    on_progress: ProgressCallback | None = None,
) -> FitResult:
    """Train a copy of `module` without Spark, to the weights that `NNClassifier` would reach.

    The arguments are those of `sparknorm.ml.NNClassifier`. Workers are threads, which serve to
    test a layer's synchronization rather than for speed.
    """
    settings = FitSettings(
        optimizer,
        criterion,
        batch_size,
        max_epochs,
        max_steps,
        seed,
        precise_statistics,
        patience,
        None if checkpoint_dir is None else os.fspath(checkpoint_dir),
        checkpoint_interval,
    )
    num_workers = checks.checked("fit", "num_workers", checks.integer(1), num_workers)
    x = np.asarray(x, training_dtype(module))
    rows = Rows(
        x,
        np.asarray(target, np.float64),
        np.ones(len(x)) if weights is None else np.asarray(weights, np.float64),
    )
    held_out = np.zeros(len(x), bool) if is_validation is None else np.asarray(is_validation, bool)
    _check_rows(rows, held_out)
    settings.criterion.check_targets(module.predict(x[:0]), rows.target)
    hashes = row_hashes(rows.x, rows.target)
    ordered = np.lexsort((rows.weights, hashes))
    shapes = RowShapes(x.dtype, x.shape[1:], rows.target.shape[1:])

    def work(collective: Collective) -> FitResult:
        mine = ordered[buckets_of(hashes[ordered]) % collective.size == collective.rank]
        shards = Shard(shapes, sys.maxsize), Shard(shapes, sys.maxsize)
        for shard, chosen in zip(
            shards, (mine[~held_out[mine]], mine[held_out[mine]]), strict=True
        ):
            shard.append(Rows(*(array[chosen] for array in rows)), hashes[chosen])
        return Fit(module, settings, *shards, collective, on_progress).run()

    return work(ALONE) if num_workers == 1 else run_on_threads(num_workers, work)[0]


def _check_rows(rows: Rows, held_out: Array) -> None:
    for name, array in {**rows._asdict(), "is_validation": held_out}.items():
        if array.shape[:1] != (len(rows.x),):
            raise ShapeError(f"{name} has shape {array.shape}, but there are {len(rows.x)} rows")
        if not np.isfinite(array).all():
            raise DataError(f"{name} holds NaN or infinity")
    if (rows.weights < 0).any():
        raise DataError("weights must not be negative")
