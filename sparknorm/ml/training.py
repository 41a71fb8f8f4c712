"""Estimators that train a net with synchronized batch norm."""

import dataclasses
import os
from typing import Any, Generic, Self, TypeVar

import numpy as np
from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparknorm import nn
from sparknorm.core import checks
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.ml.bases import ModuleEstimator
from sparknorm.ml.params import NAME, param
from sparknorm.ml.predictors import (
    ClassifierParams,
    NNClassificationModel,
    NNModel,
    NNRegressionModel,
    PredictorParams,
)
from sparknorm.optim import Adam, Optimizer
from sparknorm.optim.loop import ProgressCallback
from sparknorm.optim.settings import FitSettings
from sparknorm.optim.trainer import training_dtype
from sparknorm.spark.columns import Source
from sparknorm.spark.training.driver import Resources, train

M = TypeVar("M", bound=NNModel)

_COUNT = checks.integer(1)


def _path(value: Any) -> str:
    return checks.text(os.fspath(value) if isinstance(value, os.PathLike) else value)


class _NNEstimator(PredictorParams, ModuleEstimator, Estimator[M], Generic[M]):
    optimizer = param(
        "optimizer", Optimizer.parse, "an optimizer from sparknorm.optim; Adam() by default"
    )
    learningRate = param("learningRate", checks.number(0), "replaces the optimizer's lr, for grids")
    batchSize = param("batchSize", _COUNT, "rows in a batch, over all workers together", 128)
    maxEpochs = param("maxEpochs", _COUNT, "passes over the data", 10)
    maxSteps = param("maxSteps", _COUNT, "stop after this many batches, if that comes first")
    seed = param("seed", checks.integer(), "decides the batches and the dropout masks", 0)
    numWorkers = param("numWorkers", _COUNT, "tasks that train together; the model ignores it", 1)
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
    preciseStatistics = param(
        "preciseStatistics",
        checks.flag,
        "end with the exact statistics of the training rows in place of the moving averages",
        False,
    )
    checkpointDir = param(
        "checkpointDir", _path, "a folder that all executors mount; a fit resumes from it"
    )
    checkpointInterval = param(
        "checkpointInterval", _COUNT, "steps between checkpoints, besides each epoch's"
    )
    maxRestarts = param(
        "maxRestarts", checks.integer(0), "times to resume after losing a worker", 2
    )
    memoryBudgetMB = param(
        "memoryBudgetMB",
        checks.number(0),
        "MiB of rows that a worker holds; the rest go to disk",
        1024.0,
    )
    timeout = param(
        "timeout", checks.number(0, 2e6, above=True), "seconds to wait for another worker", 300.0
    )

    _on_progress: ProgressCallback | None = None

    def setProgressCallback(self, callback: ProgressCallback | None) -> Self:
        """Have `fit` call `callback` a few times a second, with the current epoch's record so far.

        It runs on the thread that called `fit`. If it raises, the job is cancelled.
        """
        self._on_progress = callback
        return self

    def _new_model(self, target: Source) -> M:
        raise NotImplementedError

    def _default_criterion(self) -> nn.Criterion:
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> M:
        self._check_dataset(dataset)
        module, invalid = self._module(), self._value("handleInvalid")
        training_dtype(module)
        settings = self._settings()

        def doubles(name: str) -> Source:
            return Source.of(dataset, self._value(name), handle_invalid=invalid, dtype=np.float64)

        features, target = self._features(dataset, module), doubles("labelCol")
        model = self._with_own_params(self._new_model(target))
        # Whatever transform would refuse is refused now, before any job.
        model.setParams(module=module, criterion=settings.criterion).transform(dataset)
        result = train(
            dataset,
            module,
            settings,
            features,
            target,
            doubles("weightCol") if self._value("weightCol") else None,
            self._value("validationIndicatorCol") or None,
            Resources(
                self._value("numWorkers"),
                int(self._value("memoryBudgetMB") * 2**20),
                self._value("timeout"),
                self._value("maxRestarts"),
            ),
            self._on_progress,
        )
        model.history = result.history
        return model.setModule(result.module)

    def _settings(self) -> FitSettings:
        optimizer = Optimizer.parse(self._value("optimizer") or Adam())
        if self.isSet("learningRate"):
            optimizer = dataclasses.replace(optimizer, lr=self._value("learningRate"))
        validates = bool(self._value("validationIndicatorCol"))
        if self.isSet("patience") and self._value("patience") and not validates:
            raise ConfigError(f"{type(self).__name__}: patience needs validationIndicatorCol")
        return FitSettings(
            optimizer,
            self._value("criterion") or self._default_criterion(),
            self._value("batchSize"),
            self._value("maxEpochs"),
            self._value("maxSteps"),
            self._value("seed"),
            self._value("preciseStatistics"),
            (self._value("patience") or None) if validates else None,
            self._value("checkpointDir"),
            self._value("checkpointInterval"),
        )


class NNClassifier(ClassifierParams, _NNEstimator[NNClassificationModel]):
    """Trains `module` to give a score for each class, with the same result on any `numWorkers`.

    The criterion defaults to CrossEntropy; to NegativeLogLikelihood after a LogSoftmax; and to
    BinaryCrossEntropy for a net with one output.
    """

    __module__ = "sparknorm.ml"

    def _new_model(self, target: Source) -> NNClassificationModel:
        if not target.is_scalar:
            raise SchemaError(f"{target.spec.label} must hold one class number a row")
        return NNClassificationModel()

    def _default_criterion(self) -> nn.Criterion:
        layers = list(self._module().modules().values())
        if isinstance(layers[-1], nn.LogSoftmax):
            return nn.NegativeLogLikelihood()
        if isinstance(layers[-1], nn.Softmax):
            raise ConfigError(
                "the net ends in Softmax, which the loss would apply again: "
                "remove it, or use LogSoftmax"
            )
        widths = [layer.out_features for layer in layers if isinstance(layer, nn.Linear)]
        if widths[-1:] == [1]:
            return nn.BinaryCrossEntropy(from_logits=not isinstance(layers[-1], nn.Sigmoid))
        return nn.CrossEntropy()


class NNRegressor(_NNEstimator[NNRegressionModel]):
    """Trains `module` towards a number, Vector or array label. The criterion defaults to MSE."""

    __module__ = "sparknorm.ml"

    def _new_model(self, target: Source) -> NNRegressionModel:
        return NNRegressionModel(
            predictionType="double" if target.is_scalar else target.output_kind
        )

    def _default_criterion(self) -> nn.Criterion:
        return nn.MSE()
