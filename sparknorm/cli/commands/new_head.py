"""Giving a trained model a new head, for `sparknorm train`."""

import dataclasses
import math
from typing import Any

from sparknorm import nn
from sparknorm.cli.io import catalog
from sparknorm.cli.io.inputs import Features
from sparknorm.cli.job import config, terminal
from sparknorm.core.context import arrays_in
from sparknorm.errors import ConfigError, DataError
from sparknorm.files import located
from sparknorm.formats.heads import trunk_of
from sparknorm.optim.fitting import labels
from sparknorm.spark.columns.labels import label_counts

_BATCH_SIZE = 64
# Epochs over stored features cost little, and a small table needs many of them.
_STEPS, _FEWEST_EPOCHS = 500, 10


def is_wanted(train: config.Train, net: nn.Module, path: str) -> bool:
    """By default a model from the hub gets one, and so does a wrapped one."""
    if train.new_head is not None:
        return train.new_head
    is_wrapped = any(layer.never_learns for layer in net.modules().values())
    return catalog.is_pretrained(located(path)) or (is_wrapped and not net.parameters())


def added(
    train: config.Train, given: nn.Module, features: Features
) -> tuple[config.Train, nn.Module]:
    """The options that suit such a fit, and the net, frozen, with a new head for its own."""
    df, classes, counts = features.table.df, None, {}
    if train.task == "classification":
        counts = labels.class_counts(
            train.label, label_counts(df, train.label, labels.MOST_CLASSES + 3), False
        )
        if len(counts) < 2:
            raise DataError(f"all rows have the label {min(counts)!r}; a classifier needs two")
        classes = labels.classes_among(list(counts))
    rows = sum(counts.values()) or df.count()
    trunk = trunk_of(given)
    trunk = given.clone() if trunk is None else trunk
    if len(trunk.signature(arrays_in(features.input_type(given))).outputs) > 1:
        raise ConfigError("the model has several outputs and no head, so a new one has no place")
    net = nn.Sequential(
        trunk.freeze(),
        nn.Flatten(),
        nn.LayerNorm(None, affine=False),  # With it, one learning rate suits any model's features.
        nn.Linear(None, len(classes) if classes else 1, weight_init=0, bias_init=0),
    )
    options: dict[str, Any] = {}
    if len(counts) == 2 < len(classes or ()):
        # Given a threshold and no names, a fit takes labels such as 1 and 2 for two classes.
        options["threshold"] = 0.5 if train.threshold is None else train.threshold
    else:
        net.class_names = classes
    size = train.batch_size or _BATCH_SIZE
    epochs = max(math.ceil(_STEPS / math.ceil(max(rows, 1) / size)), _FEWEST_EPOCHS)
    terminal.say(f"Training a new head on {rows:,} rows")
    options |= {"batch_size": size, "max_epochs": train.max_epochs or epochs}
    return dataclasses.replace(train, **options), net
