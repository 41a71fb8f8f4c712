"""What a classifier's output means, decided once from its graph, and the loss that suits it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from sparknorm.core.context import Value, arrays_in
from sparknorm.core.graph import numbers_in
from sparknorm.core.module import Module
from sparknorm.core.signature import Meaning
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import meanings
from sparknorm.errors import ConfigError, SparknormWarning
from sparknorm.nn.containers.sequential import Sequential
from sparknorm.nn.criteria.losses import (
    BinaryCrossEntropy,
    Criterion,
    CrossEntropy,
    NegativeLogLikelihood,
    ProbabilityCrossEntropy,
)
from sparknorm.nn.layers.activations import Softmax


def output_meaning(net: Module, like: Value = None) -> Meaning:
    """The meaning of the net's first output, for inputs in the form of `like`."""
    graph = trace(net, like)
    return meanings(graph)[numbers_in(graph.outputs)[0]]


def class_names_of(net: Module) -> tuple[Any, ...] | None:
    """The net's `class_names`, or those of the part of a Sequential that gives its scores."""
    if net.class_names is None and isinstance(net, Sequential):
        for layer in reversed(net.layers):
            if (names := class_names_of(layer)) is not None or not layer.keeps_shape:
                return names
    return net.class_names


def check_class_count(net: Module, output: Value, classes: Sequence[Any] | None) -> None:
    """Refuse a net with too few outputs for the classes. More only get a warning.

    A fold of a cross-validation may lack a rare class that the net has room for.
    """
    if classes is None or output is None:
        return
    count = max(math.prod(arrays_in(output)[0].shape[1:]), 2)
    problem = f"{net.label} scores {count} classes, but there are {len(classes)} different labels"
    if count < len(classes):
        raise ConfigError(f"{problem}; give its last layer an output for each")
    if count > len(classes):
        warnings.warn(f"{problem}; the others will have no name", SparknormWarning, stacklevel=2)


def criterion_for(meaning: Meaning, output: Value) -> Criterion:
    """The loss for an output like this one: binary for one value a row, and else over classes."""
    if math.prod(arrays_in(output)[0].shape[1:]) != 1:
        by_meaning = {
            Meaning.PROBABILITIES: ProbabilityCrossEntropy(),
            Meaning.LOG_PROBABILITIES: NegativeLogLikelihood(),
        }
        return by_meaning.get(meaning, CrossEntropy())
    if meaning is Meaning.LOG_PROBABILITIES:
        raise ConfigError(
            "the net gives one log-probability a row; give it an output for each class, or remove "
            "the logarithm"
        )
    return BinaryCrossEntropy(from_logits=meaning is not Meaning.PROBABILITIES)


def check_default_is_trainable(net: Module, like: Value = None) -> None:
    """Refuse a net whose output is that of one Softmax, whatever shape it is then given."""
    graph = trace(net, like)
    writer = graph.writers.get(numbers_in(graph.outputs)[0])
    while writer and isinstance(writer.inputs, int) and not isinstance(writer.module, Softmax):
        passes_on = all(writer.module.output_meaning(given) is given for given in Meaning)
        writer = graph.writers.get(writer.inputs) if passes_on else None
    if writer and isinstance(writer.module, Softmax):
        raise ConfigError(
            "the net ends in Softmax, which the loss would apply again: "
            "remove it, or use LogSoftmax"
        )


def check_reading(net: Module, meaning: Meaning, criterion: Criterion | None) -> None:
    """Refuse to guess what an output means, and warn where the chosen criterion misreads it."""
    if meaning is Meaning.UNCLEAR and criterion is None:
        raise ConfigError(
            f"{net.label} gives {meaning.value}, which could be scores or probabilities; set "
            "criterion to say which"
        )
    takes_scores = type(criterion) is CrossEntropy or (
        type(criterion) is BinaryCrossEntropy and criterion.from_logits
    )
    if meaning is Meaning.PROBABILITIES and takes_scores:
        problem = f"gives probabilities, which {criterion} squashes again; leave criterion unset"
        warnings.warn(f"{net.label} {problem}", SparknormWarning, stacklevel=3)
