"""The driver's side of a fit: spread the rows by content, run the job, and restart a lost one."""

import dataclasses
import json
import os
import warnings
from contextlib import closing
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm import kernels
from sparknorm.core import tree
from sparknorm.core.model_file import from_bytes
from sparknorm.errors import (
    CommunicationError,
    ConfigError,
    DataError,
    SchemaError,
    SparknormWarning,
    TrainingError,
)
from sparknorm.files import is_remote, located
from sparknorm.nn import Criterion
from sparknorm.optim.checkpoint import FILE_NAME, CheckpointFolder
from sparknorm.optim.inputs import trial_net
from sparknorm.optim.loop import FitResult, ProgressCallback
from sparknorm.optim.settings import FitSettings, Resources
from sparknorm.optim.virtual_shards import shard_count
from sparknorm.spark.columns import Source, find, warn_of_large_batches
from sparknorm.spark.reader import ColumnSpec
from sparknorm.spark.shipping import ship
from sparknorm.spark.storage import path_in
from sparknorm.spark.training import cluster, placement
from sparknorm.spark.training.background import in_background
from sparknorm.spark.training.driver_link import Listener
from sparknorm.spark.training.failures import BarrierRefusedError, explained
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
    if df.isStreaming:
        raise DataError("training needs a DataFrame with an end, not a stream")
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
    spark, workers, restarts = df.sparkSession, _useful_workers(resources, settings), 0
    while True:
        job = TrainingJob(
            task._replace(settings=settings),
            features.spec,
            target.spec,
            ColumnSpec(("weight",)) if weight is None else weight.spec,
            cluster.usable_workers(spark, workers),
            cluster.network_of(spark, resources.timeout),
            int(resources.memory_budget_mb * 2**20),
            kernels.requested_engine(),
        )
        try:
            return _run(rows, job, on_progress)
        except BarrierRefusedError as refusal:
            if workers == 1:
                raise
            message = f"numWorkers is {workers}, but: {refusal}; training the same model on 1"
            warnings.warn(message, SparknormWarning, stacklevel=2)
            workers = 1
        except CommunicationError as error:
            if settings.checkpoint_dir is None or restarts == resources.max_restarts:
                raise
            restarts += 1
            warnings.warn(
                f"resuming from the checkpoint after: {error}", SparknormWarning, stacklevel=2
            )


def _useful_workers(resources: Resources, settings: FitSettings) -> int:
    shards = shard_count(settings.batch_size)
    if resources.num_workers > shards:
        warnings.warn(
            f"numWorkers is {resources.num_workers}, but a batch of {settings.batch_size} rows "
            f"splits {shards} ways; training the same model on {shards}",
            SparknormWarning,
            stacklevel=2,
        )
    return min(resources.num_workers, shards)


def _run(
    rows: DataFrame, job: TrainingJob, on_progress: ProgressCallback | None
) -> tuple[FitResult, Criterion]:
    shards = placement.by_owner(rows, job.workers, shard_count(job.task.settings.batch_size))
    spark = rows.sparkSession
    address = cluster.driver_address(spark, job.network)
    checkpoints = _kept_by_driver(spark, job.task.settings.checkpoint_dir, address)
    with closing(Listener(job.network, address, on_progress, checkpoints)) as listener:
        job.driver = listener.address
        receive = ship(job, spark)
        results = shards.mapInArrow(
            lambda batches: receive()(batches), RESULT_SCHEMA, job.workers > 1
        )
        with in_background(spark, results.collect) as outcome:
            listener.serve_until(outcome)
    try:
        parts = [bytes(row.content) for row in sorted(outcome.result())]
    except Exception as error:
        if (cause := explained(error, job.workers)) is None:
            raise
        raise cause from cause.__cause__
    if not parts:
        raise DataError(f"{job.features.label} has no valid rows to train on")
    history, criterion = json.loads(parts[0])
    listener.catch_up(history)
    classes = tree.flatten(job.task.module).classes
    module = from_bytes(b"".join(parts[1:]) or listener.model, "the trained model", classes)
    chosen = Criterion.parse(criterion) if criterion else job.task.settings.criterion
    return FitResult(module, history), chosen


def validation_marks(df: DataFrame, name: str | None) -> Column:
    if name is None:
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


def _kept_by_driver(
    spark: SparkSession, folder: str | None, address: str | None
) -> CheckpointFolder | None:
    """The checkpoint folder if it is a URI. Python workers have no way into Hadoop."""
    if folder is None or not is_remote(folder):
        return None
    path = path_in(spark, folder)
    if address is None:
        raise ConfigError(
            f"checkpoints in {folder} pass through the driver, which workers cannot reach under "
            "Spark Connect or behind a port mapping; give a folder that every executor mounts"
        )
    try:
        (path / FILE_NAME).try_writing()
    except OSError as error:
        raise TrainingError(f"cannot use {folder}: {error.strerror}") from error
    return CheckpointFolder(path)
