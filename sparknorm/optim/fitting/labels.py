"""From the labels of a table to what a net learns to give."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.errors import ConfigError, DataError, invalid_message
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.optim.fitting.recipe import TargetScale

Label: TypeAlias = str | int | bool
ClassWeights: TypeAlias = str | Mapping[str, float]

MOST_CLASSES = 25_000
BALANCED = "balanced"
# Whole numbers below this are class numbers however many of them the table lacks.
_FEW_CLASSES = 32


@dataclass(frozen=True)
class Target:
    """How a row's label becomes its target. By default the label is the target as it is.

    Args:
        classes: The target is the label's place among these, and the net gets their names.
        label_weights: A factor on the weight of the rows that have each label.
        scale: The target is the label at unit scale, and the net gets a layer that undoes that.
        binary_classes: The numbers of the only two labels, where there is room for more classes.
        class_sizes: The rows of each of the `classes`, times their label's weight.
    """

    classes: tuple[Label, ...] | None = None
    label_weights: Mapping[Label, float] | None = None
    scale: TargetScale | None = None
    binary_classes: tuple[int, int] | None = None
    class_sizes: tuple[float, ...] | None = None

    def finished(self, net: nn.Module) -> nn.Module:
        """`net`, or a copy that names its classes or gives the label's units."""
        if self.scale is not None:
            assert isinstance(net, nn.Sequential)
            return self.scale.restoring(net)
        if self.classes is not None and class_names_of(net) != self.classes:
            net = net.clone()
            net.class_names = self.classes
        return net

    def final(self, criterion: nn.Criterion) -> nn.Criterion:
        """The criterion that reads the `finished` net as `criterion` read the one in training."""
        return criterion if self.scale is None else self.scale.restored(criterion)

    def values(self, labels: Array) -> Array:
        """The targets of labels in memory, with NaN for one that is missing."""
        if self.classes is not None:
            return class_numbers(labels, self.classes)
        values = np.asarray(labels, np.float64)
        if self.scale is None:
            return values
        rows = values.reshape(len(values), len(self.scale.mean))
        if self.scale.tamed is not None:
            rows = self.scale.tamed.of(rows)
        return np.asarray((rows - self.scale.mean) / self.scale.divisor)

    def weights(self, labels: Array, row_weights: Array) -> Array:
        if self.label_weights is None:
            return row_weights
        return np.asarray(row_weights * [self.label_weights[label] for label in labels.tolist()])


def class_weights(value: object) -> object:
    """The check of class weights. Their keys become text, as JSON has no others."""
    if isinstance(value, str) and value == BALANCED:
        return value
    if not isinstance(value, Mapping):
        raise checks.ExpectedError(f'"{BALANCED}", or a dict from a label to its weight')
    return {_as_key(label): checks.number(0)(weight) for label, weight in value.items()}


def _as_key(label: object) -> str:
    is_whole = isinstance(label, float) and label.is_integer()
    return str(label).removesuffix(".0") if is_whole else str(label)


def is_missing(value: object) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip(" "))


def class_counts(
    column: str, value_counts: Iterable[tuple[Label | float | None, int]], strict: bool
) -> dict[Label, int]:
    """How many rows have each label. Null and NaN are errors if `strict`, and else left out."""
    counts: dict[Label, int] = {}
    gaps, fractions = [], []
    for value, count in value_counts:
        if value is None or is_missing(value):
            gaps.append(value)
        elif isinstance(value, str | int):
            counts[value] = count
        elif math.isfinite(value) and value == int(value):
            counts[int(value)] = counts.get(int(value), 0) + count
        else:
            fractions.append(value)
    if fractions:
        raise DataError(
            f"column {column!r} holds {min(fractions)}, which is not a class; to predict a number, "
            "use a regressor"
        )
    if len(counts) > MOST_CLASSES:
        raise DataError(f"column {column!r} has more than {MOST_CLASSES:,} different labels")
    if not counts:
        raise DataError(f"column {column!r} has no valid rows to train on")
    if strict and gaps:
        raise DataError(
            invalid_message(
                column,
                "holds NaN" if all(isinstance(gap, float) for gap in gaps) else "has a null row",
            )
        )
    return counts


def classes_among(labels: Iterable[Label], known: Sequence[Label] = ()) -> tuple[Label, ...]:
    """The classes of a net that has the `known` ones, and is to learn these labels.

    Known classes keep their numbers, unless all labels are new. Class numbers stay what they are,
    as in MLlib, even with some missing. Other labels are sorted.
    """
    names = sorted(labels)
    new = [name for name in names if name not in known]
    are_numbers = type(names[0]) is int and all(int(name) >= 0 for name in names)
    if not new or (are_numbers and int(names[-1]) < len(known)):
        return tuple(known) if not new else tuple(range(len(known)))
    if len(new) < len(names):
        return (*known, *new)
    if are_numbers and int(names[-1]) < max(2 * len(names), _FEW_CLASSES):
        return tuple(range(int(names[-1]) + 1))
    return tuple(names)


def as_compared(classes: Sequence[Label], *, with_text: bool) -> list[str] | list[int]:
    """The classes as a column of text, or else one of numbers, would spell them.

    Where the classes are words, a label that is a number must mean a class number.
    """
    if with_text:
        return [str(name) for name in classes]
    are_words = any(isinstance(name, str) and not name.lstrip("-").isdigit() for name in classes)
    return list(range(len(classes))) if are_words else [int(name) for name in classes]


def class_numbers(labels: Array, classes: Sequence[Label]) -> Array:
    """Each label's place in `classes`. An unknown label comes last, and a missing one is NaN."""
    values = labels.reshape(-1).tolist()
    is_text = any(isinstance(value, str) for value in values)
    places = {name: place for place, name in enumerate(as_compared(classes, with_text=is_text))}
    found = [np.nan if is_missing(y) else places.get(y, len(classes)) for y in values]
    return np.array(found, np.float64).reshape(labels.shape)


def label_weights(
    choice: ClassWeights, counts: Mapping[Label, int], classes: Sequence[Label]
) -> dict[Label, float]:
    """The weight of each label that occurs. Balanced ones give all labels the same total."""
    if isinstance(choice, str):
        share = sum(counts.values()) / len(counts)
        return {name: share / count for name, count in counts.items()}
    known = [_as_key(name) for name in (*classes, *counts)]
    unknown = choice.keys() - set(known)
    if unknown:
        hint = checks.suggestion(min(unknown), known)
        raise ConfigError(f"class weights: no row has the label {min(unknown)!r}; {hint}")
    return {name: choice.get(_as_key(name), 1.0) for name in counts}
