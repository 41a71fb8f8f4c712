"""The models that training gives."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pyspark.ml import Model
from pyspark.sql import DataFrame

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.errors import SchemaError, ShapeError
from sparknorm.frames.outputs import TENSOR_TYPES, VECTOR, Output
from sparknorm.frames.scorer import Head, Scorer, chosen_engine
from sparknorm.internal import internal
from sparknorm.ml.bases import ModuleModel
from sparknorm.ml.frames import checked_frame, scored_columns, spec_for, warn_of_local_times
from sparknorm.ml.labels import by_class, frame_label_index, label_index
from sparknorm.ml.params import NAME, NAMES, TensorParams, param
from sparknorm.ml.summary import summary_of
from sparknorm.nn import MSE, Criterion
from sparknorm.nn.criteria.classification import class_names_of, output_meaning, warn_of_misreading
from sparknorm.nn.criteria.predictions import Classes, are_named
from sparknorm.optim.fitting.settings import History
from sparknorm.spark.columns.inputs import float_type_of, source_for
from sparknorm.spark.columns.sources import Source, matching, quoted, scratch_name
from sparknorm.spark.platform.session import checked_dataframe
from sparknorm.spark.scoring.transform import add_columns
from sparknorm.spark.statistics.scaler_reports import BIN_COLUMNS
from sparknorm.spark.statistics.table_drift import table_drift


class PredictorParams(TensorParams):
    featuresCol = param("featuresCol", NAME, "a Vector, array or scalar column", "features")
    featuresCols = param(
        "featuresCols",
        NAMES,
        "scalar columns, read in this order as one vector; or any columns for a TableEncoder, "
        "which by default takes all but the label",
    )
    labelCol = param("labelCol", NAME, "the column to predict", "label")
    predictionCol = param("predictionCol", NAME, "the column of predictions", "prediction")
    criterion = param(
        "criterion", Criterion.parse, "the loss; by default it suits what the net gives"
    )

    def _features(self, dataset: DataFrame, module: Module) -> Source:
        """The features, read in the float type of the net's parameters, as in training."""
        return source_for(
            module,
            dataset,
            self._input_columns("featuresCol", "featuresCols"),
            self._value("inputShape"),
            self._value("image"),
            self._value("handleInvalid"),
            float_type_of(module),
        )


class ClassifierParams(PredictorParams):
    rawPredictionCol = param(
        "rawPredictionCol", NAME, 'the net\'s scores; "" for none', "rawPrediction"
    )
    probabilityCol = param(
        "probabilityCol", NAME, 'class probabilities; "" for none', "probability"
    )
    predictedLabelCol = param(
        "predictedLabelCol",
        NAME,
        'for named classes, such as text labels: the predicted name; "" for none',
        "predictedLabel",
    )
    labelIndexCol = param(
        "labelIndexCol",
        NAME,
        "for named classes, in a table that has the label: its class number, which MLlib's "
        'evaluators take as their labelCol; "" for none',
        "labelIndex",
    )
    threshold = param(
        "threshold",
        checks.number(0, 1),
        "for two classes: predict the second where its probability is above this",
    )


class NNModel(PredictorParams, ModuleModel, Model):
    """A trained net. Its `history` has a dict for each epoch, with keys such as `loss`."""

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self.history: History = []

    def _outputs(self, input_types: Value) -> tuple[list[Output], Head]:
        raise NotImplementedError

    def _transform(self, dataset: DataFrame) -> DataFrame:
        self._check_dataset(dataset)
        features = self._features(dataset, self.module)
        return add_columns(
            dataset,
            self.module,
            features,
            *self._outputs(features.input_types),
            skip=self._value("handleInvalid") == "skip",
            route=self._value("route"),
            engine=self._value("engine"),
        )

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """What `transform` gives, for a pandas frame and without Spark. A Vector is an array."""
        checked_frame(frame, f"{type(self).__name__}.predict")
        warn_of_local_times(frame, self.module)
        columns = self._input_columns("featuresCol", "featuresCols")
        shape, image, invalid = map(self._value, ("inputShape", "image", "handleInvalid"))
        spec = spec_for(self.module, frame, columns, shape, image, invalid)
        outputs, head = self._outputs(spec.parts or None)
        engine = chosen_engine(self._value("engine"))
        added = scored_columns(frame, Scorer(self.module, spec, outputs, head, engine))
        scored = frame.assign(**added)
        return scored[scored[outputs[0].name].notna()] if invalid == "skip" else scored

    @internal
    def reading(self) -> dict[str, Any]:
        """How this stage reads the net's output, as JSON that goes with the net into MLflow."""
        if not self.hasParam("threshold"):
            return {"task": "regression", "criterion": self._value("criterion")}
        params = {name: self._value(name) for name in ("criterion", "threshold")}
        return {"task": "classification", **params}

    def drift(self, df: DataFrame, bins: bool = False) -> DataFrame:
        """For a net with a TableEncoder: how each column of `df` differs from the training rows.

        The report is that of `ScalerModel.drift`. Its unseen_share counts the values whose category
        or word has no slot of its own, as it was unseen or rare in the training.
        """
        report = table_drift(self.module, checked_dataframe(df, f"{type(self).__name__}.drift"))
        return report if bins else report.drop(*BIN_COLUMNS)

    def summary(self) -> str:
        """The label, what became of each column, the layers and the training, as text."""
        classes = class_names_of(self.module)
        return summary_of(self._value("labelCol"), self.module, classes, self.history)

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        module, extras = super()._stored()
        return module, extras | {"history": self.history}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        super()._restore(module, extras)
        self.history = extras["history"]


