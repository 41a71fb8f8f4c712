"""`sparknorm predict`, over a table or a stream."""

import dataclasses
import math
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from sparknorm.cli import config, scalers, terminal
from sparknorm.cli.inputs import Features, open_given, remembered
from sparknorm.cli.reading import read_table
from sparknorm.cli.session import open_session
from sparknorm.cli.streaming import write_stream
from sparknorm.cli.writing import TableTarget, output_format, ready_for, spread_vector
from sparknorm.core.signature import TensorType
from sparknorm.core.type_inference import output_of_no_rows
from sparknorm.errors import ConfigError
from sparknorm.formats import catalog
from sparknorm.ml import ModuleTransformer, NNClassificationModel, NNRegressionModel
from sparknorm.nn import ColumnScaler, Criterion


def run(job: config.Job) -> None:
    # With the job file of a fit or a training, the model is the one that it saved.
    saved = None if "model.path" in job.flagged else job.output.model
    path = config.required(saved or job.model.path, "[model] path", "--model")
    source_path = config.required(job.input.path, "[input] path", "--input")
    target_path = config.required(job.output.path, "[output] path", "--output")
    inverse = job.model.inverse
    if saved:
        job = dataclasses.replace(job, model=config.Model(engine=job.model.engine))
    model = open_given(job, path)
    if isinstance(model.module, ColumnScaler):
        scalers.predict(job, path, source_path, target_path, inverse=inverse)
        return
    if inverse:
        raise ConfigError("--inverse needs a scaler; fit one with --method standard")
    source, spark = remembered(job.input, model), open_session(job.spark, input_path=source_path)
    target = TableTarget(spark, target_path, job.output.overwrite)
    streaming = job.stream.checkpoint_dir is not None
    if not streaming:
        target.check([source_path, path])
    features = Features.of(read_table(spark, source, source_path, stream=streaming), source, model)
    df = scored(job, model, features)
    if streaming:
        write_stream(df, job, target.folder)
    else:
        write_scored(job, df, target)


def scored(job: config.Job, model: catalog.Model, features: Features) -> DataFrame:
    """The table with the model's columns. For CSV, each value gets a column of its own."""
    df, output, kind = features.table.df, job.output, output_format(job.output)
    common: dict[str, Any] = {"module": model.module, "engine": job.model.engine}

    def no_rows() -> Any:
        return output_of_no_rows(model.module, TensorType("float", features.row_shape()))

    if task := model.job.get("task"):
        criterion = Criterion.parse(model.job["criterion"])
        common |= features.params("featuresCol", "featuresCols") | {"criterion": criterion}
        width = math.prod(criterion.main_output(no_rows()).shape[1:])
        if task == "classification":
            df = NNClassificationModel(rawPredictionCol="", **common).transform(df)
            vector, width = "probability", max(width, 2)
        else:
            df = NNRegressionModel(
                predictionType="double" if width == 1 else "vector", **common
            ).transform(df)
            vector = "prediction"
        df = spread_vector(df, vector, width) if kind == "csv" and width > 1 else df
    else:
        names = output.columns
        if names is None and kind == "csv" and isinstance(like := no_rows(), np.ndarray):
            names = tuple(f"{output.column}_{i}" for i in range(math.prod(like.shape[1:])))
        common |= (
            {"outputCols": names}
            if names
            else {"outputCol": output.column, "outputType": output.type}
        )
        df = ModuleTransformer(**common, **features.params("inputCol", "inputCols")).transform(df)
    return ready_for(kind, df.drop("content") if features.table.format == "images" else df)


def write_scored(job: config.Job, df: DataFrame, target: TableTarget) -> None:
    with terminal.working("writing the output"):
        target.write(df, output_format(job.output))
    terminal.say(f"Output: {job.output.path}")
