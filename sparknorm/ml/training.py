"""Estimators that train a net with synchronized batch norm."""

import dataclasses
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparknorm import nn
from sparknorm.core import checks
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.ml import labels
from sparknorm.ml.bases import ModuleEstimator
from sparknorm.ml.params import NAME, param, with_params
from sparknorm.ml.predictors import (
    ClassifierParams,
    NNClassificationModel,
    NNModel,
    NNRegressionModel,
    PredictorParams,
)
from sparknorm.nn.classification import (
    check_default_is_trainable,
    class_names_of,
    criterion_for,
    output_meaning,
    warn_of_misreading,
)
from sparknorm.optim import Adam, Optimizer
from sparknorm.optim.inputs import training_dtype, trial_net
from sparknorm.optim.loop import ProgressCallback
from sparknorm.optim.reporting import reporters
from sparknorm.optim.settings import FitSettings, Resources, options_of, param_name
from sparknorm.spark.columns import Source
from sparknorm.spark.training.driver import FitColumns, train
from sparknorm.spark.training.worker import FitTask

M = TypeVar("M", bound=NNModel)

_OPTION_PARAMS = {
    param_name(name): param(
        param_name(name),
        option.check,
        option.doc,
        None if option.default is dataclasses.MISSING else option.default,
    )
    for name, option in options_of(FitSettings, Resources).items()
}


class _Target(NamedTuple):
    """What the net learns to give, and how much each row counts."""

    values: Source
    weight: Source | None
    classes: tuple[Any, ...] | None = None


@with_params(_OPTION_PARAMS)
class _NNEstimator(PredictorParams, ModuleEstimator, Estimator[M], Generic[M]):
    """Besides these params, it has one for each field of `FitSettings` and of `Resources`."""

    learningRate = param("learningRate", checks.number(0), "replaces the optimizer's lr, for grids")
    weightCol = param("weightCol", NAME, "each row's weight in the loss; batch norm ignores it")
    validationIndicatorCol = param(
        "validationIndicatorCol", NAME, "a boolean column, true for the rows to validate on"
    )
    patience = param(
        "patience",
        checks.integer(0),
        "with validation rows, stop after this many epochs without a lower validation loss and "
        "keep the best weights; 0 runs every epoch and keeps the last",
        5,
    )

    _on_progress: ProgressCallback | None = None
    _is_copy = False

    def copy(self, extra: Any = None) -> Self:
        """A copy, as a CrossValidator fits many. Each keeps its checkpoint in its own subfolder."""
        copied = super().copy(extra)
        copied._is_copy = True
        return copied

    def setProgressCallback(self, callback: ProgressCallback | None) -> Self:
        """Have `fit` call `callback` a few times a second, with the current epoch's record so far.

        It runs on the thread that called `fit`. If it raises, the job is cancelled.
        """
        self._on_progress = callback
        return self

    def _new_model(self, target: Source) -> M:
        raise NotImplementedError

    def _target(self, dataset: DataFrame) -> _Target:
        weight = self._value("weightCol")
        return _Target(
            self._doubles(dataset, self._value("labelCol")),
            self._doubles(dataset, weight) if weight else None,
        )

    def _doubles(self, dataset: DataFrame, name: str) -> Source:
        invalid = self._value("handleInvalid")
        return Source.of(dataset, name, handle_invalid=invalid, dtype=np.float64)

    def _criterion(self, features: Source) -> nn.Criterion | None:
        """The loss, or None where it depends on a width that only the rows can tell."""
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> M:
        self._check_dataset(dataset)
        module = self._module()
        training_dtype(module)
        features = self._features(dataset, module)
        criterion = self._criterion(features)
        target = self._target(dataset)
        model = self._with_own_params(self._new_model(target.values))
        # Whatever transform would refuse is refused now, before the training.
        if (trial := trial_net(module, features.input_types)) is not None:
            model.setParams(module=_named(trial, target), criterion=criterion).transform(dataset)
        resources = {name: self._value(param_name(name)) for name in options_of(Resources)}
        task = FitTask(module, self._settings(criterion), criterion is None, self._is_copy)
        validation = self._value("validationIndicatorCol") or None
        columns = FitColumns(features, target.values, target.weight, validation)
        with reporters(self._on_progress) as report:
            result, criterion = train(dataset, task, columns, Resources(**resources), report)
        model.history = result.history
        return model.setParams(module=_named(result.module, target), criterion=criterion)

    def _settings(self, criterion: nn.Criterion | None) -> FitSettings:
        options = {name: self._value(param_name(name)) for name in options_of(FitSettings)}
        optimizer = Optimizer.parse(options["optimizer"] or Adam())
        if self.isSet("learningRate"):
            optimizer = dataclasses.replace(optimizer, lr=self._value("learningRate"))
        validates = bool(self._value("validationIndicatorCol"))
        if self.isSet("patience") and options["patience"] and not validates:
            raise ConfigError(f"{type(self).__name__}: patience needs validationIndicatorCol")
        options["patience"] = (options["patience"] or None) if validates else None
        options |= {"optimizer": optimizer, "criterion": criterion or nn.CrossEntropy()}
        return FitSettings(**options)


