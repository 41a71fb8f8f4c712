"""Estimators that train a net with synchronized batch norm."""

import sys
import traceback
from typing import Any, ClassVar, Generic, Self, TypeVar

from pyspark.ml import Estimator
from pyspark.ml.tuning import CrossValidator
from pyspark.sql import DataFrame

from sparknorm.errors import DataError
from sparknorm.frames.nets import checked_module
from sparknorm.internal import internal
from sparknorm.ml.bases import ModuleEstimator
from sparknorm.ml.params import param, params_for, with_params
from sparknorm.ml.predictors import NNClassificationModel, NNModel, NNRegressionModel
from sparknorm.models.model import Model
from sparknorm.models.options import FEATURE_OPTIONS
from sparknorm.models.tasks import Classification, Regression, SupervisedTask
from sparknorm.models.training import FitOptions, Training
from sparknorm.optim.fitting.loop import ProgressCallback
from sparknorm.optim.fitting.reporting import reporters
from sparknorm.optim.fitting.settings import FitSettings, Resources, options_of, param_name
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.scoring.transform import predictions
from sparknorm.spark.training.rows import SparkRows

S = TypeVar("S", bound=NNModel)

_COMMON = options_of(FitSettings, Resources, FitOptions, SupervisedTask) | FEATURE_OPTIONS
_FOR_CLASSES = options_of(Classification) | {"class_weights": _COMMON.pop("class_weights")}
del _FOR_CLASSES["binary_classes"]
_FOR_NUMBERS = {
    "quantiles": _COMMON.pop("quantiles"),
    "quantiles_col": options_of(Regression)["quantiles_col"],
}


@with_params(params_for(_COMMON))
class _NNEstimator(ModuleEstimator, Estimator[S], Generic[S]):
    module = param(
        "module",
        checked_module,
        "the net to train; without one, or with just a TableEncoder, a net for the table is made",
    )

    _task_type: ClassVar[type[SupervisedTask]]
    _stage_type: type[S]
    _on_progress: ProgressCallback | None = None
    _is_copy = False
    _base: Model | None = None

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

    @internal
    def updating(self, model: Model) -> Self:
        """Have `fit` update this model, whose params count wherever none is set here."""
        self._base = model
        return self

    def _fit(self, dataset: DataFrame) -> S:
        if checked_dataframe(dataset, f"{type(self).__name__}.fit").isStreaming:
            raise DataError("training needs a DataFrame with an end, not a stream")
        if self._base is None:
            training = Training.of(self._task_type, self._value("module"), self._stated())
        else:
            training = Training.of_update(self._base, self._stated())
        resources = {name: self._value(param_name(name)) for name in options_of(Resources)}
        route, engine = self._value("route"), self._value("engine")
        with reporters(self._on_progress) as report:
            rows = SparkRows(
                dataset,
                training.roles,
                Resources(**resources),
                route,
                engine,
                report,
                bookkeeping=_fold_columns(),
                shares_checkpoint_dir=self._is_copy,
            )
            model = training.run(rows, lambda trial: predictions(dataset, trial, route, engine))
        stage = self._with_own_params(self._stage_type())
        # The model names the columns again, perhaps under the other of the two params.
        if model.inputs.columns is not None:
            stage.setParams(featuresCol=None, featuresCols=None)
        return stage._set_model(model)


def _fold_columns() -> frozenset[str]:
    """The `foldCol` of each CrossValidator that is fitting now.

    A CrossValidator leaves that column in the rows, and does not tell its estimator. It fits the
    folds on other threads than its own, so all threads are searched for it.
    """
    found = set()
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code is CrossValidator._fit.__code__:
                found.add(frame.f_locals["self"].getFoldCol().lower())
    return frozenset(found)


@with_params(params_for(_FOR_CLASSES))
class NNClassifier(_NNEstimator[NNClassificationModel]):
    """Trains a net to give a score for each class, with the same result on any `numWorkers`.

    Without `module` it takes the table as it is, and chooses a net, `optimizer`, `batchSize`,
    `maxEpochs`, `patience` and `validationFraction` for it, except where you set them.

    The default criterion follows from what the net gives: CrossEntropy for raw scores,
    NegativeLogLikelihood for log-probabilities, and BinaryCrossEntropy for one value a row.
    """

    __module__ = "sparknorm.ml"
    _task_type, _stage_type = Classification, NNClassificationModel


@with_params(params_for(_FOR_NUMBERS))
class NNRegressor(_NNEstimator[NNRegressionModel]):
    """Trains a net towards a number, Vector or array label. The criterion defaults to MSE.

    Without `module` it takes the table as it is, as `NNClassifier` does. That net trains on the
    label at unit scale, and predicts in the label's units.
    """

    __module__ = "sparknorm.ml"
    _task_type, _stage_type = Regression, NNRegressionModel
