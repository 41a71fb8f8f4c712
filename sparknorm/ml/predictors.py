"""The stages that training gives."""

from dataclasses import replace
from typing import Any, Self

import pandas as pd
from pyspark.sql import DataFrame

from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.core.type_inference import table_columns
from sparknorm.frames.columns import Frame, check_frame
from sparknorm.frames.drift import BIN_COLUMNS
from sparknorm.ml.bases import ModelStage
from sparknorm.ml.params import param, params_for, with_params
from sparknorm.models.evaluation.report import Report
from sparknorm.models.model import Model
from sparknorm.models.options import FEATURE_OPTIONS
from sparknorm.models.prediction import predicted
from sparknorm.models.tasks import Classification, Regression
from sparknorm.optim.fitting.labels import Label
from sparknorm.optim.fitting.settings import History, options_of
from sparknorm.spark.internals import active_session, setting
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.statistics.evaluation import evaluated
from sparknorm.spark.statistics.explanation import SparkImportance, explained
from sparknorm.spark.statistics.table_drift import table_drift


@with_params(params_for(FEATURE_OPTIONS))
class NNModel(ModelStage):
    """A trained model. Its `history` has a dict for each epoch, with keys such as `loss`."""

    timeZones = param(
        "timeZones",
        checks.mapping(checks.text),
        "for frames outside Spark, the zone of each column's times that lack one; a fit sets it",
    )

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self.history: History = []

    @property
    def model(self) -> Model:
        """The whole model with the params as they are now. It saves and predicts without Spark."""
        return replace(super().model, history=self.history)

    def _set_model(self, model: Model) -> Self:
        self.history = model.history
        return super()._set_model(model)

    def predict(self, frame: Frame) -> Frame:
        """What `transform` gives, for a pandas frame or an Arrow table, without a Spark job.

        Times without a zone are in that of the active session, as `toPandas` gives them.
        """
        check_frame(frame, f"{type(self).__name__}.predict")
        model, spark = self.model, active_session()
        inputs, columns = model.inputs, table_columns(model.module)
        if spark is not None and columns is not None:
            zoned = columns if inputs.time_zones is None else inputs.time_zones
            zone = setting(spark, "spark.sql.session.timeZone")
            inputs = replace(inputs, time_zones=dict.fromkeys(zoned, zone))
        return predicted(model.module, model.task, inputs, frame, self._value("engine"))

    def evaluate(self, df: DataFrame) -> Report:
        """What `Model.evaluate` gives for the same rows, to the last bit. No row is collected."""
        checked_dataframe(df, f"{type(self).__name__}.evaluate")
        return evaluated(df, self.model, self._value("route"), self._value("engine"))

    def explain(self, df: DataFrame, topK: int = 3) -> DataFrame:
        """`df` with the columns of `Model.explain`, to the last bit. It starts no job."""
        checked_dataframe(df, f"{type(self).__name__}.explain")
        return explained(df, self.model, topK, self._value("route"), self._value("engine"))

    def importance(self, df: DataFrame) -> pd.DataFrame:
        """What `Model.importance` gives for the same rows, to the last bit. No row is collected."""
        checked_dataframe(df, f"{type(self).__name__}.importance")
        return SparkImportance(df, self.model).frame()

    def update(self, df: DataFrame, **params: Any) -> Self:
        """A new stage with what `Model.update` gives for the same rows, on any `numWorkers`.

        The params are those of the estimator, such as `maxEpochs` or `weightCol`.
        """
        from sparknorm.ml.training import NNClassifier, NNRegressor

        kind = NNClassifier if self._task_type is Classification else NNRegressor
        own = {name: self._value(name) for name in ("route", "engine")}
        fitted = kind(**own | params).updating(self.model).fit(df)
        return self.copy()._set_model(fitted.model)

    def drift(self, df: DataFrame, bins: bool = False) -> DataFrame:
        """For a net with a TableEncoder: how each column of `df` differs from the training rows.

        The report is that of `ScalerModel.drift`. Its unseen_share counts the values whose category
        or word has no slot of its own, as it was unseen or rare in the training.
        """
        report = table_drift(self.module, checked_dataframe(df, f"{type(self).__name__}.drift"))
        return report if bins else report.drop(*BIN_COLUMNS)

    def summary(self) -> str:
        """The label, what became of each column, the layers and the training, as text."""
        return self.model.summary()

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        return self._net, {"history": self.history}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        self._net, self.history = module, extras["history"]


@with_params(params_for(options_of(Classification)))
class NNClassificationModel(NNModel):
    """Adds raw scores and probabilities as Vectors, and the likeliest class as a double.

    For two classes the raw scores are (-m, m), where m is the log-odds of class 1. Where the
    classes have names, it also adds the predicted name, and the class number of any label.
    """

    __module__ = "sparknorm.ml"
    _task_type = Classification

    @property
    def labels(self) -> list[Label] | None:
        """The classes, in the order in which predictions count. None for a net without names."""
        return self.model.labels


@with_params(params_for(options_of(Regression)))
class NNRegressionModel(NNModel):
    """Adds the net's output: a double, or a Vector or array where the label was one."""

    __module__ = "sparknorm.ml"
    _task_type = Regression
