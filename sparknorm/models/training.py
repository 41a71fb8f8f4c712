"""Fitting a model to any source of rows. `sparknorm.fit` and the estimators both come here."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

from sparknorm import nn
from sparknorm.core import checks
from sparknorm.core.records import Record
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError, DataError
from sparknorm.models import backtest
from sparknorm.models.features import Roles
from sparknorm.models.model import Model
from sparknorm.models.params import inputs_of_params, params_of, task_of_params
from sparknorm.models.tasks import Classification, Regression, SupervisedTask
from sparknorm.nn.criteria.regression import quantile_levels
from sparknorm.optim.data.inputs import trial_net
from sparknorm.optim.fitting import labels, updating
from sparknorm.optim.fitting.planner import (
    DEFAULT_PATIENCE,
    MOST_NUMBERED_CLASSES,
    FitPlan,
    FitRequest,
    RowSource,
    Trained,
    plan_fit,
    run_fit,
)
from sparknorm.optim.fitting.recipe import ACCURATE, PRESETS
from sparknorm.optim.fitting.settings import FitSettings, option, options_of, param_name

TASKS: dict[str, type[SupervisedTask]] = {
    "classification": Classification,
    "regression": Regression,
}
REGRESSION_LOSSES = (nn.MSE, nn.SmoothL1, nn.Poisson, nn.Quantiles)
KEPT_IN_AN_UPDATE = ("criterion", "quantiles", "preset")
_MOST_TIMES = 4096
_FRACTION = re.compile(r"\s*[-+]?\d*\.\d+\s*")


@dataclass(frozen=True)
class FitOptions(Record):
    """The options of a fit on a table, besides those of `FitSettings`, its task and its inputs."""

    preset: str = option(
        checks.one_of(*PRESETS),
        'which net is made for a table: "accurate" is an ensemble, and "quick" a single net',
        ACCURATE,
    )
    learning_rate: float | None = option(
        checks.number(0), "replaces the optimizer's lr, for grids", None
    )
    weight_col: str | None = option(
        checks.text, "each row's weight in the loss; batch norm ignores it", None
    )
    validation_indicator_col: str | None = option(
        checks.text, "a boolean column, true for the rows to validate on", None
    )
    patience: int = option(
        checks.integer(0),
        "with validation rows, stop after this many epochs without a lower validation loss and "
        "keep the best weights; 0 runs every epoch and keeps the last",
        DEFAULT_PATIENCE,
    )
    time_col: str | None = option(
        checks.text,
        "a column of dates or numbers: the latest rows validate, and a second fit then learns "
        "from all rows",
        None,
    )
    quantiles: tuple[float, ...] | None = option(
        quantile_levels, "levels such as [0.1, 0.5, 0.9], whose quantiles are predicted too", None
    )
    class_weights: labels.ClassWeights | None = option(
        labels.class_weights,
        'multiplies the weight of each row: "balanced", or a dict from a label to its weight',
        None,
    )


class TableSource(RowSource, Protocol):
    """A `RowSource` of named columns."""

    def marked_after(self, coder: nn.Module, least: int) -> Self:
        """These rows, with those marked for validation whose first code is above `least`."""

    def prediction_type(self) -> str:
        """The type in which a regressor gives this label."""

    def time_zones(self, net: nn.Module) -> Mapping[str, str] | None:
        """The zone in which the columns that `net` reads would come, if they lost their own."""


class Training(NamedTuple):
    """What to fit, and the part that each column plays in it."""

    request: FitRequest
    roles: Roles
    time: str | None = None
    # The model to update, if any.
    base: Model | None = None

    @classmethod
    def of(
        cls, kind: type[SupervisedTask], module: nn.Module | None, params: Mapping[str, Any]
    ) -> "Training":
        """From the params of an estimator, or those of them that are set."""
        net = nn.TableEncoder() if module is None else module
        if "preset" in params and not isinstance(net, nn.TableEncoder):
            raise ConfigError(
                f"preset chooses the net that is made for a table, but module is {net.label}; "
                "leave out one of them"
            )
        task = task_of_params(kind, params)
        _check_criterion(task, isinstance(net, nn.TableEncoder))
        if "quantiles" in params:
            criterion = nn.Quantiles(params["quantiles"], task.criterion or nn.MSE())
            task = replace(task, criterion=criterion)
        if params.get("timeCol") and params.get("validationIndicatorCol"):
            raise ConfigError("timeCol and validationIndicatorCol both choose the rows to validate")
        if (params.get("timeCol") or "").lower() == task.label_col.lower():
            raise ConfigError(f"the label {task.label_col!r} cannot also be timeCol")
        if params.get("learningRate") == 0 and isinstance(net, nn.TableEncoder):
            raise ConfigError("a learning rate of 0 would leave the new net's weights random")
        inputs = inputs_of_params(net if table_columns(net) is None else None, task, params)
        stated = [name for name in options_of(FitSettings) if param_name(name) in params]
        settings = {name: params[param_name(name)] for name in stated}
        if task.criterion is not None:
            settings["criterion"] = task.criterion
        request = FitRequest(
            net,
            isinstance(task, Classification),
            settings,
            isinstance(net, nn.TableEncoder),
            params.get("learningRate"),
            params.get("classWeights"),
            "threshold" in params,
            params.get("preset", ACCURATE),
        )
        weight, validation = params.get("weightCol"), params.get("validationIndicatorCol")
        return cls(
            request,
            Roles(task, inputs, weight or None, validation or None),
            params.get("timeCol") or None,
        )

    @classmethod
    def of_update(cls, model: Model, params: Mapping[str, Any]) -> "Training":
        """From a fitted model, and the params that overrule its own."""
        task = model.task
        if not (isinstance(task, SupervisedTask) and updating.can_update(model.module)):
            raise ConfigError(
                "update needs a classifier or a regressor whose net begins with a TableEncoder and "
                "a linear layer; to train any other further, give its module to a fit"
            )
        for name in KEPT_IN_AN_UPDATE:
            if name in params:
                raise ConfigError(f"an update keeps the model's {name}; leave that option out")
        own = params_of(task, model.inputs)
        return cls.of(type(task), model.module, {**own, **params})._replace(base=model)

    def run(self, rows: TableSource, check: Callable[[Model], object]) -> Model:
        """`check` gets an untrained model first, so that it refuses now what it would later."""
        if self.time is None:
            plan, trained = self._trained(self.request, rows, check)
        else:
            share = self.request.settings.get("validation_fraction") or backtest.LATEST_SHARE
            times = rows.profiles({self.time: None}, _MOST_TIMES)
            marked = rows.marked_after(*backtest.latest_rows(self.time, times, share))
            settings = {**self.request.settings, "validation_fraction": None}
            _, tested = self._trained(replace(self.request, settings=settings), marked, check)
            plan, trained = self._trained(backtest.on_all_rows(self.request, tested), rows, check)
            trained = backtest.with_findings(trained, tested)
        model = self._model(plan, rows, trained.module, trained.criterion)
        if self.base is not None:
            model = replace(model, inputs=self.base.inputs)
        return replace(model, history=trained.history)

    def _plan(self, request: FitRequest, rows: TableSource) -> FitPlan:
        task = self.roles.task
        pair = task.binary_classes if isinstance(task, Classification) else None
        if self.base is not None:
            return updating.plan_update(request, rows, pair)
        if updating.means_update(request):
            with suppress(updating.UnknownLabelError):  # A fit may put a net to other labels.
                return updating.plan_update(request, rows, pair)
        return plan_fit(request, rows)

    def _trained(
        self, request: FitRequest, rows: TableSource, check: Callable[[Model], object]
    ) -> tuple[FitPlan, Trained]:
        plan = self._plan(request, rows)
        trial = trial_net(plan.net, rows.input_types(plan.net))
        if trial is not None:
            criterion = (
                None if plan.chooses_criterion else plan.target.final(plan.settings.criterion)
            )
            check(self._model(plan, rows, plan.target.finished(trial), criterion))
        return plan, run_fit(plan, rows)

    def _model(
        self, plan: FitPlan, rows: TableSource, net: nn.Module, criterion: nn.Criterion | None
    ) -> Model:
        task = replace(self.roles.task, criterion=criterion)
        if isinstance(task, Classification):
            task = replace(task, binary_classes=plan.target.binary_classes)
        elif isinstance(task, Regression):
            task = replace(task, prediction_type=rows.prediction_type())
        return Model(net, task, replace(self.roles.inputs, time_zones=rows.time_zones(net)))


def _check_criterion(task: SupervisedTask, is_default_net: bool) -> None:
    of_numbers = isinstance(task.criterion, REGRESSION_LOSSES)
    of_classes = isinstance(task.criterion, nn.CrossEntropy | nn.BinaryCrossEntropy)
    name = type(task.criterion).__name__
    if isinstance(task, Classification) and of_numbers:
        raise ConfigError(f"criterion {name} is for regression, and not for classes")
    if isinstance(task, Regression) and of_classes and is_default_net:
        raise ConfigError(f"criterion {name} is for classes, and not for regression")


def likely_task(rows: TableSource) -> str:
    """Regression for arrays, fractions or many different numbers, and else classification."""
    if not rows.has_text_labels() and rows.prediction_type() != "double":
        return "regression"
    found = rows.label_counts(MOST_NUMBERED_CLASSES + 3)
    if rows.has_text_labels():
        numerals = [value for value, _ in found if _FRACTION.fullmatch(str(value))]
        if len(found) > MOST_NUMBERED_CLASSES and 2 * len(numerals) > len(found):
            example = min(map(str, numerals))
            raise DataError(
                f"column {rows.label!r} holds numbers as text, such as {example!r}; convert it to "
                "predict a number, or give the task classification"
            )
        return "classification"
    values = [float(value or 0) for value, _ in found if not labels.is_missing(value)]
    are_classes = len(values) <= MOST_NUMBERED_CLASSES and all(map(float.is_integer, values))
    return "classification" if are_classes else "regression"
