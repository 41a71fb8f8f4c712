"""From a classifier's output to raw scores, probabilities and the predicted class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.context import Value
from sparknorm.core.signature import Meaning
from sparknorm.errors import ShapeError
from sparknorm.nn.criteria.classification import criterion_for
from sparknorm.nn.criteria.losses import BinaryCrossEntropy, Criterion, ProbabilityCrossEntropy
from sparknorm.nn.layers.sums import sum_over


@dataclass(frozen=True)
class Classes:
    """Reads an output as `criterion` does, or without one as its `meaning` says.

    `wanted` chooses among the three results. With a `threshold`, the second of two classes is
    predicted where its probability is above that. `binary_classes` are the only two that occur,
    where the net has outputs for others too.
    """

    criterion: Criterion | None
    meaning: Meaning
    threshold: float | None = None
    binary_classes: tuple[int, int] | None = None
    wanted: Sequence[bool] = (True, True, True)

    def __call__(self, output: Value) -> Sequence[Array]:
        criterion = self.criterion or criterion_for(self.meaning, output)
        raw = criterion.main_output(output).astype(np.float64)
        raw = raw.reshape(len(raw), math.prod(raw.shape[1:]))
        probabilities = criterion.probabilities(output)
        if probabilities is None or math.prod(probabilities.shape[2:]) != 1:
            raise ShapeError(f"{criterion} does not give one class a row for this net")
        probabilities = probabilities.reshape(*probabilities.shape[:2]).astype(np.float64)
        if self.binary_classes is not None:
            both = list(self.binary_classes)
            # The tiny term decides a row whose two probabilities have both been rounded to 0.
            shares, probabilities = probabilities[:, both], np.zeros_like(probabilities)
            probabilities[:, both] = shares + np.finfo(np.float64).tiny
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
        columns = raw, probabilities, self._chosen(probabilities)
        return [column for column, wanted in zip(columns, self.wanted, strict=True) if wanted]

    def _chosen(self, probabilities: Array) -> Array:
        if self.threshold is None:
            return np.asarray(probabilities.argmax(axis=1))
        count = probabilities.shape[1]
        if count != 2 and self.binary_classes is None:
            raise ShapeError(f"a threshold needs two classes, but there are {count}")
        first, second = self.binary_classes or (0, 1)
        return np.where(probabilities[:, second] > self.threshold, second, first)


def are_named(classes: Sequence[Any] | None) -> bool:
    """Whether there are classes whose names are not just their numbers."""
    return any(type(name) is not int or name != i for i, name in enumerate(classes or ()))
