"""`sparknorm train`."""

import dataclasses
import json
import sys
from importlib.util import find_spec
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

import sparknorm
from sparknorm.cli.commands import new_head, predict
from sparknorm.cli.io import tables
from sparknorm.cli.io.inputs import Features, open_given, remembered
from sparknorm.cli.io.writing import free_model_path, optional_table, write_output
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.session import open_session
from sparknorm.cli.reports.curves import plot_curves
from sparknorm.errors import ConfigError
from sparknorm.files import located, write_atomically
from sparknorm.formats import catalog
from sparknorm.ml import NNClassifier, NNRegressor
from sparknorm.ml.predictors import NNModel
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.optim.fitting.settings import param_name
from sparknorm.spark.columns.labels import label_index
from sparknorm.spark.columns.sources import find

_HISTORY, _CURVES = ".history.json", ".curves.png"
_PARAMS = {
    "label": "labelCol",
    "weight": "weightCol",
    "validation": "validationIndicatorCol",
    **{option: param_name(option) for option in config.TRAINING_OPTIONS},
}


def run(job: config.Job) -> None:
    job = _with_caffe_defaults(job)
    train = job.train
    source_path = config.required(job.input.path, "[input] path", "--input")
    model_path = free_model_path(job.output, _HISTORY, _CURVES)
    history_path, plot_path = model_path.with_suffix(_HISTORY), model_path.with_suffix(_CURVES)
    if train.mlflow_experiment and not find_spec("mlflow"):
        raise ConfigError("mlflow_experiment needs the extra sparknorm[mlflow]")
    sparknorm.seed(train.seed or 0)
    given = open_given(job, job.model.path, training=True) if job.model.path else None
    is_raw = tables.takes_raw_columns(job.model, given)
    if is_raw and model_path.suffix.lower() != ".safetensors":
        raise ConfigError(f"cannot write {model_path}: a net for raw columns needs .safetensors")
    source, spark = remembered(job.input, given), open_session(job.spark)
    target = optional_table(spark, job)

    def features_of(path: str, *numbers: str | None, flag: str | None = None) -> Features:
        parsed, flags = list(filter(None, numbers)), [flag] if flag else []
        options: dict[str, Any] = {"numbers": parsed, "flags": flags, "to_learn_from": True}
        return tables.read_features(spark, job.model, source, path, given, train.label, **options)

    features = features_of(source_path, train.weight, flag=train.validation)
    source = dataclasses.replace(source, columns=tuple(features.table.features))
    test = features_of(train.test_path) if train.test_path else None
    model = features.model(job.model, given)
    if is_raw and "train.task" not in job.stated:
        task = predict.task_of(model) or tables.task_for(features.table.df, train.label)
        train = dataclasses.replace(train, task=task)
    if given is not None and new_head.is_wanted(train, given):
        train, model = new_head.added(train, model, features)
    params = {param: getattr(train, key) for key, param in _PARAMS.items()}
    if train.task == "classification":
        params |= {"classWeights": train.class_weights, "threshold": train.threshold}
    elif train.class_weights is not None or train.threshold is not None:
        raise ConfigError("class weights and a threshold need the task classification")
    kind = NNClassifier if train.task == "classification" else NNRegressor
    estimator = kind(
        module=model.module, **params, **features.params("featuresCol", "featuresCols")
    )
    with terminal.training_progress() as show:
        fitted: Any = estimator.setProgressCallback(show).fit(features.table.df)

    model.module = fitted.module
    model.job |= {"task": train.task, "criterion": fitted.getCriterion()}
    model.job |= {"label": train.label, "threshold": train.threshold}
    if is_raw:
        terminal.say(fitted.summary())
    catalog.save_model(model, model_path, overwrite=job.output.overwrite)
    write_atomically(history_path, json.dumps(fitted.history, indent=1).encode())
    terminal.say(f"Model: {model_path}\nHistory: {history_path}")
    if find_spec("matplotlib"):
        write_atomically(plot_path, plot_curves(fitted.history))
        terminal.say(f"Curves: {plot_path}")
    if test:
        _evaluate(fitted, test.table.df, train)
    if train.mlflow_experiment:
        _log_to_mlflow(estimator, fitted, model, train.mlflow_experiment)
    if target:
        if is_raw:  # Columns that were left out, such as long ids, go out as the text they were.
            path = train.test_path or source_path
            test = tables.read_features(spark, job.model, source, path, model)
        write_output(job, predict.scored(job, model, test or features), target)


def _with_caffe_defaults(job: config.Job) -> config.Job:
    """What a solver file and a training prototxt say, wherever the job is silent."""
    train, model = job.train, job.model
    if train.solver is None and not (model.path and catalog.is_prototxt(located(model.path))):
        return job
    from sparknorm.formats import caffe

    defaults: dict[str, Any] = {}
    if train.solver is not None:
        solver = caffe.load_solver(train.solver)
        defaults = {
            key: getattr(solver, key) for key in ("optimizer", "max_steps", "batch_size", "seed")
        }
        if solver.max_steps:
            defaults["max_epochs"] = sys.maxsize
        if model.path is None and model.layers is None and solver.net is not None:
            model = dataclasses.replace(model, path=str(solver.net))
    if (
        train.criterion is None
        and not model.outputs
        and catalog.is_prototxt(located(model.path or ""))
    ):
        defaults["criterion"] = caffe.load_criterion(str(model.path))
    silent = {key: value for key, value in defaults.items() if getattr(train, key) is None}
    return dataclasses.replace(job, model=model, train=dataclasses.replace(train, **silent))


def _evaluate(fitted: NNModel, df: DataFrame, train: config.Train) -> None:
    label = find(df, train.label)[0]
    if train.task == "classification":
        if classes := class_names_of(fitted.module):
            label = label_index(df, train.label, classes)
        right = sf.avg((sf.col("prediction") == label.cast("double")).cast("double"))
        rows, accuracy = fitted.transform(df).select(sf.count("prediction"), right).collect()[0]
        terminal.say(f"Test accuracy: {accuracy or 0:.2%} of {rows:,} rows")
    elif fitted.getOrDefault("predictionType") == "double":
        error = sf.sqrt(sf.avg((sf.col("prediction") - label) ** 2))
        rows, rmse = fitted.transform(df).select(sf.count("prediction"), error).collect()[0]
        terminal.say(f"Test RMSE: {rmse or 0:.6g} over {rows:,} rows")


def _log_to_mlflow(estimator: Any, fitted: NNModel, model: catalog.Model, experiment: str) -> None:
    from sparknorm.formats.mlflow import log_run

    params = {
        p.name: value for p, value in estimator.extractParamMap().items() if p.name != "module"
    }
    run_id = log_run(params, fitted.history, fitted, model.input_shape or (), experiment=experiment)
    terminal.say(f"MLflow run: {run_id}")
