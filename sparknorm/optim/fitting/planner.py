"""Preparing a fit: the target, the encoder, the net, the loss and the settings.

The planner asks a `RowSource` for summaries of its rows and decides the rest, so the same rows give
the same plan whether they lie in arrays, in a frame or on a cluster.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from sparknorm import nn
from sparknorm.core.context import Value
from sparknorm.core.type_inference import probe
from sparknorm.errors import ConfigError, DataError, invalid_message
from sparknorm.nn.criteria import classification
from sparknorm.nn.criteria.predictions import are_named
from sparknorm.nn.tables.encoder import CodeEncoder, EnsembleNeeds, encoder_of
from sparknorm.nn.tables.growth import keep_new_texts, keyed_categories
from sparknorm.optim.data.hold_out import USUAL_COPIES, copies_together
from sparknorm.optim.data.inputs import training_dtype, trial_net
from sparknorm.optim.fitting import labels
from sparknorm.optim.fitting.checkpoint import encoder_like, net_in_earlier_format, or_as_stored
from sparknorm.optim.fitting.labels import ClassWeights, Label, Target
from sparknorm.optim.fitting.levelling import layer_to_level
from sparknorm.optim.fitting.recipe import (
    ACCURATE,
    QUICK,
    VIEWS,
    TargetScale,
    ensemble_net,
    fine_tuning,
    has_rare_class,
    single_net,
    with_level,
)
from sparknorm.optim.fitting.settings import FitSettings, History
from sparknorm.optim.fitting.trunk import Split, may_have_trunk, split_trunk
from sparknorm.optim.fitting.wild_labels import tamed_labels
from sparknorm.optim.rules.optimizers import Adam, Optimizer

if TYPE_CHECKING:
    from sparknorm.nn.tables.profile import Profile, Treatment

DEFAULT_PATIENCE = 5
_ROWS_TO_CALIBRATE, _MOST_TO_CALIBRATE = 3000, 0.25
# A label of more different whole numbers than this is taken for a quantity.
MOST_NUMBERED_CLASSES = 20
_ROWS_OF_A_NUMBERED_CLASS = 5


@dataclass(frozen=True)
class FitRequest:
    """What the user asked for.

    Args:
        net: The net to train. With `adds_default_net` it is an encoder, for a net to be built on.
        settings: The fields of `FitSettings` that the user set. A patience of 0 turns it off.
    """

    net: nn.Module
    classifies: bool
    settings: Mapping[str, Value]
    adds_default_net: bool = False
    learning_rate: float | None = None
    class_weights: ClassWeights | None = None
    has_threshold: bool = False
    preset: str = ACCURATE


@dataclass(frozen=True)
class FitPlan:
    """What to train, and how. With `chooses_criterion`, only the rows can tell the right loss."""

    net: nn.Module
    target: Target
    settings: FitSettings
    chooses_criterion: bool = False
    copies_together: int = USUAL_COPIES
    # The multipliers of the net are the recipe's, and must not steer a later fit.
    resets_multipliers: bool = False


class Trained(NamedTuple):
    """A trained net, with the loss that it was trained on."""

    module: nn.Module
    history: History
    criterion: nn.Criterion


class RowSource(Protocol):
    """The rows of a fit, wherever they lie."""

    @property
    def label(self) -> str:
        """The name of the label, for messages."""

    @property
    def is_strict(self) -> bool:
        """Whether an invalid row is an error. Otherwise it is left out."""

    @property
    def has_validation_marks(self) -> bool: ...

    def has_text_labels(self) -> bool: ...

    def label_counts(self, most: int) -> list[tuple[Label | float | None, int]]:
        """Each different label with its number of rows. `most` of them are enough."""

    def label_profile(self) -> Profile:
        """The profile of a label of numbers, over the rows that are not marked for validation."""

    def feature_names(self, encoder: nn.TableEncoder) -> list[str]:
        """The columns that an encoder may learn from."""

    def profiles(self, treatments: Mapping[str, Treatment], most_keys: int) -> dict[str, Profile]:
        """The profiles of columns, over the rows that have a label and are not marked."""

    def input_types(self, net: nn.Module, *, exact: bool = False) -> Value:
        """The types of the batches for `net`. Unless `exact`, a shape may be unknown."""

    def through(self, split: Split) -> Self:
        """These rows with the results of the split's trunk as their features."""

    def train(self, plan: FitPlan) -> Trained: ...


