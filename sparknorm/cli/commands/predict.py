"""`sparknorm predict`, over a table or a stream."""

import math
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame

from sparknorm.cli.commands import scalers
from sparknorm.cli.io import incremental
from sparknorm.cli.io.inputs import Features, open_given
from sparknorm.cli.io.reading import folder_text
from sparknorm.cli.io.spreading import spread, spread_tensors
from sparknorm.cli.io.streaming import write_stream
from sparknorm.cli.io.tables import read_features
from sparknorm.cli.io.writing import TableTarget, output_format, ready_for, write_output
from sparknorm.cli.job import config
from sparknorm.cli.job.session import open_session
from sparknorm.core.signature import FLOAT
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import (
    named_outputs,
    output_of_no_rows,
    output_types,
    table_columns,
)
from sparknorm.errors import ConfigError
from sparknorm.files import located
from sparknorm.ml import as_stage
from sparknorm.models.model import Model
from sparknorm.models.tasks import Arrival, Classification, FeatureExtraction, Regression, Task
from sparknorm.nn import ColumnScaler
from sparknorm.optim.fitting.settings import options_of
from sparknorm.spark.storage.partitions import UNPARTITIONED


def run(job: config.Job) -> None:
    source_path = config.required(job.input.path, "[input] path", "--input")
    target_path = config.required(job.output.path, "[output] path", "--output")
    job, path = with_saved_model(job)
    output, streaming = job.output, job.stream.checkpoint_dir is not None
    if output.incremental and (streaming or not output.partition_by):
        raise ConfigError("--incremental needs --partition-by, and does not go with --stream")
    model = open_given(job, path)
    is_scaler = isinstance(model.module, ColumnScaler)
    if job.model.inverse and not is_scaler:
        raise ConfigError("--inverse needs a scaler; fit one with --method standard")
    if located(path).is_dir() and not (is_scaler or (located(path) / "MLmodel").exists()):
        model = replace(model, task=_task_of_stage(model))
    spark = open_session(job.spark, input_path=source_path)
    target, plan = TableTarget(spark, target_path, output.overwrite), UNPARTITIONED
    if not streaming:
        target.check([source_path, path], replaces_some=output.incremental)
        if output.partition_by:
            plan = incremental.planned(spark, job, model, source_path, target.folder)
    if output.incremental and not plan.stamps:
        return
    how: dict[str, Any] = {"stream": streaming, "partitioning": plan}
    if is_scaler:
        df = scalers.scored(spark, job, path, source_path, **how)
    else:
        df = scored(
            job, model, read_features(spark, job.model, job.input, source_path, model, **how)
        )
    for name in plan.columns if plan.stamps else ():
        df = df.drop(name).withColumnRenamed(folder_text(name), name)
    if streaming:
        write_stream(df, job, target.folder)
    else:
        write_output(job, df, target, plan)


def with_saved_model(job: config.Job) -> tuple[config.Job, str]:
    """With the job file of a fit or a training, the model is the one that it saved."""
    saved = None if "model.path" in job.flagged else job.output.model
    path = config.required(saved or job.model.path, "[model] path", "--model")
    if saved:
        built: dict[str, Any] = dict.fromkeys(
            ["path", "weights", "outputs", "layers", "dtype", "treatments"]
        )
        job = replace(job, model=replace(job.model, **built))
    return job, path


def _task_of_stage(model: Model) -> Task:
    """A stage gives the usual columns, and predicts only with a raw table or a threshold."""
    is_raw = table_columns(model.module) is not None
    if isinstance(model.task, FeatureExtraction) or (model.threshold is None and not is_raw):
        return FeatureExtraction()
    options = options_of(type(model.task)).items()
    names: dict[str, Any] = {k: option.default for k, option in options if k.endswith("_col")}
    return replace(model.task, **names)


def scored(job: config.Job, model: Model, features: Features) -> DataFrame:
    """The table with the model's columns. For CSV, each value gets a column of its own."""
    gives_output = job.output.top_k or isinstance(model.task, FeatureExtraction)
    df = (_with_output if gives_output else _with_predictions)(job, model, features)
    df = df.drop("content") if features.table.format == "images" else df
    return ready_for(output_format(job.output), df)


def _transformed(job: config.Job, model: Model, task: Task, features: Features) -> DataFrame:
    stage = as_stage(replace(features.feeding(model), task=task))
    df: DataFrame = stage.setParams(engine=job.model.engine).transform(features.table.df)
    return df


def _with_predictions(job: config.Job, model: Model, features: Features) -> DataFrame:
    net, task = model.module, model.task
    if isinstance(task, Classification):
        threshold = task.threshold if job.train.threshold is None else job.train.threshold
        task = replace(task, raw_prediction_col="", label_index_col="", threshold=threshold)
    types = features.input_type(net)
    outputs, head, _ = task.decoding(net, Arrival([types]))
    values = zip(outputs, head(output_of_no_rows(net, types)), strict=True)
    widths = {output.name: math.prod(value.shape[1:]) for output, value in values}
    if isinstance(task, Regression):
        kind = "double" if widths[task.prediction_col] == 1 else "vector"
        task = replace(task, prediction_type=kind)
    df = _transformed(job, model, task, features)
    return spread_tensors(df, widths) if output_format(job.output) == "csv" else df


def _with_output(job: config.Job, model: Model, features: Features) -> DataFrame:
    output, task = job.output, model.task
    is_named = {f"output.{key}" for key in ("column", "columns", "type", "top_k")} & job.stated
    if is_named or not isinstance(task, FeatureExtraction):
        kind = None if output.columns else output.type
        task = FeatureExtraction(output.column, output.columns, kind, output.top_k)
    if task.output_cols or output_format(output) != "csv":
        return _transformed(job, model, task, features)
    types = features.input_type(model.module)
    outputs = named_outputs(output_types(trace(model.module, types), types))
    first, *others = outputs.values()
    if first.kind == FLOAT and not (others or first.varies or task.top_k):
        names = tuple(f"{task.output_col}_{i}" for i in range(math.prod(first.batch_shape[1:])))
        return _transformed(job, model, FeatureExtraction(output_cols=names), features)
    return spread(_transformed(job, model, task, features), task.output_col, task.top_k, outputs)
