"""`sparknorm train`."""

import json
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from pyspark.sql import DataFrame

import sparknorm
from sparknorm.arrays import Shape
from sparknorm.cli.commands import new_head, predict
from sparknorm.cli.io import catalog
from sparknorm.cli.io.inputs import Features, open_given
from sparknorm.cli.io.tables import read_features, takes_raw_columns
from sparknorm.cli.io.writing import free_model_path, optional_table, write_output
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.session import open_session
from sparknorm.cli.job.sources import FileSource
from sparknorm.cli.reports.curves import plot_curves
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError
from sparknorm.files import AnyPath, located, write_atomically
from sparknorm.ml import NNClassifier, NNRegressor, as_stage
from sparknorm.models.features import Roles
from sparknorm.models.model import Model
from sparknorm.models.params import params_of
from sparknorm.models.tasks import Regression, SupervisedTask
from sparknorm.models.training import KEPT_IN_AN_UPDATE, REGRESSION_LOSSES, TASKS, likely_task
from sparknorm.optim.fitting.settings import History, param_name
from sparknorm.optim.fitting.updating import can_update
from sparknorm.spark.training.rows import SparkRows

_HISTORY, _CURVES = ".history.json", ".curves.png"
_ESTIMATORS: dict[str, type[NNClassifier | NNRegressor]] = {
    "classification": NNClassifier,
    "regression": NNRegressor,
}


def run(job: config.Job) -> None:
    job = _with_caffe_defaults(job)
    train, source = job.train, job.input
    source_path = config.required(source.path, "[input] path", "--input")
    model_path = free_model_path(job.output, _HISTORY, _CURVES)
    if train.mlflow_experiment and not find_spec("mlflow"):
        raise ConfigError("mlflow_experiment needs the extra sparknorm[mlflow]")
    sparknorm.seed(train.seed or 0)
    based_on = catalog.content_before_update(job.model.path, model_path)
    given = open_given(job, job.model.path, training=True) if job.model.path else None
    if given and isinstance(given.task, SupervisedTask) and "train.label" not in job.stated:
        train = replace(train, label=given.task.label_col)
        job = replace(job, train=train)
    is_raw = takes_raw_columns(job.model, given)
    if is_raw and model_path.suffix.lower() != ".safetensors":
        raise ConfigError(f"cannot write {model_path}: a net for raw columns needs .safetensors")
    spark = open_session(job.spark)
    target = optional_table(spark, job)
    if train.test_path:
        FileSource.of(spark, source, train.test_path)  # A wrong path is named before the work.
    read = partial(read_features, spark, job.model)
    numbers, flags = ([name] if name else [] for name in (train.weight, train.validation))
    features = read(
        source, source_path, given, train.label, numbers=numbers, flags=flags, to_learn_from=True
    )
    estimator, shape = _estimator(job, given, features)
    with terminal.training_progress() as show:
        model = estimator.setProgressCallback(show).fit(_rows(train, features)).model
    model = replace(model, inputs=replace(model.inputs, shape=shape))
    if is_raw:
        terminal.say(model.summary())
    catalog.save_model(model, model_path, overwrite=job.output.overwrite, based_on=based_on)
    terminal.say(f"Model: {model_path}")
    _save_history(model.history, model_path)
    source = replace(source, columns=None)  # The model now knows them, and how to read each.
    if train.test_path:
        has_text_labels = any(isinstance(name, str) for name in model.labels or ())
        features = read(
            source, train.test_path, model, train.label, has_text_labels, to_learn_from=True
        )
        _evaluate(model, features.table.df)
    if train.mlflow_experiment:
        _log_to_mlflow(estimator, model, train.mlflow_experiment)
    if target:
        if is_raw:  # Columns that were left out, such as long ids, go out as the text they were.
            features = read(source, train.test_path or source_path, model)
        write_output(job, predict.scored(job, model, features), target)


