"""`sparknorm evaluate`."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf

from sparknorm.cli.commands import predict
from sparknorm.cli.io import catalog
from sparknorm.cli.io.inputs import open_given
from sparknorm.cli.io.tables import read_features
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.choosing import chosen_label
from sparknorm.cli.job.session import open_session
from sparknorm.cli.reports import curves, metrics
from sparknorm.core.type_inference import output_of_no_rows
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.files import AnyPath, located, write_atomically
from sparknorm.ml import as_stage
from sparknorm.models.training import TASKS
from sparknorm.nn import ColumnScaler, Criterion
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.spark.columns.labels import label_index
from sparknorm.spark.columns.sources import find, is_number, quoted, scratch_name

_PLOT = ".evaluation.png"
_MOST_CLASSES_SHOWN = 20
_SHOWN = {
    "accuracy": ("Accuracy", ".2%"),
    "auc": ("AUC", ".4f"),
    "f1": ("F1", ".4f"),
    "rmse": ("RMSE", ".6g"),
    "mae": ("MAE", ".6g"),
    "r2": ("R²", ".4f"),
}


def run(job: config.Job) -> None:
    job, model_path = predict.with_saved_model(job)
    model = open_given(job, model_path)
    if isinstance(model.module, ColumnScaler):
        raise ConfigError(f"{model_path} is a scaler and predicts nothing; use `sparknorm drift`")
    # With the job file of a training, the rows are those that it names for testing.
    named = None if "input.path" in job.flagged else job.train.test_path
    path = config.required(named or job.input.path, "[input] path", "--input")
    names = class_names_of(model.module)
    own = [name for name, kind in TASKS.items() if isinstance(model.task, kind)]
    task = own[0] if own else "classification" if names else None
    task = job.train.task if "train.task" in job.stated else task
    if task is None:
        raise ConfigError(f"{model_path} does not say what it predicts; give --task")
    spark = open_session(job.spark, input_path=path)
    plot_path = _plot_path(job.output, located(model_path))
    label = job.train.label
    label = label if "train.label" in job.stated else getattr(model.task, "label_col", label)
    is_text = bool(names and isinstance(names[0], str))
    features = read_features(spark, job.model, job.input, path, model, label, is_text)
    (label,) = chosen_label(label, features.table.df.columns)
    model = features.feeding(model if [task] == own else replace(model, task=TASKS[task]()))
    stage = as_stage(model).setParams(engine=job.model.engine)
    no_rows = output_of_no_rows(model.module, features.input_type(model.module))
    width = math.prod((stage.model.task.criterion or Criterion()).main_output(no_rows).shape[1:])
    # The table may have columns of the usual names already, as the output of `predict` has.
    outputs = {"prediction": scratch_name()} | (
        {} if task == "regression" else {"probability": scratch_name()}
    )
    stage.setParams(**{f"{name}Col": scratch for name, scratch in outputs.items()})
    if task == "classification":
        threshold = model.threshold if job.train.threshold is None else job.train.threshold
        stage.setParams(
            predictedLabelCol="", rawPredictionCol="", labelIndexCol="", threshold=threshold
        )
        width = max(width, 2)
    elif width > 1:
        raise ConfigError(f"evaluate takes one number a row, but the model gives {width}")
    df = stage.transform(features.table.df)
    classes = None if task == "regression" else names or range(width)
    scored = df.select(
        _truth(df, label, classes).alias("label"),
        quoted(label).cast("string").alias("text"),
        *(sf.col(scratch).alias(name) for name, scratch in outputs.items()),
    )
    scored = scored.dropna(subset=["label", "prediction"]).persist()
    try:
        with terminal.working("scoring the rows"):
            scores, found = _measured(scored, label, classes)
            if plot_path is not None:
                picture = (
                    curves.plot_classes(found)
                    if found
                    else curves.plot_errors(metrics.sampled_pairs(scored))
                )
                write_atomically(plot_path, picture)
    finally:
        scored.unpersist()
    if job.output.json:
        print(json.dumps(scores | _confusion_as_json(found), indent=1))
    else:
        _show(scores, found, plot_path)


def _plot_path(output: config.Output, model: AnyPath) -> AnyPath | None:
    """The place that was asked for, or else one beside the model if that is free."""
    if not find_spec("matplotlib"):
        if output.plot:
            raise ConfigError("--plot needs the extra sparknorm[plot]")
        return None
    path = located(output.plot) if output.plot else model.resolve().with_suffix(_PLOT)
    try:
        catalog.check_free([path], output.overwrite)
    except ConfigError as error:
        if output.plot:
            raise
        terminal.complain("note", f"no plot, as {error}")
        return None
    return path


def _truth(df: DataFrame, label: str, classes: Sequence[Any] | None) -> Column:
    if classes is not None:
        return label_index(df, label, classes)
    column, kind = find(df, label)
    if not is_number(kind):
        raise SchemaError(f"column {label!r} holds {kind.simpleString()}, not numbers")
    return column.cast("double")


def _measured(
    scored: DataFrame, label: str, classes: Sequence[Any] | None
) -> tuple[dict[str, Any], metrics.ClassMetrics | None]:
    if classes is None:
        return metrics.regression_scores(scored), None
    found = metrics.class_metrics(scored, classes)
    scores = found.scores()
    if strangers := sum(n for (place, _), n in found.confusion.items() if place == len(classes)):
        example = scored.where(sf.col("label") == len(classes)).agg(sf.min("text")).collect()[0][0]
        problem = (
            f"{strangers:,} of {scores['rows']:,} rows have a label in column {label!r} that the "
            f"model does not know, such as {example!r:.60}"
        )
        if strangers == scores["rows"]:
            raise DataError(f"{problem}; it knows {list(classes[:10])}")
        terminal.complain("warning", f"{problem}; they count as wrong")
    return scores, found


def _confusion_as_json(found: metrics.ClassMetrics | None) -> dict[str, Any]:
    if found is None or len(found.present) > metrics.MOST_CLASSES_RANKED:
        return {}
    return {
        "labels": list(map(found.name, found.present)),
        "confusion": found.matrix(found.present),
    }


def _show(scores: dict[str, Any], found: metrics.ClassMetrics | None, plot: AnyPath | None) -> None:
    terminal.say(f"Rows: {scores['rows']:,}")
    for key, (title, form) in _SHOWN.items():
        if scores.get(key) is not None:
            terminal.say(f"{title}: {scores[key]:{form}}")
    if found is not None and len(found.present) <= _MOST_CLASSES_SHOWN:
        names = list(map(found.name, found.present))
        terminal.say(
            "Confusion matrix, with a row for each label and a column for each prediction:"
        )
        rows = [[name, *row] for name, row in zip(names, found.matrix(found.present), strict=True)]
        terminal.show_table(["", *names], rows)
    elif found is not None:
        wrong = sorted((-n, pair) for pair, n in found.confusion.items() if pair[0] != pair[1])
        terminal.say("The largest cells of the confusion matrix, off its diagonal:")
        rows = [[*map(found.name, pair), -n] for n, pair in wrong[:_MOST_CLASSES_SHOWN]]
        terminal.show_table(["Label", "Prediction", "Rows"], rows)
    if plot is not None:
        terminal.say(f"Plot: {plot}")
