"""The driver's side of a fit: spread the rows by content, run the job, and restart a lost one."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm import kernels
from sparknorm.core import tree
from sparknorm.core.model_file import from_bytes
from sparknorm.errors import (
    CommunicationError,
    DataError,
    SchemaError,
    SparknormWarning,
)
from sparknorm.files import is_remote, located
from sparknorm.frames.reader import ColumnSpec
from sparknorm.nn import Criterion
from sparknorm.optim.data.inputs import trial_net
from sparknorm.optim.data.virtual_shards import shard_count
from sparknorm.optim.fitting.loop import FitResult, ProgressCallback
from sparknorm.optim.fitting.settings import FitSettings, Resources
from sparknorm.spark.columns.sources import Source, find, warn_of_large_batches
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.training import checkpoint_place, cluster, placement
from sparknorm.spark.training.driver_link import Listener
from sparknorm.spark.training.failures import BarrierRefusedError
from sparknorm.spark.training.launch import run_together
from sparknorm.spark.training.meeting import Network
from sparknorm.spark.training.roll_call import TooFewWorkersError
from sparknorm.spark.training.worker import RESULT_SCHEMA, FitTask, TrainingJob


class FitColumns(NamedTuple):
    """Where a fit finds its rows. `validation` names the column that marks those held out."""

    features: Source
    target: Source
    weight: Source | None
    validation: str | None


def train(
    df: DataFrame,
    task: FitTask,
    columns: FitColumns,
    resources: Resources,
    on_progress: ProgressCallback | None,
) -> tuple[FitResult, Criterion]:
    """Train a copy of the task's module on `df`. Also returns the criterion that was used."""
    features, target, weight, validation = columns
    trial = trial_net(task.module, features.input_types)
    empty = None if trial is None else features.probe(trial)
    if empty is not None and target.row_shape is not None:
        task.settings.criterion.check_targets(empty, np.empty((0, *target.row_shape)))
    if weight is not None and not weight.is_scalar:
        raise SchemaError(f"{weight.spec.label} must hold one number a row, as a weight")
    warn_of_large_batches(df, features)
    rows = df.select(
        features.column().alias("x"),
        target.column().alias("target"),
        (sf.lit(1.0) if weight is None else weight.column()).alias("weight"),
        validation_marks(df, validation).alias("validation"),
        placement.row_hash(features, target).alias("hash"),
    )
    settings = _with_absolute_folder(task.settings)
    spark, restarts = df.sparkSession, 0
    shards = shard_count(settings.batch_size)
    # The most workers that can be of use, and why.
    limit = shards, f"a batch of {settings.batch_size} rows splits {shards} ways"
    at_barrier = not cluster.allocates_dynamically(spark)
    while True:
        network = cluster.network_of(spark, resources.timeout)
        wanted = min(resources.num_workers, limit[0])
        workers, reason = cluster.most_workers(spark, wanted, at_barrier)
        if workers < resources.num_workers:
            _warn(
                f"numWorkers is {resources.num_workers}, but "
                f"{reason if workers < wanted else limit[1]}; training the same model on {workers}"
            )
        job = TrainingJob(
            task._replace(settings=settings),
            features.spec,
            target.spec,
            ColumnSpec(("weight",)) if weight is None else weight.spec,
            workers,
            network,
            int(resources.memory_budget_mb * 2**20),
            kernels.requested_engine(),
        )
        try:
            return _run(rows, job, None if at_barrier else resources.worker_wait, on_progress)
        except BarrierRefusedError:
            if not at_barrier:
                raise
            at_barrier = False
        except TooFewWorkersError as shortage:
            limit = shortage.workers, str(shortage)
        except CommunicationError as error:
            # Where executors come and go, losing one is routine, and worth even a new start.
            resumes = settings.checkpoint_dir is not None
            if restarts == resources.max_restarts or (at_barrier and not resumes):
                raise
            restarts += 1
            _warn(
                f"resuming from the checkpoint after: {error}"
                if resumes
                else f"starting again, as there is no checkpointDir, after: {error}"
            )


def _warn(message: str) -> None:
    warnings.warn(message, SparknormWarning, stacklevel=3)


def _run(
    rows: DataFrame,
    job: TrainingJob,
    worker_wait: float | None,
    on_progress: ProgressCallback | None,
) -> tuple[FitResult, Criterion]:
    placed = placement.by_owner(rows, job.workers, shard_count(job.task.settings.batch_size))
    spark = rows.sparkSession
    folder = job.task.settings.checkpoint_dir
    checkpoints = checkpoint_place.on_driver(spark, folder, job.network)
    is_plain = checkpoints and folder and not is_remote(folder)
    part = str(checkpoint_place.existing_part(folder)) if folder and is_plain else None

    def action_for(network: Network, barrier: bool) -> Callable[[], list[Row]]:
        receive = ship(dataclasses.replace(job, network=network, driver=listener.contact), spark)
        return placed.mapInArrow(lambda batches: receive()(batches), RESULT_SCHEMA, barrier).collect

    with closing(Listener(job.network, on_progress, checkpoints, part)) as listener:
        results = run_together(
            spark, job.network, job.workers, worker_wait, action_for, listener.serve_until
        )
    parts = [bytes(row.content) for row in sorted(results)]
    if not parts:
        raise DataError(f"{job.features.label} has no valid rows to train on")
    history, criterion, alerts = json.loads(parts[0])
    for alert in alerts:
        _warn(alert)
    listener.catch_up(history)
    classes = tree.flatten(job.task.module).classes
    module = from_bytes(b"".join(parts[1:]) or listener.model, "the trained model", classes)
    chosen = Criterion.parse(criterion) if criterion else job.task.settings.criterion
    return FitResult(module, history), chosen


def validation_marks(df: DataFrame, name: str | None) -> Column:
    """True for the rows that the column `name`, if there is one, holds out."""
    if not name:
        return sf.lit(False)
    column, kind = find(df, name)
    if not isinstance(kind, st.BooleanType):
        raise SchemaError(
            f"column {name!r} marks validation rows, so it must be boolean, "
            f"not {kind.simpleString()}"
        )
    return sf.coalesce(column, sf.lit(False))


def _with_absolute_folder(settings: FitSettings) -> FitSettings:
    """Make the checkpoint's folder absolute, as executors have working folders of their own."""
    if (folder := settings.checkpoint_dir) is None or is_remote(folder):
        return settings
    return dataclasses.replace(settings, checkpoint_dir=os.path.abspath(str(located(folder))))  # noqa: PTH100
