"""A classifier's likeliest classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.module import Module
from sparknorm.core.signature import Meaning
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.foreign.features import gives_features
from sparknorm.frames.scorer import Head
from sparknorm.nn.criteria.classification import class_names_of, output_meaning
from sparknorm.nn.layers.activations import sigmoid, softmax


@dataclass(frozen=True)
class _Likeliest:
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


def likeliest_classes(net: Module, input_types: Value, count: int) -> Head:
    """A head that gives the numbers of the `count` likeliest classes, and their probabilities."""
    meaning, names = output_meaning(net, input_types), class_names_of(net)
    if meaning is Meaning.UNCLEAR:
        raise ConfigError(f"topK cannot rank the {meaning.value} that {net.label} gives")
    if names is None and gives_features(net):
        raise ConfigError(
            f"topK needs a classifier, but {net.label} gives embeddings or features; "
            "if they are class scores after all, set its class_names"
        )
    return _Likeliest(count, meaning, None if names is None else max(len(names), 2))