def _named(net: nn.Module, target: _Target) -> nn.Module:
    """`net`, or a copy that has the target's classes as its names."""
    if class_names_of(net) == target.classes or target.classes is None:
        return net
    named = net.clone()
    named.class_names = target.classes
    return named


class NNClassifier(ClassifierParams, _NNEstimator[NNClassificationModel]):
    """Trains `module` to give a score for each class, with the same result on any `numWorkers`.

    The default criterion follows from what the net gives: CrossEntropy for raw scores,
    NegativeLogLikelihood for log-probabilities, and BinaryCrossEntropy for one value a row.
    """

    __module__ = "sparknorm.ml"

    classWeights = param(
        "classWeights",
        labels.class_weights,
        'multiplies the weight of each row: "balanced", or a dict from a label to its weight',
    )

    def _target(self, dataset: DataFrame) -> _Target:
        label, choice = self._value("labelCol"), self._value("classWeights")
        is_text, invalid = labels.holds_text(dataset, label), self._value("handleInvalid")
        if not is_text and choice is None:
            return super()._target(dataset)
        counts = labels.count_labels(dataset, label)
        known = class_names_of(self._module()) or ()
        classes = known if counts.keys() <= set(known) else labels.classes_among(list(counts))
        index = labels.label_index(dataset, label, classes)
        weight = self._doubles(dataset, name) if (name := self._value("weightCol")) else None
        if choice is not None:
            factor = labels.by_class(labels.weights_by_class(choice, classes, counts), index)
            if weight is None:
                weight = labels.computed(label, factor, invalid)
            elif weight.is_scalar:
                weight = labels.computed(name, factor * weight.column(), invalid)
        if not is_text:
            return _Target(self._doubles(dataset, label), weight)
        return _Target(labels.computed(label, index, invalid), weight, classes)

    def _new_model(self, target: Source) -> NNClassificationModel:
        if not target.is_scalar:
            raise SchemaError(f"{target.spec.label} must hold one class number a row")
        return NNClassificationModel()

    def _criterion(self, features: Source) -> nn.Criterion | None:
        if self.isSet("criterion"):
            return nn.Criterion.parse(self._value("criterion"))
        module, types = self._module(), features.input_types
        check_default_is_trainable(module, types)
        meaning = output_meaning(module, types)
        warn_of_misreading(module, meaning, None)
        trial = trial_net(module, types)
        output = None if trial is None else features.probe(trial)
        return None if output is None else criterion_for(meaning, output)


class NNRegressor(_NNEstimator[NNRegressionModel]):
    """Trains `module` towards a number, Vector or array label. The criterion defaults to MSE."""

    __module__ = "sparknorm.ml"

    def _new_model(self, target: Source) -> NNRegressionModel:
        return NNRegressionModel(
            predictionType="double" if target.is_scalar else target.output_kind
        )

    def _criterion(self, features: Source) -> nn.Criterion:
        return nn.Criterion.parse(self._value("criterion") or nn.MSE())
