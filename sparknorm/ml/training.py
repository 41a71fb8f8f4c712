"""Estimators that train a net with synchronized batch norm."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparknorm import nn
from sparknorm.core import checks
from sparknorm.errors import ConfigError, DataError, SchemaError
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
from sparknorm.ml.targets import Target, class_target, doubles, scaled_target
from sparknorm.nn.criteria.classification import (
    check_class_count,
    check_default_is_trainable,
    criterion_for,
    output_meaning,
    warn_of_misreading,
)
from sparknorm.nn.layers.sparse_linear import taking_rows
from sparknorm.nn.tables.encoder import encoder_of, taking_codes
from sparknorm.optim import Adam, Optimizer
from sparknorm.optim.data.inputs import training_dtype, trial_net
from sparknorm.optim.fitting.checkpoint import or_as_stored
from sparknorm.optim.fitting.loop import FitResult, ProgressCallback
from sparknorm.optim.fitting.recipe import recipe_for
from sparknorm.optim.fitting.reporting import reporters
from sparknorm.optim.fitting.settings import FitSettings, Resources, options_of, param_name
from sparknorm.spark.columns.sources import Source, find, matching
from sparknorm.spark.columns.sparse_vectors import kept_sparse, sized_if_wide
from sparknorm.spark.columns.tables import is_assembled, table_source
from sparknorm.spark.scoring.nets import checked_module
from sparknorm.spark.training.driver import FitColumns, train, validation_marks
from sparknorm.spark.training.tables import fit_encoder, training_rows, with_codes
from sparknorm.spark.training.trunk import through_trunk
from sparknorm.spark.training.worker import FitTask

M = TypeVar("M", bound=NNModel)
_Fit = Callable[[DataFrame, nn.Module, Source], tuple[FitResult, nn.Criterion]]

# The random column by which MLlib's tuners split a table, and which they leave in it.
_FOLDS = re.compile(r"(CrossValidator|TrainValidationSplit)_\w+_rand")
_OPTION_PARAMS = {
    param_name(name): param(
        param_name(name),
        option.check,
        option.doc,
        None if option.default is dataclasses.MISSING else option.default,
    )
    for name, option in options_of(FitSettings, Resources).items()
}


@with_params(_OPTION_PARAMS)
class _NNEstimator(PredictorParams, ModuleEstimator, Estimator[M], Generic[M]):
    """Besides these params, it has one for each field of `FitSettings` and of `Resources`."""

    module = param(
        "module",
        checked_module,
        "the net to train; without one, or with just a TableEncoder, a net for the table is made",
    )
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

    def _new_model(self, dataset: DataFrame) -> M:
        raise NotImplementedError

    def _target(self, dataset: DataFrame, weight: Source | None, net: nn.Module | None) -> Target:
        """The target for the user's own `net`, or for the default net."""
        raise NotImplementedError

    def _criterion(self, features: Source, module: nn.Module) -> nn.Criterion | None:
        """The loss, or None where it depends on a width that only the rows can tell."""
        raise NotImplementedError

    def _doubles(self, dataset: DataFrame, param: str) -> Source:
        return doubles(dataset, self._value(param), self._value("handleInvalid"))

    def _fit(self, dataset: DataFrame) -> M:
        self._check_dataset(dataset)
        if dataset.isStreaming:
            raise DataError("training needs a DataFrame with an end, not a stream")
        module, target, defaults = self._net_and_target(dataset)
        features = self._features(dataset, module)
        criterion = self._criterion(features, module)
        model = self._with_own_params(self._new_model(dataset))
        # Whatever transform would refuse is refused now, before the training.
        if (trial := trial_net(module, features.input_types)) is not None:
            model.setParams(module=target.finished(trial), criterion=criterion).transform(dataset)
            check_class_count(trial, features.probe(trial), target.classes)
        settings = self._settings(criterion, defaults)
        resources = {name: self._value(param_name(name)) for name in options_of(Resources)}
        validation = self._value("validationIndicatorCol")

        def fit(rows: DataFrame, net: nn.Module, source: Source) -> tuple[FitResult, nn.Criterion]:
            task = FitTask(net, settings, criterion is None, self._is_copy)
            columns = FitColumns(source, target.values, target.weight, validation)
            with reporters(self._on_progress) as report:
                return train(rows, task, columns, Resources(**resources), report)

        (trained, model.history), chosen = self._fit_stand_in(fit, dataset, module, features)
        return model.setParams(module=target.finished(trained), criterion=chosen)

    def _fit_stand_in(
        self, fit: _Fit, dataset: DataFrame, module: nn.Module, features: Source
    ) -> tuple[FitResult, nn.Criterion]:
        """`fit` the net in the form in which it trains fastest, and give it back in its own."""
        if (encoder := encoder_of(module)) is not None:
            rows, codes = with_codes(dataset, encoder, self._value("route"))
            (trained, history), criterion = fit(rows, taking_codes(module), codes)
            return FitResult(taking_codes(trained, False), history), criterion
        rows, source, split = through_trunk(dataset, module, features, self._value("engine"))
        net = sized_if_wide(split.rest if split else module, rows, source, self._value("seed"))
        net, source = kept_sparse(net, source)

        def fit_stand_in() -> tuple[FitResult, nn.Criterion]:
            (trained, history), criterion = fit(rows, net, source)
            trained = taking_rows(trained)
            return FitResult(split.joined(trained) if split else trained, history), criterion

        if source is features:
            return fit_stand_in()
        return or_as_stored(fit_stand_in, lambda: fit(dataset, module, features))

    def _net_and_target(self, dataset: DataFrame) -> tuple[nn.Module, Target, dict[str, Any]]:
        """The net with any encoder fitted, its target, and the default net's training options."""
        module = self._module() if self.isSet("module") else nn.TableEncoder()
        is_default = isinstance(module, nn.TableEncoder)
        if not is_default:
            training_dtype(module)
        encoder = encoder_of(module)
        names = self._table_columns(dataset, encoder) if encoder and not encoder.codings else None
        weight = self._doubles(dataset, "weightCol") if self._value("weightCol") else None
        target = self._target(dataset, weight, None if is_default else module)
        if names is not None:
            encoder = encoder_of(module := module.clone())
            assert encoder is not None
            rows = training_rows(
                dataset, self._value("labelCol"), self._value("validationIndicatorCol")
            )
            fit_encoder(encoder, rows, names, self._value("seed"))
        if not isinstance(module, nn.TableEncoder):
            return module, target, {}
        criterion = checks.optional(nn.Criterion.parse)(self._value("criterion"))
        classifies = target.classes is not None
        width = 1 if classifies and isinstance(criterion, nn.BinaryCrossEntropy) else target.width
        net, options = recipe_for(module, width, classifies=classifies)
        return net, target, options

    def _table_columns(self, dataset: DataFrame, encoder: nn.TableEncoder) -> list[str]:
        """The features that were named, or else all columns that have no other part to play."""
        for name in filter(self.isSet, ("image", "inputShape", "inputMap")):
            raise ConfigError(f"{type(self).__name__}: {name} needs a net of your own; set module")
        label = self._value("labelCol")
        find(dataset, label)
        if self.isSet("featuresCol") or self.isSet("featuresCols") or is_assembled(dataset):
            given = self._one_of("featuresCol", "featuresCols")
            names = [given] if isinstance(given, str) else list(dict.fromkeys(given))
            if any(matching(dataset, name) == matching(dataset, label) != [] for name in names):
                raise ConfigError(f"the label {label!r} cannot be one of the features")
        else:
            others = label, self._value("weightCol"), self._value("validationIndicatorCol")
            taken = {field.name for name in others if name for field in matching(dataset, name)}
            taken |= {
                name.partition(".")[0] for name in others if name and not matching(dataset, name)
            }
            names = [n for n in dataset.columns if n not in taken and not _FOLDS.fullmatch(n)]
        if used := [name for name in names if encoder.treatments.get(name) != "drop"]:
            table_source(dataset, used)  # A type that cannot be used is refused before any job.
        return names

    def _settings(self, criterion: nn.Criterion | None, defaults: dict[str, Any]) -> FitSettings:
        """The params that were set, then the `defaults`, and then the params' own defaults."""
        options = {name: self._value(param_name(name)) for name in options_of(FitSettings)}
        is_marked = bool(self._value("validationIndicatorCol"))
        options |= {
            name: value
            for name, value in defaults.items()
            if not self.isSet(param_name(name))
            and not (is_marked and name == "validation_fraction")
        }
        optimizer = Optimizer.parse(options["optimizer"] or Adam())
        if self.isSet("learningRate"):
            optimizer = dataclasses.replace(optimizer, lr=self._value("learningRate"))
        validates = is_marked or bool(options["validation_fraction"])
        if self.isSet("patience") and options["patience"] and not validates:
            raise ConfigError(
                f"{type(self).__name__}: patience needs validationIndicatorCol or "
                "validationFraction"
            )
        options["patience"] = (options["patience"] or None) if validates else None
        options |= {"optimizer": optimizer, "criterion": criterion or nn.CrossEntropy()}
        return FitSettings(**options)


