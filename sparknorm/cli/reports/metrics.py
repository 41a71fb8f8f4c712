"""How good a model's predictions are, computed where the rows are."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as sf

from sparknorm.arrays import Array
from sparknorm.errors import DataError

# Past this, ranking all rows once for each class would take longer than scoring them.
MOST_CLASSES_RANKED = 100
_CURVE_POINTS = 100
_SAMPLED_ROWS = 5000


@dataclass(frozen=True)
class ClassMetrics:
    """`confusion` counts rows by (label, prediction). `curves` has each class's ROC points."""

    classes: Sequence[Any]
    confusion: dict[tuple[int, int], int]
    areas: dict[int, float]
    curves: dict[int, Array]

    @property
    def present(self) -> list[int]:
        """The classes that are a label or a prediction of some row."""
        return sorted({place for pair in self.confusion for place in pair})

    def name(self, place: int) -> str:
        return str(self.classes[place]) if place < len(self.classes) else "(unknown)"

    def most_frequent(self, count: int) -> list[int]:
        """So many of the `present` classes, in their order."""
        involved = self._involved()
        return sorted(sorted(involved, key=lambda place: (-involved[place], place))[:count])

    def matrix(self, places: Sequence[int]) -> list[list[int]]:
        return [[self.confusion.get((label, given), 0) for given in places] for label in places]

    def _involved(self) -> dict[int, int]:
        """How often each class is a label, plus how often it is a prediction."""
        involved: dict[int, int] = defaultdict(int)
        for (label, given), count in self.confusion.items():
            involved[label] += count
            involved[given] += count
        return involved

    def scores(self) -> dict[str, Any]:
        """For two classes, F1 is that of the second. For more, AUC and F1 are means over them."""
        involved = self._involved()
        right = {place: self.confusion.get((place, place), 0) for place in involved}
        f1 = {place: 2 * right[place] / involved[place] for place in sorted(involved)}
        rows = sum(self.confusion.values())
        return {
            "rows": rows,
            "accuracy": sum(right.values()) / rows,
            "auc": float(np.mean(list(self.areas.values()))) if self.areas else None,
            "f1": f1.get(1, 0.0) if len(self.classes) == 2 else float(np.mean(list(f1.values()))),
        }


def class_metrics(scored: DataFrame, classes: Sequence[Any]) -> ClassMetrics:
    """`scored` has the columns label, prediction and probability, and no null."""
    pairs = scored.groupBy("label", "prediction").count().collect()
    confusion = {(int(label), int(given)): count for label, given, count in pairs}
    if not confusion:
        raise DataError("no row has both a label and a prediction")
    if len(classes) > MOST_CLASSES_RANKED:
        return ClassMetrics(classes, confusion, {}, {})
    by_class = scored.select("label", sf.posexplode(vector_to_array(sf.col("probability"))))
    by_class = by_class.where("pos = 1") if len(classes) == 2 else by_class
    hit = (sf.col("label") == sf.col("pos")).cast("double")
    ties = by_class.groupBy("pos", "col").agg(
        sf.sum(hit).alias("hits"), sf.sum(1 - hit).alias("others")
    )
    so_far, whole = Window.partitionBy("pos").orderBy(sf.desc("col")), Window.partitionBy("pos")
    shares = {
        name: sf.try_divide(sf.sum(count).over(so_far), sf.sum(count).over(whole))
        for name, count in (("found", "hits"), ("mistaken", "others"))
    }
    step = {
        name: sf.try_divide(sf.col(count), sf.sum(count).over(whole))
        for name, count in (("rise", "hits"), ("run", "others"))
    }
    # Each group of tied scores adds one trapezoid to the area, so that is exact.
    points = (
        ties.withColumns(shares | step)
        .dropna()
        .groupBy("pos", sf.ceil((sf.col("found") + sf.col("mistaken")) * _CURVE_POINTS))
        .agg(sf.expr("sum(run * (found - rise / 2))"), sf.max("mistaken"), sf.max("found"))
        .collect()
    )
    areas, curves = defaultdict(list), defaultdict(list)
    for place, _, area, *point in sorted(points):
        areas[place].append(area)
        curves[place].append(point)
    return ClassMetrics(
        classes,
        confusion,
        {place: math.fsum(parts) for place, parts in areas.items()},
        {place: np.array([(0, 0), *curve]) for place, curve in curves.items()},
    )


def regression_scores(scored: DataFrame) -> dict[str, Any]:
    """`scored` has the columns label and prediction, and no null. R² needs labels that vary."""
    error = sf.col("prediction") - sf.col("label")
    means = sf.avg(error * error), sf.avg(sf.abs(error)), sf.var_pop("label")
    rows, squared, absolute, variance = scored.agg(sf.count("*"), *means).collect()[0]
    if not rows:
        raise DataError("no row has both a label and a prediction")
    r2 = 1 - squared / variance if variance else None
    return {"rows": rows, "rmse": math.sqrt(squared), "mae": absolute, "r2": r2}


def sampled_pairs(scored: DataFrame) -> Array:
    """(label, prediction) for some thousands of rows, which their hashes choose."""
    pairs = scored.select("label", "prediction").orderBy(sf.xxhash64("label", "prediction"))
    return np.array(pairs.limit(_SAMPLED_ROWS).collect())
