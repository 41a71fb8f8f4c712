"""The sums of a classifier's rows, and the report that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.signature import object_array
from sparknorm.errors import DataError, SchemaError
from sparknorm.internal import internal
from sparknorm.models.evaluation import drawing
from sparknorm.models.evaluation.histogram import Histogram
from sparknorm.models.evaluation.ranking import Ranking, mean_over, ranked
from sparknorm.models.evaluation.report import Report
from sparknorm.models.evaluation.sums import Sums
from sparknorm.optim.fitting.labels import Label, class_numbers
from sparknorm.summaries.exact import ExactMoments

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Past this, ranking all rows once for each class would take longer than scoring them.
MOST_CLASSES_RANKED = 1000
_MOST_BINS, _FEWEST_BINS, _BINS_OF_ALL_CLASSES = 1 << 13, 1 << 10, 1 << 17
_MOST_CONFUSIONS = 1 << 20
_MOST_AUC_DOUBT = 5e-5
_CALIBRATION_BINS = 10
_MOST_CLASSES_PRINTED, _MOST_CLASSES_DRAWN = 20, 10


def class_sums(
    report: "ClassificationReport", labels: pa.Array, predictions: Array, probabilities: Array
) -> Sums:
    """The sums of these rows. `report` tells the classes, and the bins of any earlier pass."""
    if report.binary_classes is not None:
        predictions = predictions == report.binary_classes[1]
        probabilities = probabilities[:, report.binary_classes]
    rows, width = probabilities.shape
    truth, unknown_label = _places(report, labels, width)
    chosen = predictions.astype(np.int64)
    tallied = truth, chosen, chosen[truth == chosen]
    counts = np.array([np.bincount(places, minlength=width + 1) for places in tallied])

    of_truth = np.where(truth < width, probabilities[np.arange(rows), truth % width], 0)
    losses = -kernels.active().log(np.maximum(of_truth, np.finfo(np.float64).eps))
    judged = np.ones(rows, np.int64) if width == 2 else probabilities.argmax(axis=1)
    calibration = _calibration(probabilities[np.arange(rows), judged], truth == judged)
    moments = ExactMoments.joined([ExactMoments.of(losses[:, None]), calibration])

    pairs = np.column_stack([truth, chosen])
    histograms = [Histogram.of_keys(_MOST_CONFUSIONS, pairs, pairs, np.ones((rows, 1)))]
    limit = min(max(_BINS_OF_ALL_CLASSES // width, _FEWEST_BINS), _MOST_BINS)
    histograms += [
        ranked(limit, probabilities[:, place], truth == place, report.rankings.get(place))
        for place in _ranked_classes(width)
    ]
    return Sums(rows, 0, counts, moments, histograms, unknown_label)


def _ranked_classes(width: int) -> Sequence[int]:
    return [1] if width == 2 else range(width if width <= MOST_CLASSES_RANKED else 0)


def _places(
    report: "ClassificationReport", labels: pa.Array, width: int
) -> tuple[Array, str | None]:
    """Each label's column of the probabilities, or else `width`; and the least unknown label."""
    if pa.types.is_nested(labels.type):
        raise SchemaError(
            f"column {report.label!r} holds {labels.type}; a class label is text, a whole number "
            "or a boolean"
        )
    coded, both = labels.dictionary_encode(), report.binary_classes
    values = coded.dictionary.to_pylist()
    classes = report.class_names or range(max(both) + 1 if both else width)
    numbers = class_numbers(object_array(values), classes).astype(np.int64)
    if both is None:
        places = np.where(numbers < min(len(classes), width), numbers, width)
    else:
        places = np.select([numbers == both[0], numbers == both[1]], [0, 1], width)
    unknown = [value for value, place in zip(values, places, strict=True) if place == width]
    # One null makes floats of a pandas column of integers.
    texts = [str(v).removesuffix(".0") if isinstance(v, float) else str(v) for v in unknown]
    return places[coded.indices.to_numpy()], min(texts, default=None)


def _calibration(confidence: Array, is_hit: Array) -> ExactMoments:
    """Two cells for each bin of confidence: the confidences, and whether they came true."""
    bins = np.searchsorted(np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], confidence)
    both = np.column_stack([confidence, is_hit])
    return ExactMoments.joined([ExactMoments.of(both[bins == b]) for b in range(_CALIBRATION_BINS)])