def _estimator(
    job: config.Job, given: Model | None, features: Features
) -> tuple[NNClassifier | NNRegressor, Shape | None]:
    """The estimator of the job, and the shape of a row, if the net takes one tensor."""
    model = features.to_fit(job.model, given)
    train, net = replace(job.train, task=_task(job, model, features)), model.module
    if job.model.path and new_head.is_wanted(train, net, job.model.path):
        train, net = new_head.added(train, net, features)
    unsuited = _unsuited(train, train.task)
    if unsuited:
        raise ConfigError(f"the task {train.task} takes no {unsuited[0]}; give another --task")
    params = {param_name(name): getattr(train, key) for key, name in config.TRAINING_KEYS.items()}
    params = {name: value for name, value in params.items() if value is not None}
    params |= params_of(TASKS[train.task](train.label), features.inputs)
    estimator = _ESTIMATORS[train.task](module=net, **params)
    is_same_task = isinstance(model.task, TASKS[train.task]) and net is model.module
    if is_same_task and can_update(net) and not params.keys() & {"optimizer", *KEPT_IN_AN_UPDATE}:
        estimator.updating(model)
    return estimator, model.inputs.shape


def _unsuited(train: config.Train, task: str) -> list[str]:
    """The keys that are given, but that the estimator of this task does not take."""
    return [
        key
        for key, name in config.TRAINING_KEYS.items()
        if getattr(train, key) is not None and not hasattr(_ESTIMATORS[task], param_name(name))
    ]


def _task(job: config.Job, model: Model, features: Features) -> str:
    """That of the job, of the model, of the options given, or that a raw table's label suggests."""
    if "train.task" in job.stated:
        return job.train.task
    own = [name for name, kind in TASKS.items() if isinstance(model.task, kind)]
    if own:
        return own[0]
    possible, label = [name for name in TASKS if not _unsuited(job.train, name)], job.train.label
    if isinstance(job.train.criterion, REGRESSION_LOSSES):
        possible = ["regression"]
    if len(possible) == 1:
        task, clue = possible[0], "the options"
    elif table_columns(model.module) is None:
        return "classification"
    else:
        rows = SparkRows(features.table.df, Roles(Regression(label), features.inputs))
        task, clue = likely_task(rows), f"the column {label!r}"
    terminal.say(f"Task: {task}, judging by {clue}; --task overrules that")
    return task


def _rows(train: config.Train, features: Features) -> DataFrame:
    """The table without pandas' unnamed index, which the fit would take for a feature."""
    used = [*features.table.features, train.label, train.weight, train.validation]
    return features.table.df if "_c0" in used else features.table.df.drop("_c0")


def _save_history(history: History, model_path: AnyPath) -> None:
    history_path, plot_path = model_path.with_suffix(_HISTORY), model_path.with_suffix(_CURVES)
    write_atomically(history_path, json.dumps(history, indent=1).encode())
    terminal.say(f"History: {history_path}")
    if find_spec("matplotlib"):
        write_atomically(plot_path, plot_curves(history))
        terminal.say(f"Curves: {plot_path}")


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
            model = replace(model, path=str(solver.net))
    if (
        train.criterion is None
        and not model.outputs
        and catalog.is_prototxt(located(model.path or ""))
    ):
        defaults["criterion"] = caffe.load_criterion(str(model.path))
    silent = {key: value for key, value in defaults.items() if getattr(train, key) is None}
    return replace(job, model=model, train=replace(train, **silent))


def _evaluate(model: Model, df: DataFrame) -> None:
    report = as_stage(model).evaluate(df)
    if isinstance(model.task, Regression):
        terminal.say(f"Test RMSE: {report.metrics['rmse']:.6g} over {report.rows:,} rows")
    else:
        terminal.say(f"Test accuracy: {report.metrics['accuracy']:.2%} of {report.rows:,} rows")


def _log_to_mlflow(estimator: NNClassifier | NNRegressor, model: Model, experiment: str) -> None:
    from sparknorm.formats.mlflow import log_run

    params = {
        p.name: value for p, value in estimator.extractParamMap().items() if p.name != "module"
    }
    run_id = log_run(params, model.history, model, model.inputs.shape or (), experiment=experiment)
    terminal.say(f"MLflow run: {run_id}")
