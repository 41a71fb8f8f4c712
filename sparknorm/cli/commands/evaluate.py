"""`sparknorm evaluate`."""

import json
from dataclasses import replace
from importlib.util import find_spec

from sparknorm.cli.commands import predict
from sparknorm.cli.io import catalog
from sparknorm.cli.io.inputs import open_given
from sparknorm.cli.io.tables import read_features
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.choosing import chosen_label
from sparknorm.cli.job.session import open_session
from sparknorm.cli.reports.page import evaluation_page
from sparknorm.errors import ConfigError
from sparknorm.files import AnyPath, located, write_atomically
from sparknorm.ml import as_stage
from sparknorm.models.evaluation.classification import ClassificationReport
from sparknorm.models.evaluation.report import Report
from sparknorm.models.model import Model
from sparknorm.models.tasks import Classification, Regression, SupervisedTask
from sparknorm.models.training import TASKS
from sparknorm.nn import ColumnScaler
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.spark.columns.sources import is_number, type_of

_PLOT = ".evaluation.png"
_MOST_CLASSES_IN_JSON = 100


def run(job: config.Job) -> None:
    job, model_path = predict.with_saved_model(job)
    model = open_given(job, model_path)
    if isinstance(model.module, ColumnScaler):
        raise ConfigError(f"{model_path} is a scaler and predicts nothing; use `sparknorm drift`")
    # With the job file of a training, the rows are those that it names for testing.
    named = None if "input.path" in job.flagged else job.train.test_path
    path = config.required(named or job.input.path, "[input] path", "--input")
    task = _task(job, model, model_path)
    spark = open_session(job.spark, input_path=path)
    plot_path, page_path = _plot_path(job.output, located(model_path)), _page_path(job.output)
    is_text = any(isinstance(name, str) for name in model.labels or ())
    features = read_features(spark, job.model, job.input, path, model, task.label_col, is_text)
    df = features.table.df
    (label,) = chosen_label(task.label_col, df.columns)
    if isinstance(task, Regression) and not is_number(type_of(df, label)):
        task = replace(task, prediction_type="array<double>")
    stage = as_stage(replace(features.feeding(model), task=replace(task, label_col=label)))
    with terminal.working("scoring the rows"):
        report = stage.setParams(engine=job.model.engine).evaluate(df)
    threshold = _best_threshold(job.output, report)
    lines = {} if threshold is None else {"Best threshold": repr(threshold)}
    if page_path is not None:
        is_table = encoder_of(model.module) is not None
        with terminal.working("measuring the drift"):
            drift = stage.drift(df, bins=True).collect() if is_table else []
        is_scalar = not isinstance(task, Regression) or task.prediction_type == "double"
        with terminal.working("ranking the columns"):
            importance = stage.importance(df) if is_table and is_scalar else None
        facts = {"Model": model_path, "Rows from": path} | lines
        if threshold is not None:
            positive, negative = _costs(job.output)
            facts["Costs"] = f"{positive:g} for a false positive, {negative:g} for a false negative"
        write_atomically(page_path, evaluation_page(report, facts, drift, importance))
        lines["Report"] = str(page_path)
    if plot_path is not None:
        report.plot(plot_path)
        lines["Plot"] = str(plot_path)
    for remark in report.remarks():
        terminal.complain("warning", remark)
    if job.output.json:
        print(json.dumps(_as_json(report, threshold), indent=1))
    else:
        terminal.say("\n".join([*report.lines(), *(f"{k}: {text}" for k, text in lines.items())]))


def _task(job: config.Job, model: Model, model_path: str) -> SupervisedTask:
    """The model's own task, with whatever the job states instead."""
    task = model.task
    if "train.task" in job.stated and not isinstance(task, TASKS[job.train.task]):
        task = TASKS[job.train.task](getattr(task, "label_col", job.train.label))
    if not isinstance(task, SupervisedTask):
        if not model.labels:
            raise ConfigError(f"{model_path} does not say what it predicts; give --task")
        task = Classification(job.train.label)
    if isinstance(task, Classification) and job.train.threshold is not None:
        task = replace(task, threshold=job.train.threshold)
    return replace(task, label_col=job.train.label) if "train.label" in job.stated else task


def _plot_path(output: config.Output, model: AnyPath) -> AnyPath | None:
    """The place that was asked for, or else one beside the model if that is free."""
    if not find_spec("matplotlib"):
        if output.plot or output.html:
            raise ConfigError("--plot and --html need the extra sparknorm[plot]")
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


def _page_path(output: config.Output) -> AnyPath | None:
    if output.html is None:
        return None
    catalog.check_free([located(output.html)], output.overwrite)
    return located(output.html)


def _best_threshold(output: config.Output, report: Report) -> float | None:
    if output.false_positive_cost is None and output.false_negative_cost is None:
        return None
    return report.best_threshold(*_costs(output))


def _costs(output: config.Output) -> list[float]:
    given = output.false_positive_cost, output.false_negative_cost
    return [1 if cost is None else cost for cost in given]


def _as_json(report: Report, threshold: float | None) -> dict[str, object]:
    found: dict[str, object] = {"rows": report.rows, **report.metrics}
    if threshold is not None:
        found["best_threshold"] = threshold
    if isinstance(report, ClassificationReport) and report.class_count <= _MOST_CLASSES_IN_JSON:
        matrix = report.confusion(_MOST_CLASSES_IN_JSON)
        found |= {"labels": list(matrix), "confusion": matrix.to_numpy().tolist()}
    return found
