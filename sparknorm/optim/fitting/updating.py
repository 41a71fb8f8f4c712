"""Planning the update of a table's trained net with new rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from sparknorm import nn
from sparknorm.core import tree
from sparknorm.core.type_inference import probe, unsized_layers
from sparknorm.errors import ConfigError, DataError
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.nn.tables.background import background
from sparknorm.nn.tables.coder import Layout
from sparknorm.nn.tables.growth import Grown, grown
from sparknorm.optim.fitting import labels, planner
from sparknorm.optim.fitting.checkpoint import net_in_earlier_format
from sparknorm.optim.fitting.planner import FitPlan, FitRequest, RowSource
from sparknorm.optim.fitting.recipe import LABEL_UNITS, TargetScale, batch_size_for
from sparknorm.optim.rules.optimizers import Adam
from sparknorm.optim.rules.schedules import Cosine
from sparknorm.optim.step.rehearsal import Rehearsing

_RATE, _FEWEST_STEPS, _FEWEST_EPOCHS = 1.5e-3, 200, 5
_FEWEST_ECHOES, _ECHOES_OF_A_BATCH = 2, 64
_FEWEST_STAND_INS, _MOST_STAND_INS, _STAND_IN_CODES = 32, 2048, 1 << 20
_SHARE_TO_CALIBRATE = 0.25


class UnknownLabelError(DataError):
    """The new rows have a class that the net has no output for."""


def can_update(net: nn.Module) -> bool:
    if not isinstance(net, nn.Sequential) or len(net) < 2 or unsized_layers(net):
        return False
    return isinstance(net[0], nn.TableEncoder) and isinstance(net[1], nn.Linear | nn.EnsembleLinear)


def means_update(request: FitRequest) -> bool:
    """Whether a fit was given the net of a fitted table model, and no optimizer of its own."""
    net, settings = request.net, request.settings
    if not can_update(net) or settings.get("optimizer"):
        return False
    is_trained = class_names_of(net) if request.classifies else net.layers[-1].name == LABEL_UNITS
    return bool(is_trained) and net_in_earlier_format(settings.get("checkpoint_dir")) is None


@dataclass(frozen=True)
class _Target(labels.Target):
    """The target of a net that trains for `whole`, whose `criterion` may be calibrated."""

    whole: nn.Module = field(kw_only=True)
    criterion: nn.Criterion = field(kw_only=True)
    trained_on: nn.Criterion = field(kw_only=True)

    def finished(self, net: nn.Module) -> nn.Module:
        spec, arrays, classes = tree.flatten(self.whole)
        learned = tree.flatten(net).arrays
        whole: nn.Module = tree.unflatten(
            spec, {path: learned.get(path, array) for path, array in arrays.items()}, classes
        )
        return whole.evaluate()

    def final(self, criterion: nn.Criterion) -> nn.Criterion:
        return self.criterion if criterion == self.trained_on else super().final(criterion)


def plan_update(
    request: FitRequest, rows: RowSource, binary_classes: tuple[int, int] | None
) -> FitPlan:
    net = request.net
    assert isinstance(net, nn.Sequential)
    old, reader, layers, types = net[0], net[1], list(net.clone()), rows.input_types(net)
    assert isinstance(old, nn.TableEncoder)
    assert isinstance(reader, nn.Linear | nn.EnsembleLinear)
    criterion = planner.criterion_of(request, net, types, probe(net, types))
    assert criterion is not None
    target, trained_on = labels.Target(), criterion
    if request.classifies:
        target = _class_target(request, rows, binary_classes)
    elif layers[-1].name == LABEL_UNITS:
        target = labels.Target(scale=_scale(request, rows, layers.pop()))
        if isinstance(layers[-1], nn.Exp):
            layers.pop()
            criterion, trained_on = _as_poisson(criterion, False), _as_poisson(criterion, True)
    defaults: dict[str, object] = {}
    if isinstance(trained_on, nn.Quantiles) and not trained_on.offsets:
        defaults = {"validation_fraction": _SHARE_TO_CALIBRATE}
    elif isinstance(trained_on, nn.Quantiles) and target.scale is not None:
        # The loss must see the offsets, or the net would learn again what they already correct.
        offsets = np.array(trained_on.offsets) / float(target.scale.divisor[0])
        trained_on = replace(trained_on, offsets=offsets.tolist())
    profiles = rows.profiles({coding.column: coding for coding in old.codings}, old.max_categories)
    if not all(profiles.values()) or not (count := profiles[old.columns[0]]["rows"].value):
        raise DataError("there are no rows to train on")
    growth = grown(old, reader, profiles)
    whole = net.clone()
    whole.layers = (growth.encoder, growth.reader, *whole.layers[2:])
    student = _student(old, growth, layers[2:])
    student.share = count / growth.encoder.codings[0].rows
    student.echoes = max(_FEWEST_ECHOES, _ECHOES_OF_A_BATCH // count)
    batch_size = batch_size_for(count)
    epochs = max(math.ceil(_FEWEST_STEPS / math.ceil(count / batch_size)), _FEWEST_EPOCHS)
    # Adam's steps are as long for a faint gradient, so few rows need a lower rate.
    rate = _RATE * math.sqrt(student.share)
    optimizer = Adam(rate, betas=(0.9, 0.99), schedule=Cosine(warmup=20))
    defaults |= {"optimizer": optimizer, "batch_size": batch_size, "max_epochs": epochs}
    settings = planner.settings_of(request, rows, defaults, trained_on)
    target = _Target(**vars(target), whole=whole, criterion=criterion, trained_on=trained_on)
    return FitPlan(student, target, settings)


def _student(old: nn.TableEncoder, growth: Grown, rest: list[nn.Module]) -> Rehearsing:
    """The net to train. What only all rows could tell anew, such as batch statistics, is frozen."""
    student = Rehearsing(growth.encoder.clone(), growth.reader.clone(), *rest)
    for layer in student.modules().values():
        if isinstance(layer, nn.BatchNorm | nn.EnsembleMean):
            layer.freeze()
        elif isinstance(layer, nn.EnsembleLinear):
            layer.sparsity = ()
    layout = Layout(old.codings)
    count = min(max(_STAND_IN_CODES // layout.code_count, _FEWEST_STAND_INS), _MOST_STAND_INS)
    student.stand_ins, student.slot_ends = background(old, count).fixed, layout.slot_ends
    student.new_rows, student.new_features = growth.new_rows, growth.new_features
    return student


def _class_target(
    request: FitRequest, rows: RowSource, binary_classes: tuple[int, int] | None
) -> labels.Target:
    found = rows.label_counts(labels.MOST_CLASSES + 3)
    counts = labels.class_counts(rows.label, found, rows.is_strict)
    classes = class_names_of(request.net)
    known = binary_classes or classes
    if known is not None:
        unknown = counts.keys() - labels.as_compared(known, with_text=rows.has_text_labels())
        if unknown:
            raise UnknownLabelError(
                f"column {rows.label!r} holds the label {min(unknown)!r}, which the model does not "
                "know; an update cannot add a class, so fit a new model on all rows"
            )
    choice = request.class_weights
    weights = labels.label_weights(choice, counts, classes or ()) if choice else None
    return labels.Target(classes, weights, binary_classes=binary_classes)


def _scale(request: FitRequest, rows: RowSource, units: nn.Module) -> TargetScale:
    """The scale that the layer `units` undoes."""
    new, width = planner.label_scale(request, rows), len(units.weight)
    if new.outputs != width:
        raise ConfigError(
            f"the net gives {width} values a row, but column {rows.label!r} needs {new.outputs}; "
            "a net with quantiles needs its quantiles again, which the model's update knows"
        )
    if not units.weight.any():
        raise DataError("the model was fitted to a constant label, so fit a new one on all rows")
    mean, deviation = (x[: len(new.mean)].astype(np.float64) for x in (units.bias, units.weight))
    return TargetScale(mean, deviation, new.tamed)


def _as_poisson(criterion: nn.Criterion, from_log: bool) -> nn.Criterion:
    """The loss of a net that gives the exponential of what it learns."""
    if isinstance(criterion, nn.Quantiles):
        return replace(criterion, criterion=_as_poisson(criterion.criterion, from_log))
    own = criterion if isinstance(criterion, nn.Poisson) else nn.Poisson()
    return replace(own, from_log=from_log)
