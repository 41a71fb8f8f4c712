"""`sparknorm predict`, over a table or a stream."""

import dataclasses
import math
from typing import Any

from pyspark.sql import DataFrame

from sparknorm.cli.commands import scalers
from sparknorm.cli.io.inputs import Features, open_given, remembered
from sparknorm.cli.io.spreading import spread
from sparknorm.cli.io.streaming import write_stream
from sparknorm.cli.io.tables import read_features
from sparknorm.cli.io.writing import (
    TableTarget,
    output_format,
    ready_for,
    spread_vector,
    write_output,
)
from sparknorm.cli.job import config
from sparknorm.cli.job.session import open_session
from sparknorm.core import checks
from sparknorm.core.signature import FLOAT
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import named_outputs, output_of_no_rows, output_types
from sparknorm.errors import ConfigError
from sparknorm.formats import catalog
from sparknorm.ml import ModuleTransformer, NNClassificationModel, NNRegressionModel
from sparknorm.ml.predictors import NNModel
from sparknorm.nn import ColumnScaler, Criterion
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.optim.fitting.recipe import LABEL_UNITS


def run(job: config.Job) -> None:
    source_path = config.required(job.input.path, "[input] path", "--input")
    target_path = config.required(job.output.path, "[output] path", "--output")
    job, path = with_saved_model(job)
    model = open_given(job, path)
    if isinstance(model.module, ColumnScaler):
        scalers.predict(job, path, source_path, target_path, inverse=job.model.inverse)
        return
    if job.model.inverse:
        raise ConfigError("--inverse needs a scaler; fit one with --method standard")
    source, spark = remembered(job.input, model), open_session(job.spark, input_path=source_path)
    target = TableTarget(spark, target_path, job.output.overwrite)
    streaming = job.stream.checkpoint_dir is not None
    if not streaming:
        target.check([source_path, path])
    features = read_features(spark, job.model, source, source_path, model, stream=streaming)
    df = scored(job, model, features)
    if streaming:
        write_stream(df, job, target.folder)
    else:
        write_output(job, df, target)


def with_saved_model(job: config.Job) -> tuple[config.Job, str]:
    """With the job file of a fit or a training, the model is the one that it saved."""
    saved = None if "model.path" in job.flagged else job.output.model
    path = config.required(saved or job.model.path, "[model] path", "--model")
    if saved:
        built: dict[str, Any] = dict.fromkeys(
            ["path", "weights", "outputs", "layers", "dtype", "treatments"]
        )
        job = dataclasses.replace(job, model=dataclasses.replace(job.model, **built))
    return job, path


def task_of(model: catalog.Model) -> str | None:
    """What `train` noted. A default net that was saved from Python tells it by its layers."""
    if "task" in model.job or encoder_of(model.module) is None:
        return model.job.get("task")
    if class_names_of(model.module):
        return "classification"
    names = [layer.name for layer in model.module.modules().values()]
    return "regression" if LABEL_UNITS in names else None


def predictor(
    job: config.Job, model: catalog.Model, features: Features, task: str
) -> tuple[NNModel, int]:
    """The stage that scores these rows, and its number of classes or of values a row."""
    criterion = checks.optional(Criterion.parse)(model.job.get("criterion"))
    common = {"module": model.module, "engine": job.model.engine, "criterion": criterion}
    common |= features.params("featuresCol", "featuresCols")
    no_rows = output_of_no_rows(model.module, features.input_type())
    width = math.prod((criterion or Criterion()).main_output(no_rows).shape[1:])
    if task == "regression":
        kind = "double" if width == 1 else "vector"
        return NNRegressionModel(predictionType=kind, **common), width
    threshold = model.job.get("threshold") if job.train.threshold is None else job.train.threshold
    stage = NNClassificationModel(
        rawPredictionCol="", labelIndexCol="", threshold=threshold, **common
    )
    return stage, max(width, 2)


def scored(job: config.Job, model: catalog.Model, features: Features) -> DataFrame:
    """The table with the model's columns. For CSV, each value gets a column of its own."""
    df, output, kind = features.table.df, job.output, output_format(job.output)
    if not output.top_k and (task := task_of(model)):
        stage, width = predictor(job, model, features, task)
        df, vector = stage.transform(df), "prediction" if task == "regression" else "probability"
        df = spread_vector(df, vector, width) if kind == "csv" and width > 1 else df
    else:
        params: dict[str, Any] = {
            "module": model.module,
            "engine": job.model.engine,
            "topK": output.top_k,
        }
        params |= features.params("inputCol", "inputCols")
        names, outputs = output.columns, None
        if names is None and kind == "csv":
            inputs = features.input_type()
            outputs = named_outputs(output_types(trace(model.module, inputs), inputs))
            first, *others = outputs.values()
            if first.kind == FLOAT and not (others or first.varies or output.top_k):
                width, outputs = math.prod(first.batch_shape[1:]), None
                names = tuple(f"{output.column}_{i}" for i in range(width))
        params |= (
            {"outputCols": names}
            if names
            else {"outputCol": output.column, "outputType": output.type}
        )
        df = ModuleTransformer(**params).transform(df)
        df = df if outputs is None else spread(df, output.column, output.top_k, outputs)
    return ready_for(kind, df.drop("content") if features.table.format == "images" else df)