@dataclass(frozen=True, eq=False, repr=False)
class ClassificationReport(Report):
    """For two classes, F1 and calibration are those of the second.

    For more, AUC and F1 are means over the classes, and calibration is that of the likeliest
    class. Labels that the model does not know count as wrong, and in F1 as one more class.
    """

    class_names: Sequence[Label] | None = None
    binary_classes: tuple[int, int] | None = None

    @property
    def metrics(self) -> dict[str, float | None]:
        labelled, predicted, right = self._sums.counts
        involved = labelled + predicted
        f1 = 2 * right / np.maximum(involved, 1)
        rows, confidence, frequency = self._calibration
        return {
            "accuracy": int(right.sum()) / self.rows,
            "auc": mean_over([r.auc() for r in self.rankings.values() if r.is_defined]),
            "f1": float(f1[1]) if self._width == 2 else mean_over(f1[involved > 0].tolist()),
            "log_loss": float(self._sums.moments.mean[0]),
            "calibration_error": math.fsum(rows * np.abs(confidence - frequency)) / self.rows,
        }

    def best_threshold(
        self, false_positive_cost: float = 1, false_negative_cost: float = 1
    ) -> float:
        if self._width != 2:
            return super().best_threshold()
        given = {
            "false_positive_cost": false_positive_cost,
            "false_negative_cost": false_negative_cost,
        }
        costs = [checks.checked("best_threshold", k, checks.number(0), given[k]) for k in given]
        if not self.rankings[1].is_defined:
            raise DataError(f"a threshold needs rows of both classes in column {self.label!r}")
        return self.rankings[1].best_threshold(*costs)

    def confusion(self, most_classes: int = 100) -> pd.DataFrame:
        """The confusion matrix of the most frequent classes, with a row for each label."""
        places = self._most_frequent(most_classes)
        cells = self._confusions
        matrix = np.reshape([cells.get(p, 0) for p in product(places, places)], (len(places), -1))
        names = list(map(self._name, places))
        return pd.DataFrame(matrix, names, names)

    def figure(self) -> "Figure":
        figure, (roc, precision, calibration, confusion) = drawing.panels(4)
        frequent = [1] if self._width == 2 else self._most_frequent(_MOST_CLASSES_DRAWN)
        curves = [(self._name(p), self.rankings[p]) for p in frequent if p in self.rankings]
        curves = [(name, ranking) for name, ranking in curves if ranking.is_defined]
        drawing.roc(roc, curves)
        drawing.precision_and_recall(precision, curves)
        judged = repr(self._name(1)) if self._width == 2 else "the likeliest class"
        drawing.calibration(calibration, judged, *self._calibration)
        if self.has_confusion:
            drawing.confusion(confusion, self.confusion(_MOST_CLASSES_DRAWN), self.class_count)
        return figure

    @property
    def class_count(self) -> int:
        """How many classes are the label or the prediction of some row."""
        return int(np.count_nonzero(self._sums.counts.sum(axis=0)))

    @property
    def unknown_rows(self) -> int:
        """How many rows have a label that the model does not know."""
        return int(self._sums.counts[0, -1])

    @property
    @internal
    def has_confusion(self) -> bool:
        return self._sums.histograms[0].exponent == 0

    @cached_property
    @internal
    def rankings(self) -> dict[int, Ranking]:
        if not self.rows:
            return {}
        rankings = map(Ranking.of, self._sums.histograms[1:])
        return dict(zip(_ranked_classes(self._width), rankings, strict=True))

    @internal
    def needs_finer_bins(self) -> bool:
        doubts = [ranking.auc_doubt() for ranking in self.rankings.values() if ranking.is_defined]
        return (mean_over(doubts) or 0) > _MOST_AUC_DOUBT

    @internal
    def unknown_labels(self) -> str:
        return (
            f"{self.unknown_rows:,} of {self.rows:,} rows have a label in column {self.label!r} "
            f"that the model does not know, such as {self._sums.unknown_label!r:.60}"
        )

    @internal
    def check_labels(self) -> None:
        if self.unknown_rows == self.rows:
            known = list(map(self._name, range(min(self._width, 10))))
            raise DataError(f"{self.unknown_labels()}; it knows {known}")

    def remarks(self) -> list[str]:
        unknown = [f"{self.unknown_labels()}; they count as wrong"] if self.unknown_rows else []
        return [*super().remarks(), *unknown]

    @property
    def _width(self) -> int:
        return int(self._sums.counts.shape[1]) - 1

    @property
    def _calibration(self) -> tuple[Array, Array, Array]:
        """The rows, the mean confidence and the share of hits, of each bin that has rows."""
        rows, means = self._sums.moments.count[1::2], self._sums.moments.mean[1:]
        return rows[rows > 0], means[::2][rows > 0], means[1::2][rows > 0]

    @property
    def _confusions(self) -> dict[tuple[int, ...], int]:
        if not self.has_confusion:
            raise DataError(f"the confusion matrix has over {_MOST_CONFUSIONS:,} cells with rows")
        cells = self._sums.histograms[0]
        return dict(zip(map(tuple, cells.keys.tolist()), cells.counts[:, 0].tolist(), strict=True))

    def _name(self, place: int) -> str:
        if place == self._width:
            return "(unknown)"
        number = self.binary_classes[place] if self.binary_classes else place
        names = self.class_names or ()
        return str(names[number] if number < len(names) else number)

    def _most_frequent(self, count: int) -> list[int]:
        involved = self._sums.counts[:2].sum(axis=0)
        places = np.argsort(-involved, kind="stable")[: min(count, self.class_count)]
        return sorted(places.tolist())

    def _details(self) -> Sequence[str]:
        if self.class_count <= _MOST_CLASSES_PRINTED:
            title = "Confusion matrix, with a row for each label and a column for each prediction:"
            return title, self.confusion().to_string()
        cells = self._confusions if self.has_confusion else {}
        wrong = sorted((-rows, pair) for pair, rows in cells.items() if pair[0] != pair[1])
        largest = [[*map(self._name, pair), -rows] for rows, pair in wrong[:_MOST_CLASSES_PRINTED]]
        table = pd.DataFrame(largest, columns=["Label", "Prediction", "Rows"])
        title = "The largest cells of the confusion matrix, off its diagonal:"
        return (title, table.to_string(index=False)) if largest else ()