class NNClassificationModel(ClassifierParams, NNModel):
    """Adds raw scores and probabilities as Vectors, and the likeliest class as a double.

    For two classes the raw scores are (-m, m), where m is the log-odds of class 1. Where the
    classes have names, it also adds the predicted name, and the class number of any label.
    """

    __module__ = "sparknorm.ml"

    @property
    def labels(self) -> list[Any] | None:
        """The classes, in the order in which predictions count. None for a net without names."""
        names = class_names_of(self.module)
        return None if names is None else list(names)

    def _outputs(self, input_types: Value) -> tuple[list[Output], Head]:
        kinds = {"rawPredictionCol": VECTOR, "probabilityCol": VECTOR, "predictionCol": "double"}
        outputs = [Output(self._value(name), kind) for name, kind in kinds.items()]
        criterion = checks.optional(Criterion.parse)(self._value("criterion"))
        meaning = output_meaning(self.module, input_types)
        warn_of_misreading(self.module, meaning, criterion)
        wanted = [bool(out.name) for out in outputs]
        head = Classes(criterion, meaning, self._value("threshold"), wanted)
        return [out for out in outputs if out.name], head

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        classes, prediction = self.labels, self._value("predictionCol")
        if classes is None or not are_named(classes):
            return super().predict(frame)
        if not prediction:
            scratch = scratch_name()
            return self.copy().setParams(predictionCol=scratch).predict(frame).drop(columns=scratch)
        scored, label = super().predict(frame), self._value("labelCol")
        added = {self._value("predictedLabelCol"): scored[prediction].map(dict(enumerate(classes)))}
        if label in scored:
            added[self._value("labelIndexCol")] = frame_label_index(scored[label], classes)
        added.pop("", None)
        return scored.assign(**added)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        classes, prediction = self.labels, self._value("predictionCol")
        if classes is None or not are_named(classes):
            return super()._transform(dataset)
        if not prediction:
            scratch = scratch_name()
            return self.copy().setParams(predictionCol=scratch).transform(dataset).drop(scratch)
        scored, label = super()._transform(dataset), self._value("labelCol")
        added = {self._value("predictedLabelCol"): by_class(classes, quoted(prediction))}
        with suppress(SchemaError):  # New rows have no label.
            added[self._value("labelIndexCol")] = label_index(dataset, label, classes)
        added.pop("", None)
        for name in added:
            if matching(scored, name):
                raise SchemaError(f"the output column {name!r} already exists")
        return scored.select("*", *(column.alias(name) for name, column in added.items()))


@dataclass(frozen=True)
class _Estimates:
    criterion: Criterion
    scalar: bool

    def __call__(self, output: Value) -> Sequence[Array]:
        values = self.criterion.main_output(output)
        if self.scalar and math.prod(values.shape[1:]) != 1:
            raise ShapeError(f"the net gives rows of shape {values.shape[1:]}; set predictionType")
        return [values]


class NNRegressionModel(NNModel):
    """Adds the net's output: a double, or a Vector or array where the label was one."""

    __module__ = "sparknorm.ml"

    predictionType = param(
        "predictionType",
        checks.one_of("double", *TENSOR_TYPES),
        "double, vector, array<float> or array<double>; a fit sets it from the label",
        "double",
    )

    def _outputs(self, input_types: Value) -> tuple[list[Output], Head]:
        kind = self._value("predictionType")
        criterion = Criterion.parse(self._value("criterion") or MSE())
        return [Output(self._value("predictionCol"), kind)], _Estimates(criterion, kind == "double")
