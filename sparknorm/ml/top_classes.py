"""A classifier's likeliest classes, as a column."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm.arrays import Array
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.module import Module
from sparknorm.core.type_inference import Meaning
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.formats.heads import gives_features
from sparknorm.frames.outputs import Output
from sparknorm.ml.labels import by_class
from sparknorm.nn.criteria.classification import class_names_of, output_meaning
from sparknorm.nn.layers.activations import sigmoid, softmax
from sparknorm.spark.columns.sources import Source, quoted
from sparknorm.spark.scoring.transform import add_columns


@dataclass(frozen=True)
class _Likeliest:
    """A head that gives the numbers of the `count` likeliest classes, and their probabilities."""

    count: int
    meaning: Meaning
    classes: int | None

    def __call__(self, output: Value) -> Sequence[Array]:
        floats = [part for part in arrays_in(output) if part.dtype.kind == "f"]
        if not floats or sum(size > 1 for size in floats[0].shape[1:]) > 1:
            raise ShapeError("topK needs a net that gives one score for each class")
        values = floats[0].reshape(len(floats[0]), math.prod(floats[0].shape[1:])).astype(float)
        if values.shape[1] == 1:
            second = values if self.meaning is Meaning.PROBABILITIES else sigmoid(values)
            values = np.hstack([1 - second, second])
        elif self.meaning is not Meaning.PROBABILITIES:
            values = softmax(values, 1)
        if self.classes not in (None, values.shape[1]):
            raise ShapeError(f"the net has {self.classes} class names for {values.shape[1]} scores")
        best = np.argsort(-values, axis=1, kind="stable")[:, : self.count]
        return best, np.take_along_axis(values, best, axis=1)


def add_top_classes(
    df: DataFrame,
    module: Module,
    source: Source,
    name: str,
    count: int,
    *,
    skip: bool,
    route: str,
    engine: str | None,
) -> DataFrame:
    """Add `name`: an array of structs of a `label` (or class number) and a `probability`."""
    meaning, names = output_meaning(module, source.input_types), class_names_of(module)
    if meaning is Meaning.UNCLEAR:
        raise ConfigError(f"topK cannot rank the {meaning.value} that {module.label} gives")
    if names is None and gives_features(module):
        raise ConfigError(
            f"topK needs a classifier, but {module.label} gives embeddings or features; "
            "if they are class scores after all, set its class_names"
        )
    head = _Likeliest(count, meaning, None if names is None else max(len(names), 2))
    outputs = [Output("index", "array<bigint>"), Output("probability", "array<double>")]
    scored = add_columns(
        df, module, source, outputs, head, skip=skip, route=route, engine=engine, struct=name
    )
    both = quoted(name)
    labels = both["index"]
    if names is not None and names[1:]:
        labels = sf.transform(labels, lambda index: by_class(names, index))
    pairs = sf.arrays_zip(labels.alias("label"), both["probability"].alias("probability"))
    return scored.withColumn(name, pairs)
