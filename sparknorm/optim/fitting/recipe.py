"""The net and the options for a table, and those for fine-tuning, where the user gives none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.errors import ConfigError
from sparknorm.foreign.text import Tokenized
from sparknorm.nn.tables.label_statistics import LabelStatistics
from sparknorm.optim.fitting.levelling import TO_LEVEL
from sparknorm.optim.fitting.wild_labels import Tamed
from sparknorm.optim.rules.optimizers import Adam, AdamW
from sparknorm.optim.rules.schedules import Cosine

PRESETS = ACCURATE, QUICK = "accurate", "quick"
# How many bins of a number each member of the ensemble sees, besides its z-score. No one number
# suits every table, and members that differ so make different errors.
VIEWS = (0, 3, 6, 12, 24, 48)
# How hard each member drops features. That helps where many are noise, and harms where none is.
_SPARSITY = (1.0, 0.0, 0.0, 1.0, 0.0, 0.7)
# The name of a default regressor's last layer.
LABEL_UNITS = "label_units"
# Below this, a tenth of the rows is too few to tell a better epoch from a luckier one.
_FEWEST_ROWS_TO_VALIDATE = 1000
_FEWEST_ROWS_TO_STOP = 200
# A classifier that nothing stops grows far too sure, so it validates on fewer if its classes allow.
_FEWEST_ROWS_OF_CLASSES, _ROWS_OF_A_CLASS = 50, 15
_RARE_SHARE = 0.02
_MOST_VALIDATION_ROWS = 50_000
_FEWEST_STEPS = 200
# Width times depth of MiniLM, and its rate. The published rates of BERT and of BERT-large are
# lower by about as much as those are larger.
_SMALL_ENCODER, _SMALL_ENCODER_RATE = 384 * 6, 1.5e-4
_HEAD_RATE = 1.5e-3


class DefaultNet(NamedTuple):
    """The default net, and the fields of `FitSettings` that go with it."""

    net: nn.Sequential
    options: dict[str, Any]


def ensemble_net(
    encoder: nn.TableEncoder, outputs: int, class_sizes: Sequence[float] | None
) -> DefaultNet:
    """A narrow net like `single_net` for each of the fitted encoder's views, side by side.

    Without `class_sizes` it is a regressor.
    """
    rows, is_binary = encoder.codings[0].rows, class_sizes is not None and outputs <= 2
    width, rate = (64, 8e-3) if outputs <= 2 else (128, 3e-3)
    optimizer = AdamW(rate, betas=(0.9, 0.99), schedule=Cosine(warmup=20))
    options = _options(rows, 700 if is_binary else 2200, 5, optimizer, decay=4.0)
    # Label statistics and fine bins fit the noise of a small table, unless validation stops them.
    if _fewest_rows_to_stop(class_sizes) <= rows < _FEWEST_ROWS_TO_VALIDATE:
        options["validation_fraction"] = min(0.1 * _FEWEST_ROWS_TO_VALIDATE / rows, 0.2)
    # By about this share of a step, the noise of the rows pushes a useless feature's weights.
    noise = math.sqrt(min(options["batch_size"] / rows, 0.2))
    own = encoder.view_widths or (0,) * len(VIEWS)
    sparsity = tuple(strength * noise for strength in _SPARSITY)
    # An embedding that learns as fast as the layers above it soon knows its few rows by heart.
    layers: list[nn.Module] = [_without_labels(encoder).set_multipliers("weight", lr_mult=0.3)]
    for dropout in (0.15, 0.15) if class_sizes else (min(400 / rows, 0.15), 0):
        layers.append(nn.EnsembleLinear(None, own, width, False, sparsity=sparsity))
        layers += [nn.BatchNorm(None), nn.ReLU(), *[nn.Dropout(dropout)] * bool(dropout)]
        own, sparsity = (width,) * len(own), ()
    layers += [nn.EnsembleLinear(None, own, outputs), nn.EnsembleMean(len(own))]
    if class_sizes:
        layers.append(_class_priors(class_sizes, outputs))
    return DefaultNet(nn.Sequential(*layers), options)


def _fewest_rows_to_stop(class_sizes: Sequence[float] | None) -> int:
    if class_sizes is None:
        return _FEWEST_ROWS_TO_STOP
    wanted = _ROWS_OF_A_CLASS * sum(size > 0 for size in class_sizes)
    return min(max(wanted, _FEWEST_ROWS_OF_CLASSES), _FEWEST_ROWS_TO_STOP)


def with_level(net: nn.Sequential, outputs: int) -> nn.Sequential:
    """The ensemble, ending in a frozen `Scale` by which the fit will level it."""
    layers = list(net)
    if not isinstance(layers[-1], nn.Scale):
        layers.append(nn.Scale(outputs).freeze())
    layers[-1].name = TO_LEVEL
    return nn.Sequential(*layers)


def has_rare_class(class_sizes: Sequence[float]) -> bool:
    """Whether there are two classes, and one of them is rare."""
    sizes = [size for size in class_sizes if size]
    return len(sizes) == 2 and min(sizes) < _RARE_SHARE * sum(sizes)


def _without_labels(encoder: nn.TableEncoder) -> nn.TableEncoder:
    """A copy for a new net. An encoder from an earlier fit may have counted another label."""
    copy, old = encoder.clone(), encoder.statistics
    if old is not None and not old.frozen:
        copy.statistics = LabelStatistics(old.crosses, old.sums, old.of_classes, old.times)
    return copy


def _class_priors(sizes: Sequence[float], outputs: int) -> nn.Scale:
    """A frozen layer that adds the logarithm of each class's share to its score.

    The members then spend neither steps nor weights on learning that a class is rare.
    """
    # Rounded, since the last bits of a logarithm vary with the system.
    scores = np.array([round(math.log(max(size / (sum(sizes) or 1), 1e-9)), 2) for size in sizes])
    priors = nn.Scale(outputs).freeze()
    priors.bias = scores if outputs == len(scores) else scores[-1:] - scores[0]
    return priors


def single_net(encoder: nn.TableEncoder, outputs: int, *, classifies: bool) -> DefaultNet:
    """Two batch-norm layers after a fitted `encoder`. A fit draws their weights from its seed.

    Labels are noisier than quantities, so a classifier gets more dropout and fewer steps.
    """
    rows = encoder.codings[0].rows
    width = 128 if rows < 200_000 and outputs <= 64 else 256
    layers: list[nn.Module] = [_without_labels(encoder)]
    # Dropout just before a regressor's output would be noise in its predictions.
    for rate in (0.2, 0.2) if classifies else (min(1000 / rows, 0.2), 0):
        layers += [nn.Linear(None, width, bias=False), nn.BatchNorm(None), nn.ReLU()]
        layers += [nn.Dropout(rate)] if rate else []
    net = nn.Sequential(*layers, nn.Linear(None, outputs))
    steps = 1500 if classifies and outputs <= 2 else 3600
    return DefaultNet(net, _options(rows, steps, 8, AdamW(3e-3, schedule=Cosine()), decay=5.0))


def fine_tuning(net: nn.Module, rate: float | None) -> tuple[nn.Module, dict[str, Any]]:
    """The net to train and its options, since the usual rate would ruin a pretrained encoder.

    The net is a copy in which the head learns faster, unless the user chose a rate or multipliers.
    """
    sizes = [
        part.tokens.dim * len(part.layers)
        for part in net.modules().values()
        if isinstance(part, nn.TransformerEncoder)
        and not all(layer.frozen for _, layer, _ in part.parameter_slots())
    ]
    if not sizes:
        return net, {}
    low = _SMALL_ENCODER_RATE * min(_SMALL_ENCODER / max(sizes), 1)
    if rate is None and not any(part.multipliers for part in net.modules().values()):
        net = net.clone().set_multipliers(lr_mult=_HEAD_RATE / low)
        for part in net.modules().values():
            if isinstance(part, nn.TransformerEncoder | Tokenized):
                part.set_multipliers(lr_mult=1)
    optimizer = Adam(low, schedule=Cosine(warmup=0.5, unit="epoch"))
    return net, {"optimizer": optimizer, "batch_size": 32, "max_epochs": 4}


def batch_size_for(rows: int) -> int:
    return min(max(1 << (2 * math.isqrt(rows)).bit_length() - 1, 32), 4096)


def _options(
    rows: int, wanted_steps: int, fewest_epochs: int, optimizer: AdamW, decay: float
) -> dict[str, Any]:
    batch_size = batch_size_for(rows)
    batches = math.ceil(rows / batch_size)
    fewest = max(math.ceil(_FEWEST_STEPS / batches), fewest_epochs if rows < 5_000_000 else 4)
    epochs = max(min(wanted_steps // batches, 30), fewest)
    # Over a fit of any length, decay takes about the same share of the initial weights.
    by_step = min(decay / (optimizer.lr * epochs * batches), 2.0)
    validates = rows >= _FEWEST_ROWS_TO_VALIDATE
    return {
        "optimizer": replace(optimizer, weight_decay=by_step),
        "batch_size": batch_size,
        "max_epochs": epochs,
        # At a high rate the validation loss is noisy, so a fit stops only once the rate is low.
        "patience": epochs * 4 // 5,
        "validation_fraction": min(0.1, _MOST_VALIDATION_ROWS / rows) if validates else None,
    }


class TargetScale:
    """A regressor trains on (label - mean) / divisor, and `restoring` undoes that in the model.

    With `tamed`, a wild label first takes the place of the nearest that is not. For a Poisson
    `criterion`, labels are only divided by their mean, and the net learns a logarithm.
    `are_amounts` says that no label is below 0.
    """

    def __init__(
        self,
        mean: Array,
        deviation: Array,
        tamed: Tamed | None = None,
        criterion: nn.Criterion | None = None,
        are_amounts: bool = False,
    ) -> None:
        self.tamed, self.outputs = tamed, len(mean)
        if isinstance(criterion, nn.Quantiles):
            if len(mean) > 1:
                raise ConfigError("quantiles need a label of one number a row")
            self.outputs, criterion = 1 + len(criterion.levels), criterion.criterion
        self._is_log = isinstance(criterion, nn.Poisson) and criterion.from_log
        # A small share of such a deviation is a large share of the mean.
        is_skewed = are_amounts and deviation[0] > mean[0]
        seeks_mean = criterion is None or isinstance(criterion, nn.MSE)
        self.needs_level = len(mean) == 1 and (self._is_log or (is_skewed and seeks_mean))
        if isinstance(criterion, nn.Poisson):
            mean, deviation = np.zeros_like(mean), mean
        # Float32 would round away a deviation that is small beside its mean, or overflow.
        is_varied = deviation > 0
        fits = (np.abs(mean) < 1e3 * deviation) & (deviation > 1e-30) & (deviation < 1e30)
        self._dtype = np.float32 if fits[is_varied].all() and is_varied.any() else np.float64
        self.mean: Array = mean.astype(self._dtype)
        self._deviation = deviation.astype(self._dtype)
        self.divisor = np.where(is_varied, self._deviation, 1)

    def restoring(self, net: nn.Sequential) -> nn.Sequential:
        """`net` with a last, frozen layer that gives the label's units."""
        units = nn.Scale(self.outputs, name=LABEL_UNITS).astype(self._dtype).freeze()
        units.weight, units.bias = (
            np.resize(a, self.outputs) for a in (self._deviation, self.mean)
        )
        whole = nn.Sequential(*net, *[nn.Exp()] * self._is_log, units)
        return (whole if self._dtype is np.float32 else whole.astype(np.float64)).evaluate()

    def restored(self, criterion: nn.Criterion) -> nn.Criterion:
        """`criterion` for the net that `restoring` gives."""
        if isinstance(criterion, nn.Quantiles):
            offsets = criterion.offsets and [
                float(self._deviation[0]) * x for x in criterion.offsets
            ]
            return nn.Quantiles(criterion.levels, self.restored(criterion.criterion), offsets)
        return (
            replace(criterion, from_log=False) if isinstance(criterion, nn.Poisson) else criterion
        )
