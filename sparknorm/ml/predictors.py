"""The models that training gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.ml import Model
from pyspark.sql import DataFrame

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.errors import ShapeError
from sparknorm.ml.bases import ModuleModel
from sparknorm.ml.params import NAME, NAMES, TensorParams, param
from sparknorm.nn import MSE, BinaryCrossEntropy, Criterion, Meaning, ProbabilityCrossEntropy
from sparknorm.nn.classification import criterion_for, output_meaning, warn_of_misreading
from sparknorm.nn.sums import sum_over
from sparknorm.optim.settings import History
from sparknorm.spark.columns import Source
from sparknorm.spark.inputs import float_type_of, source_for
from sparknorm.spark.scoring import Head
from sparknorm.spark.transform import add_columns
from sparknorm.spark.writer import TENSOR_TYPES, VECTOR, Output


class PredictorParams(TensorParams):
    featuresCol = param("featuresCol", NAME, "a Vector, array or scalar column", "features")
    featuresCols = param("featuresCols", NAMES, "scalar columns, read in this order as one vector")
    labelCol = param("labelCol", NAME, "the label; classes start at 0", "label")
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


class NNModel(PredictorParams, ModuleModel, Model):
    """A trained net. Its `history` has a dict for each epoch, with keys such as `loss`."""

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        self.history: History = []

    def _outputs(self, features: Source) -> tuple[list[Output], Head]:
        raise NotImplementedError

    def _transform(self, dataset: DataFrame) -> DataFrame:
        self._check_dataset(dataset)
        features = self._features(dataset, self.module)
        return add_columns(
            dataset,
            self.module,
            features,
            *self._outputs(features),
            skip=self._value("handleInvalid") == "skip",
            route=self._value("route"),
            engine=self._value("engine"),
        )

    def _stored(self) -> tuple[Module | None, dict[str, Any]]:
        module, extras = super()._stored()
        return module, extras | {"history": self.history}

    def _restore(self, module: Module | None, extras: dict[str, Any]) -> None:
        super()._restore(module, extras)
        self.history = extras["history"]


@dataclass(frozen=True)
class _Classes:
    """Reads an output as `criterion` does, or without one as its `meaning` says."""

    criterion: Criterion | None
    meaning: Meaning
    wanted: Sequence[bool] = (True, True, True)

    def __call__(self, output: Value) -> Sequence[Array]:
        criterion = self.criterion or criterion_for(self.meaning, output)
        raw = criterion.main_output(output).astype(np.float64)
        raw = raw.reshape(len(raw), math.prod(raw.shape[1:]))
        probabilities = criterion.probabilities(output)
        if probabilities is None or math.prod(probabilities.shape[2:]) != 1:
            raise ShapeError(f"{criterion} does not give one class a row for this net")
        probabilities = probabilities.reshape(*probabilities.shape[:2]).astype(np.float64)
        probabilities /= sum_over(probabilities, [1])
        if isinstance(criterion, ProbabilityCrossEntropy) or (
            isinstance(criterion, BinaryCrossEntropy) and not criterion.from_logits
        ):
            raw = probabilities
        elif probabilities.shape[1] == 2:
            # BinaryClassificationEvaluator ranks rows by the second score alone, so that must be
            # the margin between the classes, as in MLlib's LogisticRegression.
            margin = raw[:, 1:] - raw[:, :1] if raw.shape[1] == 2 else raw
            raw = np.hstack([-margin, margin])
        columns = raw, probabilities, probabilities.argmax(axis=1)
        return [column for column, wanted in zip(columns, self.wanted, strict=True) if wanted]


class NNClassificationModel(ClassifierParams, NNModel):
    """Adds raw scores and probabilities as Vectors, and the likeliest class as a double.

    For two classes the raw scores are (-m, m), where m is the log-odds of class 1.
    """

    __module__ = "sparknorm.ml"

    def _outputs(self, features: Source) -> tuple[list[Output], Head]:
        kinds = {"rawPredictionCol": VECTOR, "probabilityCol": VECTOR, "predictionCol": "double"}
        outputs = [Output(self._value(name), kind) for name, kind in kinds.items()]
        criterion = checks.optional(Criterion.parse)(self._value("criterion"))
        meaning = output_meaning(self.module, features.input_types)
        warn_of_misreading(self.module, meaning, criterion)
        head = _Classes(criterion, meaning, [bool(out.name) for out in outputs])
        return [out for out in outputs if out.name], head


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

    def _outputs(self, features: Source) -> tuple[list[Output], Head]:
        kind = self._value("predictionType")
        criterion = Criterion.parse(self._value("criterion") or MSE())
        return [Output(self._value("predictionCol"), kind)], _Estimates(criterion, kind == "double")