def plan_fit(request: FitRequest, rows: RowSource) -> FitPlan:
    net, defaults = request.net, dict[str, Value]()
    if not request.adds_default_net:
        training_dtype(net)
    encoder = encoder_of(net)
    # Names and types are checked before any pass over the rows.
    treatments = None
    if encoder is not None and not encoder.is_fitted:
        treatments = encoder.treatments_of(rows.feature_names(encoder))
    earlier, stored = net_in_earlier_format(request.settings.get("checkpoint_dir")), None
    if earlier is not None and encoder is not None and treatments is not None:
        stored = encoder_like(earlier, encoder, set(treatments))
    if stored is not None:  # That fit began before there were presets.
        request = dataclasses.replace(request, preset=QUICK)
    target = _target(request, rows)
    copies = USUAL_COPIES
    if treatments is not None:
        net, copies = _with_fitted_encoder(request, rows, treatments, target, stored)
    elif encoder is not None and keyed_categories(encoder):
        net = _with_new_texts(net, rows)
    if request.adds_default_net:
        assert isinstance(net, nn.TableEncoder)
        table_rows = net.codings[0].rows
        if request.preset == ACCURATE:
            net, defaults = ensemble_net(net, _width(request, target), target.class_sizes)
            if _needs_level(request, target):
                net = with_level(net, _width(request, target))
        else:
            net, defaults = single_net(net, _width(request, target), classifies=request.classifies)
        if isinstance(request.settings.get("criterion"), nn.Quantiles):
            # The share of new rows that a range holds is only as certain as there are such rows.
            share = min(_MOST_TO_CALIBRATE, _ROWS_TO_CALIBRATE / table_rows)
            defaults["validation_fraction"] = max(share, defaults["validation_fraction"] or 0)
    given = net
    if not request.adds_default_net and not request.settings.get("optimizer"):
        net, defaults = fine_tuning(net, request.learning_rate)
    types = rows.input_types(net)
    trial = trial_net(net, types)
    output = None if trial is None else probe(trial, types)
    criterion = criterion_of(request, net, types, output)
    classification.check_class_count(net, output, target.classes)
    settings = settings_of(request, rows, defaults, criterion or nn.CrossEntropy())
    copies = copies if earlier is None else 1
    return FitPlan(net, target, settings, criterion is None, copies, net is not given)


def run_fit(plan: FitPlan, rows: RowSource) -> Trained:
    """Train the plan's net. A trunk that learns nothing runs only once for each row."""
    takes_table = encoder_of(plan.net) is not None
    split = split_trunk(plan.net, rows.input_types(plan.net, exact=may_have_trunk(plan.net)))

    def after_trunk() -> Trained:
        assert split is not None
        rest = rows.through(split).train(dataclasses.replace(plan, net=split.rest))
        return rest._replace(module=split.joined(rest.module))

    if split is None:
        trained = rows.train(plan)
    else:
        trained = (
            after_trunk() if takes_table else or_as_stored(after_trunk, lambda: rows.train(plan))
        )
    if plan.resets_multipliers:
        trained.module.set_multipliers(lr_mult=1)
    levelled = layer_to_level(trained.module)
    if levelled is not None:
        levelled.name = None
    target = plan.target
    return Trained(
        target.finished(trained.module), trained.history, target.final(trained.criterion)
    )


def _target(request: FitRequest, rows: RowSource) -> Target:
    if request.classifies:
        return _class_target(request, rows)
    return Target(scale=label_scale(request, rows)) if request.adds_default_net else Target()


def _class_target(request: FitRequest, rows: RowSource) -> Target:
    """To a user's own net, numbers are class numbers, so they need no pass over the rows."""
    known = () if request.adds_default_net else classification.class_names_of(request.net) or ()
    has_named_numbers = are_named(known) and not isinstance(known[0], str)
    names_classes = request.adds_default_net or has_named_numbers or rows.has_text_labels()
    if not (names_classes or request.class_weights or request.has_threshold):
        return Target()
    found = rows.label_counts(labels.MOST_CLASSES + 3)
    counts = labels.class_counts(rows.label, found, rows.is_strict)
    if request.adds_default_net and len(counts) == 1:
        raise DataError(
            f"column {rows.label!r} holds only the label {min(counts)!r}; a classifier needs two"
        )
    is_for_classes = request.class_weights or request.has_threshold
    if request.adds_default_net and is_for_classes and not rows.has_text_labels():
        _check_is_no_quantity(rows.label, counts)
    classes = labels.classes_among(counts, known if names_classes else ())
    weights, pair = None, None
    if request.class_weights:
        weights = labels.label_weights(request.class_weights, counts, classes)
    # A net that knew more classes keeps them, though these rows have only two.
    if len(counts) == 2 < len(classes) and not (known or are_named(classes)):
        pair = int(min(counts)), int(max(counts))
    sizes = tuple(counts.get(name, 0) * (weights or {}).get(name, 1.0) for name in classes)
    return Target(classes if names_classes else None, weights, None, pair, sizes)


def _check_is_no_quantity(column: str, counts: Mapping[Label, int]) -> None:
    """An option of classifiers may be all that made this fit one."""
    total = sum(counts.values())
    if len(counts) > max(MOST_NUMBERED_CLASSES, total / _ROWS_OF_A_NUMBERED_CLASS):
        raise ConfigError(
            f"class weights and a threshold are for classes, but column {column!r} has "
            f"{len(counts):,} different numbers in {total:,} rows; to predict a number leave the "
            "option out, or else convert the label to text"
        )


