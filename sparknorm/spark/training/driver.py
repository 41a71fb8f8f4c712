"""The driver's side of a fit: spread the rows by content, run the job, and restart a lost one."""

import dataclasses
import json
import logging
import os
import re
import warnings
from collections.abc import Mapping
from contextlib import nullcontext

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
from sparknorm.spark.columns import Source, find
from sparknorm.spark.reader import ColumnSpec
from sparknorm.spark.shipping import remote_cause, ship
from sparknorm.spark.training import cluster, progress
from sparknorm.spark.training.worker import RESULT_SCHEMA, TrainingJob
from sparknorm.spark.transform import warn_of_large_batches
from sparknorm.spark.writer import VECTOR

_log = logging.getLogger("sparknorm")
_LOST_WORKER = re.compile(
    r"(Python worker exited unexpectedly|ExecutorLostFailure|FetchFailed)[^\n]{0,200}"
)


@dataclasses.dataclass(frozen=True)
class Resources:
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
    spark, restarts = df.sparkSession, 0
    while True:
        job = TrainingJob(
            module,
            settings,
            features.spec,
            target.spec,
            ColumnSpec(("weight",)) if weight is None else weight.spec,
            cluster.usable_workers(spark, resources.workers),
            cluster.network_of(spark, resources.timeout),
            resources.memory_budget,
            kernels.requested_engine(),
        )
        try:
            return _run(rows, job, on_progress)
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
    address = cluster.driver_address(rows.sparkSession, job.network)
    live = (
        progress.listening(job.network, address, callback)
        if callback and address
        else nullcontext()
    )
    with live as job.progress_endpoint:
        receive = ship(job)
        results = shards.mapInArrow(
            lambda batches: receive()(batches), RESULT_SCHEMA, job.workers > 1
        )
        try:
            parts = [bytes(row.content) for row in sorted(results.collect())]
        except Exception as error:
            if (cause := remote_cause(error)) is not None:
                raise cause from None
            if lost := _LOST_WORKER.search(str(error)):
                raise CommunicationError(f"a worker was lost: {lost[0].strip()}") from error
            raise
    if not parts:
        raise DataError(f"{job.features.label} has no valid rows to train on")
    history = json.loads(parts[0])
    for record in history if callback and not address else ():
        callback(record | {"total_steps": history[-1]["step"]})  # type: ignore[misc]
    module = from_bytes(b"".join(parts[1:]), "the trained model", tree.flatten(job.module).classes)
    return FitResult(module, history)


def _hashed(source: Source) -> list[Column]:
    """Spark hashes an array as it would its values, so every kind of column gives one hash."""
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
    """Executors have working folders of their own."""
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
