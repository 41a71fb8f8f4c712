"""The driver's side of a fit: spread the rows by content, run the job, and restart a lost one."""

import dataclasses
import json
import logging
import os
import warnings
from collections.abc import Mapping
from contextlib import closing

import numpy as np
from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm import kernels
from sparknorm.core import tree
from sparknorm.core.module import Module, from_bytes
from sparknorm.errors import (
    CommunicationError,
    ConfigError,
    DataError,
    SchemaError,
    SparknormWarning,
)
from sparknorm.optim.loop import FitResult, ProgressCallback
from sparknorm.optim.order import BUCKET_SHIFT
from sparknorm.optim.settings import FitSettings
from sparknorm.spark.columns import Source, find, warn_of_large_batches
from sparknorm.spark.reader import ColumnSpec
from sparknorm.spark.shipping import ship
from sparknorm.spark.training import cluster, progress
from sparknorm.spark.training.background import in_background
from sparknorm.spark.training.failures import BarrierRefusedError, explained
from sparknorm.spark.training.worker import RESULT_SCHEMA, TrainingJob
from sparknorm.spark.writer import VECTOR

_log = logging.getLogger("sparknorm")


@dataclasses.dataclass(frozen=True)
class Resources:
    """What a fit may use. None of it changes the model."""

    workers: int
    memory_budget: int
    timeout: float
    max_restarts: int


def train(
    df: DataFrame,
    module: Module,
    settings: FitSettings,
    features: Source,
    target: Source,
    weight: Source | None,
    validation: str | None,
    resources: Resources,
    on_progress: ProgressCallback | None,
) -> FitResult:
    """Train a copy of `module` on `df`. `validation` names the column that marks held-out rows."""
    if df.isStreaming:
        raise DataError("training needs a DataFrame with an end, not a stream")
    if (empty := features.probe(module)) is not None and target.row_shape is not None:
        settings.criterion.check_targets(empty, np.empty((0, *target.row_shape)))
    if weight is not None and not weight.is_scalar:
        raise SchemaError(f"{weight.spec.label} must hold one number a row, as a weight")
    warn_of_large_batches(df, features)
    rows = df.select(
        features.column().alias("x"),
        target.column().alias("target"),
        (sf.lit(1.0) if weight is None else weight.column()).alias("weight"),
        _indicator(df, validation).alias("validation"),
        sf.xxhash64(*_hashed(features), *_hashed(target)).alias("hash"),
    )
    settings = _with_absolute_folder(settings)
    spark, workers, restarts = df.sparkSession, resources.workers, 0
    while True:
        job = TrainingJob(
            module,
            settings,
            features.spec,
            target.spec,
            ColumnSpec(("weight",)) if weight is None else weight.spec,
            cluster.usable_workers(spark, workers),
            cluster.network_of(spark, resources.timeout),
            resources.memory_budget,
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


def _run(rows: DataFrame, job: TrainingJob, on_progress: ProgressCallback | None) -> FitResult:
    # Sorting by content as well keeps two rows with one hash in the same order everywhere.
    shards = rows.repartition(job.workers, sf.shiftright("hash", BUCKET_SHIFT))
    shards = shards.sortWithinPartitions("hash", "weight", "target", "x")
    callback = on_progress or (_log_progress if _log.isEnabledFor(logging.INFO) else None)
    spark = rows.sparkSession
    address = cluster.driver_address(spark, job.network)
    with closing(progress.Listener(job.network, address, callback)) as listener:
        job.progress_endpoint = listener.endpoint
        receive = ship(job)
        results = shards.mapInArrow(
            lambda batches: receive()(batches), RESULT_SCHEMA, job.workers > 1
        )
        with in_background(spark, results.collect) as outcome:
            listener.relay_until(outcome)
    try:
        parts = [bytes(row.content) for row in sorted(outcome.result())]
    except Exception as error:
        if (cause := explained(error, job.workers)) is None:
            raise
        raise cause from cause.__cause__
    if not parts:
        raise DataError(f"{job.features.label} has no valid rows to train on")
    history = json.loads(parts[0])
    listener.catch_up(history)
    module = from_bytes(b"".join(parts[1:]), "the trained model", tree.flatten(job.module).classes)
    return FitResult(module, history)


def _hashed(source: Source) -> list[Column]:
    """The columns to hash. Vectors, arrays and scalars of the same values give the same hash."""
    if source.output_kind != VECTOR:
        return source.converted()
    vector = source.columns[0]
    dtype = "float32" if source.spec.dtype is np.float32 else "float64"
    return [sf.when(vector.isNotNull(), vector_to_array(vector, dtype))]


def _indicator(df: DataFrame, name: str | None) -> Column:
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
    if settings.checkpoint_dir is None:
        return settings
    folder = settings.checkpoint_dir.removeprefix("file://")
    if "://" in folder:
        raise ConfigError(
            f"checkpointDir must be a folder that every executor mounts, not {folder}"
        )
    return dataclasses.replace(settings, checkpoint_dir=os.path.abspath(folder))  # noqa: PTH100


def _log_progress(record: Mapping[str, float]) -> None:
    _log.info(
        "epoch %(epoch)d, step %(step)d of %(total_steps)d: "
        "loss %(loss).4f, %(rows_per_second).0f rows/s",
        record,
    )