def label_scale(request: FitRequest, rows: RowSource) -> TargetScale:
    """The label's mean and deviation, which are exact unless some labels are wild."""
    profile = rows.label_profile()
    found = [part for name, part in profile.items() if name == "number" or "scaled/" in name]
    if "lengths" in profile and len(profile["lengths"].keys) > 1:
        raise DataError(f"column {rows.label!r} has rows of different lengths")
    if not found or not found[0].count.all():
        raise DataError(f"column {rows.label!r} has no valid rows to train on")
    if rows.is_strict and profile["nulls"].value:
        raise DataError(invalid_message(rows.label, "holds NaN or a null"))
    mean, deviation, tamed = found[0].mean, found[0].deviation(), None
    if request.preset == ACCURATE and "number/0" in profile:
        tamed = tamed_labels(rows.label, profile["number/0"])
    if tamed is not None:
        mean, deviation = np.array([tamed.mean]), np.array([tamed.deviation])
    are_amounts = (found[0].lowest[0] if tamed is None else tamed.lowest) >= 0
    return TargetScale(mean, deviation, tamed, request.settings.get("criterion"), are_amounts)


def _needs_level(request: FitRequest, target: Target) -> bool:
    if target.scale is not None:
        return target.scale.needs_level
    return "criterion" not in request.settings and has_rare_class(target.class_sizes or ())


def _with_new_texts(net: nn.Module, rows: RowSource) -> nn.Module:
    """A copy whose fitted encoder knows the texts that are about to get label statistics."""
    net = net.clone()
    encoder = encoder_of(net)
    assert encoder is not None
    codings = {coding.column: coding for coding in keyed_categories(encoder)}
    for column, profile in rows.profiles(codings, encoder.max_categories).items():
        keep_new_texts(codings[column], profile)
    return net


def _with_fitted_encoder(
    request: FitRequest,
    rows: RowSource,
    treatments: Mapping[str, str | None],
    target: Target,
    stored: CodeEncoder | None,
) -> tuple[nn.Module, int]:
    """Also gives how many equal rows of this table count as duplicates."""
    net, seed = request.net.clone(), request.settings.get("seed", 0)
    encoder = encoder_of(net)
    assert encoder is not None
    if stored is not None:
        encoder.set_codings(stored.codings, stored.left_out, seed)
        return net, 1
    profiles = rows.profiles(treatments, encoder.max_categories)
    encoder.choose_codings(treatments, profiles, seed, _ensemble_needs(request, target))
    agreements = (_agreement(profiles[column]) for column in encoder.columns)
    return net, copies_together(encoder.codings[0].rows, agreements)


def _agreement(profile: Profile) -> float:
    """The chance that two rows have the same value in a column. For a tensor it counts as 0."""
    tally = next(
        (profile[part] for part in ("categories", "distinct", "time/0") if part in profile), None
    )
    counts = np.append([] if tally is None else tally.counts, profile["nulls"].value)
    return math.fsum(np.square(counts / max(counts.sum(), profile["rows"].value)))


def _ensemble_needs(request: FitRequest, target: Target) -> EnsembleNeeds | None:
    if not request.adds_default_net or request.preset != ACCURATE:
        return None
    if target.scale is not None:
        return EnsembleNeeds(VIEWS, len(target.scale.mean), of_classes=False)
    # Of two classes, the mean of the class number says everything.
    classes = len(target.classes or ())
    return EnsembleNeeds(VIEWS, classes if classes > 2 else 1, of_classes=classes > 2)


def _width(request: FitRequest, target: Target) -> int:
    """How many values the default net gives for a row."""
    if target.scale is not None:
        return target.scale.outputs
    is_binary = isinstance(request.settings.get("criterion"), nn.BinaryCrossEntropy)
    return 1 if is_binary else len(target.classes or ())


def criterion_of(
    request: FitRequest, net: nn.Module, types: Value, output: Value
) -> nn.Criterion | None:
    """The loss, or None where it depends on a width that only the rows can tell."""
    if "criterion" in request.settings:
        return nn.Criterion.parse(request.settings["criterion"])
    if not request.classifies:
        return nn.MSE()
    classification.check_default_is_trainable(net, types)
    meaning = classification.output_meaning(net, types)
    classification.check_reading(net, meaning, None)
    return None if output is None else classification.criterion_for(meaning, output)


def settings_of(
    request: FitRequest, rows: RowSource, defaults: Mapping[str, Value], criterion: nn.Criterion
) -> FitSettings:
    """What the user set, then the default net's `defaults`, and then the usual ones."""
    options: dict[str, Any] = {"patience": DEFAULT_PATIENCE, **defaults}
    if rows.has_validation_marks:
        options.pop("validation_fraction", None)
    options |= request.settings
    optimizer = Optimizer.parse(options.get("optimizer") or Adam())
    if request.learning_rate is not None:
        optimizer = dataclasses.replace(optimizer, lr=request.learning_rate)
    validates = rows.has_validation_marks or bool(options.get("validation_fraction"))
    if request.settings.get("patience") and not validates:
        raise ConfigError(
            "patience needs validation rows: mark them in a column, or set a validation fraction"
        )
    patience = (options["patience"] or None) if validates else None
    options.update(optimizer=optimizer, criterion=criterion, patience=patience)
    return FitSettings(**options)