class NNClassifier(ClassifierParams, _NNEstimator[NNClassificationModel]):
    """Trains a net to give a score for each class, with the same result on any `numWorkers`.

    Without `module` it takes the table as it is, and chooses a net, `optimizer`, `batchSize`,
    `maxEpochs`, `patience` and `validationFraction` for it, except where you set them.

    The default criterion follows from what the net gives: CrossEntropy for raw scores,
    NegativeLogLikelihood for log-probabilities, and BinaryCrossEntropy for one value a row.
    """

    __module__ = "sparknorm.ml"

    classWeights = param(
        "classWeights",
        labels.class_weights,
        'multiplies the weight of each row: "balanced", or a dict from a label to its weight',
    )

    def _target(self, dataset: DataFrame, weight: Source | None, net: nn.Module | None) -> Target:
        label, invalid = self._value("labelCol"), self._value("handleInvalid")
        target = class_target(dataset, label, weight, self._value("classWeights"), net, invalid)
        if not target.values.is_scalar:
            raise SchemaError(f"{target.values.spec.label} must hold one class number a row")
        return target

    def _new_model(self, dataset: DataFrame) -> NNClassificationModel:
        return NNClassificationModel()

    def _criterion(self, features: Source, module: nn.Module) -> nn.Criterion | None:
        if self.isSet("criterion"):
            return nn.Criterion.parse(self._value("criterion"))
        types = features.input_types
        check_default_is_trainable(module, types)
        meaning = output_meaning(module, types)
        warn_of_misreading(module, meaning, None)
        trial = trial_net(module, types)
        output = None if trial is None else features.probe(trial)
        return None if output is None else criterion_for(meaning, output)


class NNRegressor(_NNEstimator[NNRegressionModel]):
    """Trains a net towards a number, Vector or array label. The criterion defaults to MSE.

    Without `module` it takes the table as it is, as `NNClassifier` does. That net trains on the
    label at unit scale, and predicts in the label's units.
    """

    __module__ = "sparknorm.ml"

    def _target(self, dataset: DataFrame, weight: Source | None, net: nn.Module | None) -> Target:
        values = self._doubles(dataset, "labelCol")
        if net is not None:
            return Target(values, weight)
        held_out = validation_marks(dataset, self._value("validationIndicatorCol"))
        return scaled_target(dataset.where(~held_out), values, weight)

    def _new_model(self, dataset: DataFrame) -> NNRegressionModel:
        label = self._doubles(dataset, "labelCol")
        return NNRegressionModel(predictionType="double" if label.is_scalar else label.output_kind)

    def _criterion(self, features: Source, module: nn.Module) -> nn.Criterion:
        return nn.Criterion.parse(self._value("criterion") or nn.MSE())
