"""`sparknorm.fit`: the estimators, for a frame in memory."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from sparknorm import nn
from sparknorm.core import checks
from sparknorm.core.type_inference import probe
from sparknorm.errors import ConfigError
from sparknorm.frames.columns import check_frame
from sparknorm.frames.inputs import Inputs
from sparknorm.models.features import Roles
from sparknorm.models.frame_rows import FrameRows
from sparknorm.models.model import Model
from sparknorm.models.options import FEATURE_OPTIONS, READING_OPTIONS, misspelt
from sparknorm.models.tasks import Arrival, Classification, Regression
from sparknorm.models.training import REGRESSION_LOSSES, TASKS, FitOptions, Training, likely_task
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.optim.fitting.loop import ProgressCallback
from sparknorm.optim.fitting.reporting import reporters
from sparknorm.optim.fitting.settings import (
    FitSettings,
    Resources,
    options_of,
    param_name,
    show_options,
)

_SET_BY_THE_FIT = ("label_col", "binary_classes", "prediction_type")
_DECLARED = options_of(FitSettings, Resources, FitOptions, Regression, Classification)
_OPTIONS = {
    name: option
    for name, option in (_DECLARED | FEATURE_OPTIONS | READING_OPTIONS).items()
    if name not in _SET_BY_THE_FIT
}
_OF_CLASSIFIERS = options_of(Classification).keys() - options_of(Regression).keys()
_TASK_OF_OPTION = dict.fromkeys([*_OF_CLASSIFIERS, "class_weights"], "classification")
_TASK_OF_OPTION |= dict.fromkeys(["quantiles", "quantiles_col"], "regression")


def fit(
    frame: pd.DataFrame | pa.Table,
    label: str = "label",
    *,
    task: str | None = None,
    module: nn.Module | None = None,
    on_progress: ProgressCallback | None = None,
    **options: Any,
) -> Model:
    """Train a model that predicts the column `label` of a pandas frame or an Arrow table.

    It needs no Spark, and gives the bits that `NNClassifier` or `NNRegressor` gives for the same
    rows. The further options are their params in snake case, such as `max_epochs`. Those about a
    cluster change nothing here, except that `num_workers` threads train together.

    Args:
        task: "classification" or "regression". By default, text, booleans and up to 20 different
            whole numbers are classes.
        module: The net to train. Without one, or with just a `TableEncoder`, a net for the table
            is made.
        on_progress: Called a few times a second with the current epoch's record so far.
    """
    check_frame(frame, "sparknorm.fit", "NNClassifier or NNRegressor")
    checks.checked("fit", "task", checks.optional(checks.one_of(*TASKS)), task)
    if not (module is None or isinstance(module, nn.Module)):
        raise ConfigError(f"fit: expected a sparknorm module, got {module!r:.80}")
    stated = _checked("fit", options)
    params = {param_name(name): value for name, value in stated.items()}
    params["labelCol"] = label = str(label)  # A frame's columns may be named by numbers.
    # Options that only one task has tell the task, where it is not given.
    needs = {name: _TASK_OF_OPTION[name] for name in sorted(stated) if name in _TASK_OF_OPTION}
    if isinstance(stated.get("criterion"), REGRESSION_LOSSES):
        needs["criterion"] = "regression"
    is_categorical = isinstance(frame, pd.DataFrame) and any(
        isinstance(kind, pd.CategoricalDtype)
        for name, kind in frame.dtypes.items()
        if name == label
    )
    rows = FrameRows(frame, Roles(Regression(label), Inputs()))
    if is_categorical or (module is not None and class_names_of(module)):
        task = task or "classification"
    if needs and not rows.has_text_labels():
        task = task or next(iter(needs.values()))
    task = task or likely_task(rows)
    for name, needed in needs.items():
        if needed != task:
            raise ConfigError(f"fit: {name} needs the task {needed}, but this is {task}")
    return _run(Training.of(TASKS[task], module, params), frame, stated, on_progress)


def update(
    model: Model,
    frame: pd.DataFrame | pa.Table,
    on_progress: ProgressCallback | None,
    options: Mapping[str, object],
) -> Model:
    """What `Model.update` gives."""
    stated = _checked("update", options)
    training = Training.of_update(model, {param_name(name): stated[name] for name in stated})
    for name in sorted(stated.keys() & _TASK_OF_OPTION.keys()):
        if not isinstance(model.task, TASKS[_TASK_OF_OPTION[name]]):
            raise ConfigError(f"update: {name} needs the task {_TASK_OF_OPTION[name]}")
    return _run(training, frame, stated, on_progress)


def _run(
    training: Training,
    frame: pd.DataFrame | pa.Table,
    stated: Mapping[str, Any],
    on_progress: ProgressCallback | None,
) -> Model:
    with reporters(on_progress) as report:
        workers, engine = stated.get("num_workers", 1), stated.get("engine")
        rows = FrameRows(frame, training.roles, workers, engine, report)
        return training.run(rows, partial(_check_decoding, rows))


show_options(fit, _OPTIONS, default=None)


def _check_decoding(rows: FrameRows, untrained: Model) -> None:
    net, types = untrained.module, rows.input_types(untrained.module)
    output = probe(net, types)
    if output is not None:
        untrained.task.decoding(net, Arrival([types])).head(output)


def _checked(caller: str, options: Mapping[str, object]) -> dict[str, Any]:
    """The options that are not None."""
    for name in options:
        if name not in _OPTIONS:
            hint = misspelt(name, [*_OPTIONS, "label", "module"])
            if name == "treatments":
                hint = "give them as module=nn.TableEncoder(treatments)"
            raise ConfigError(f"{caller}: unknown option {name!r}; {hint}")
    return {
        name: checks.checked(caller, name, _OPTIONS[name].check, value)
        for name, value in options.items()
        if value is not None
    }
