"""What a net learns to give: class numbers with their weights, or a label at unit scale."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm import nn
from sparknorm.errors import DataError
from sparknorm.frames.reader import invalid_message
from sparknorm.ml import labels
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.nn.criteria.predictions import are_named
from sparknorm.optim.fitting.recipe import TargetScale
from sparknorm.spark.columns.sources import Source, element_of
from sparknorm.spark.statistics.profiles import profiles_of


class Target(NamedTuple):
    """`values` has a row's target and `weight` how much it counts.

    The default net gives `width` values a row, and is trained on labels that went through `scale`.
    """

    values: Source
    weight: Source | None
    classes: tuple[Any, ...] | None = None
    width: int = 0
    scale: TargetScale | None = None

    def finished(self, net: nn.Module) -> nn.Module:
        """`net`, or a copy that names its classes or gives the label's units."""
        if self.scale is not None:
            assert isinstance(net, nn.Sequential)
            return self.scale.restoring(net)
        if self.classes is not None and class_names_of(net) != self.classes:
            net = net.clone()
            net.class_names = self.classes
        return net


def doubles(df: DataFrame, name: str, handle_invalid: str) -> Source:
    return Source.of(df, name, handle_invalid=handle_invalid, dtype=np.float64)


def class_target(
    df: DataFrame,
    label: str,
    weight: Source | None,
    class_weights: str | Mapping[str, float] | None,
    own_net: nn.Module | None,
    handle_invalid: str,
) -> Target:
    """Numbers are class numbers to a user's `own_net`, so they take no pass over the table."""
    known = () if own_net is None else class_names_of(own_net) or ()
    has_named_numbers = are_named(known) and not isinstance(known[0], str)
    finds_classes = own_net is None or has_named_numbers or labels.holds_text(df, label)
    if not finds_classes and class_weights is None:
        return Target(doubles(df, label, handle_invalid), weight)
    counts = labels.count_labels(df, label, strict=handle_invalid == "error")
    classes = known if counts.keys() <= set(known) else labels.classes_among(list(counts))
    index = labels.label_index(df, label, classes)
    if class_weights is not None:
        factor = labels.by_class(labels.weights_by_class(class_weights, classes, counts), index)
        if weight is None:
            weight = labels.computed(label, factor, handle_invalid)
        elif weight.is_scalar:
            weight = labels.computed(weight.spec.names[0], factor * weight.column(), handle_invalid)
    if not finds_classes:
        return Target(doubles(df, label, handle_invalid), weight)
    if own_net is None and len(counts) == 1:
        raise DataError(
            f"column {label!r} holds only the label {min(counts)!r}; a classifier needs two"
        )
    return Target(labels.computed(label, index, handle_invalid), weight, classes, len(classes))


def scaled_target(df: DataFrame, values: Source, weight: Source | None) -> Target:
    """The label less its mean, over its deviation. Both are exact, and take one pass."""
    (label,), column = values.spec.names, values.converted()[0]
    profile = profiles_of(df, {label: "scaled"}, most_keys=1)[label]
    found = [part for name, part in profile.items() if name == "number" or "scaled/" in name]
    if "lengths" in profile and len(profile["lengths"].keys) > 1:
        raise DataError(f"column {label!r} has rows of different lengths")
    if not found or not found[0].count.all():
        raise DataError(f"column {label!r} has no valid rows to train on")
    if values.spec.strict and profile["nulls"].value:
        raise DataError(invalid_message(label, "holds NaN or a null"))
    scale = TargetScale(found[0].mean, found[0].deviation())
    mean, divisor = scale.mean.tolist(), scale.divisor.tolist()
    kind: st.DataType = st.DoubleType()
    if values.is_scalar:
        column = (column - mean[0]) / divisor[0]
    else:
        if values.is_vector:
            column = sf.when(values.columns[0].isNotNull(), vector_to_array(values.columns[0]))
        for _ in range(1, element_of(values.types[0])[1]):
            column = sf.flatten(column)
        column = sf.zip_with(column, labels.constants(mean), lambda y, center: y - center)
        column = sf.zip_with(column, labels.constants(divisor), lambda y, unit: y / unit)
        kind = st.ArrayType(kind)
    return Target(replace(values, columns=(column,), types=(kind,)), weight, None, len(mean), scale)
