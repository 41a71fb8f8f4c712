"""Loss functions. A batch's loss is the weighted mean of its rows' losses."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sparknorm import kernels
from sparknorm.arrays import Array, Shape, as_float
from sparknorm.core import checks
from sparknorm.core.context import Value, map_arrays
from sparknorm.core.records import Record, setting
from sparknorm.errors import DataError, ShapeError
from sparknorm.internal import internal
from sparknorm.nn.layers.activations import log_softmax, sigmoid, softmax
from sparknorm.nn.layers.sums import sum_over

# Keeps a logarithm and its slope finite in float32.
LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Criterion(Record):
    """A loss function. A subclass is a frozen dataclass that implements `apply`."""

    def apply(self, output: Value, target: Array) -> tuple[Array, Value]:
        """The loss of each row, and the gradient of their sum."""
        raise NotImplementedError(f"{type(self).__name__} must implement apply(output, target)")

    def check_targets(self, output: Value, target: Array) -> None:
        """Raise DataError for targets that do not suit an output whose rows have this shape."""

    def probabilities(self, output: Value) -> Array | None:
        """The class probabilities of each row, for a criterion that classifies."""
        return None

    def main_output(self, output: Value) -> Array:
        """The output from which predictions are made."""
        if not isinstance(output, np.ndarray):
            raise ShapeError("the net has several outputs: train it with a MultiCriterion")
        return output

    def estimates(self, output: Value) -> Array:
        """What a regressor predicts from this output."""
        return self.main_output(output)

    def weighted(self, output: Value, target: Array, weights: Array | None) -> tuple[float, Value]:
        """The weighted sum of the rows' losses, and its gradient."""
        losses, gradient = self.weighted_rows(output, target, weights)
        return float(losses.sum(dtype=np.float64)), gradient

    @internal
    def weighted_rows(
        self, output: Value, target: Array, weights: Array | None
    ) -> tuple[Array, Value]:
        """Each row's loss times its weight, and the gradient of their sum."""
        self.main_output(output)
        losses, gradient = _applied(self, output, target)
        if weights is None:
            return losses, gradient
        return losses * weights, map_arrays(lambda g: (g.T * weights.astype(g.dtype)).T, gradient)

    def forward(self, output: Value, target: ArrayLike, weights: ArrayLike | None = None) -> float:
        """The mean loss, with optional weights for the rows."""
        return self._mean(output, target, weights)[0]

    def backward(self, output: Value, target: ArrayLike, weights: ArrayLike | None = None) -> Value:
        """The gradient of `forward` with respect to `output`."""
        return self._mean(output, target, weights)[1]

    def _mean(
        self, output: Value, target: ArrayLike, weights: ArrayLike | None
    ) -> tuple[float, Value]:
        output, target = map_arrays(as_float, output), np.asarray(target, np.float64)
        weights = np.ones(len(target)) if weights is None else np.asarray(weights, np.float64)
        check_weights(weights)
        rows = len(self.main_output(output))
        if not rows == len(target) == len(weights):
            raise ShapeError(f"{rows} outputs, {len(target)} targets and {len(weights)} weights")
        self.check_targets(output, target)
        loss, gradient = self.weighted(output, target, weights)
        total = float(weights.sum()) or 1.0
        return loss / total, map_arrays(lambda g: g / total, gradient)


def check_weights(weights: Array) -> None:
    """Refuse weights that are no vector, as they would broadcast against the rows' losses."""
    if weights.ndim != 1:
        raise ShapeError(f"weights must be a vector with one for each row, got {weights.shape}")


def _applied(criterion: Criterion, output: Value, target: Array) -> tuple[Array, Value]:
    """`criterion.apply`, checked: results of other shapes would broadcast to wrong numbers."""
    losses, gradient = criterion.apply(output, target)
    found = np.shape(losses), map_arrays(np.shape, gradient)
    is_single = isinstance(output, np.ndarray)
    if found[0] != (len(target),) or (is_single and found[1] != output.shape):
        raise ShapeError(
            f"{type(criterion).__name__}: apply must return a loss for each row and a gradient "
            f"like the output, but gave the shapes {found[0]} and {found[1]} for an output of "
            f"{map_arrays(np.shape, output)} and a target of {np.shape(target)}"
        )
    return losses, gradient


@dataclass(frozen=True)
class _OverClasses(Criterion):
    """A loss with the classes on axis 1. Further axes have a label each, and are averaged."""

    def check_targets(self, output: Value, target: Array) -> None:
        shape = self.main_output(output).shape
        if len(shape) < 2:
            raise ShapeError(f"{type(self).__name__}: expected (rows, classes), got shape {shape}")
        _check_width(self, target, shape[2:])
        wrong = (target < 0) | (target >= shape[1]) | (target != np.floor(target))
        if wrong.any():
            raise DataError(
                f"label {target[wrong][0]:g} is out of range: the net has {shape[1]} classes, "
                f"so labels are whole numbers from 0 to {shape[1] - 1}"
            )

    def _picked(self, log_probabilities: Array, target: Array, slope: Array) -> tuple[Array, Array]:
        """The losses, and their gradient: `slope`, which is overwritten, less 1 at each label."""
        rows, _, *pixels = slope.shape
        places = np.indices((rows, *pixels), sparse=True)
        index = (places[0], target.reshape(rows, *pixels).astype(np.intp), *places[1:])
        slope[index] -= 1
        losses = -log_probabilities[index]
        if not pixels:
            return losses, slope
        return _row_totals(losses) / math.prod(pixels), slope / math.prod(pixels)


@dataclass(frozen=True)
class CrossEntropy(_OverClasses):
    """-log(softmax(output)[label]), for raw scores. Labels start at 0."""

    def apply(self, output: Array, target: Array) -> tuple[Array, Array]:
        log_probabilities = log_softmax(output, 1)
        return self._picked(log_probabilities, target, kernels.active().exp(log_probabilities))

    def probabilities(self, output: Array) -> Array:
        return softmax(output, 1)


@dataclass(frozen=True)
class NegativeLogLikelihood(_OverClasses):
    """-output[label], for a net that ends in LogSoftmax. Labels start at 0."""

    def apply(self, output: Array, target: Array) -> tuple[Array, Array]:
        return self._picked(output, target, np.zeros(output.shape, output.dtype))

    def probabilities(self, output: Array) -> Array:
        return kernels.active().exp(output)


@dataclass(frozen=True)
class ProbabilityCrossEntropy(_OverClasses):
    """-log(output[label] / sum(output)), for a net that gives a probability for each class.

    It suits an average of softmaxes, or a sigmoid for each class. After a single Softmax, train
    the net without that layer on `CrossEntropy`, which does not underflow.
    """

    def apply(self, output: Array, target: Array) -> tuple[Array, Array]:
        floored = np.maximum(output, LEAST_PROBABILITY)
        shares = floored / sum_over(floored, [1])
        losses, slope = self._picked(kernels.active().log(shares), target, shares)
        return losses, slope / floored

    def probabilities(self, output: Array) -> Array:
        floored = np.maximum(output, LEAST_PROBABILITY)
        return np.asarray(floored / sum_over(floored, [1]))


@dataclass(frozen=True)
class ElementwiseLoss(Criterion):
    """A row's loss is the mean of its values' losses, or their sum."""

    reduction: str = setting(checks.one_of("mean", "sum"), "mean")

    def apply(self, output: Array, target: Array) -> tuple[Array, Array]:
        losses, gradient = self._each(output, target.reshape(output.shape).astype(output.dtype))
        count = math.prod(output.shape[1:]) if self.reduction == "mean" else 1
        return _row_totals(losses) / count, gradient / count

    def check_targets(self, output: Value, target: Array) -> None:
        _check_width(self, target, self.main_output(output).shape[1:])

    def _each(self, output: Array, target: Array) -> tuple[Array, Array]:
        raise NotImplementedError


@dataclass(frozen=True)
class MSE(ElementwiseLoss):
    """(output - target)², averaged over each row, or summed with `reduction="sum"`."""

    def _each(self, output: Array, target: Array) -> tuple[Array, Array]:
        error = output - target
        return error * error, 2 * error


@dataclass(frozen=True)
class SmoothL1(ElementwiseLoss):
    """error² / (2 beta) within `beta` of the target, and |error| - beta / 2 beyond."""

    beta: float = setting(checks.number(0, above=True), 1.0)

    def _each(self, output: Array, target: Array) -> tuple[Array, Array]:
        error = output - target
        slope = np.clip(error / self.beta, -1, 1)
        return slope * (error - slope * (self.beta / 2)), slope


@dataclass(frozen=True)
class BinaryCrossEntropy(ElementwiseLoss):
    """-t log(p) - (1 - t) log(1 - p), for targets from 0 to 1.

    p is the sigmoid of the output, or without `from_logits` the output itself.
    """

    from_logits: bool = setting(checks.flag, True)

    def check_targets(self, output: Value, target: Array) -> None:
        super().check_targets(output, target)
        wrong = ~((target >= 0) & (target <= 1))
        if wrong.any():
            raise DataError(f"label {target[wrong][0]:g} is out of range: it must be from 0 to 1")

    def _each(self, output: Array, target: Array) -> tuple[Array, Array]:
        engine = kernels.active()
        if self.from_logits:
            softplus = np.maximum(output, 0) + engine.log1p(engine.exp(-np.abs(output)))
            return softplus - output * target, sigmoid(output) - target
        if ((output < 0) | (output > 1)).any():
            raise DataError("BinaryCrossEntropy(from_logits=False) needs outputs from 0 to 1")
        # The floors are PyTorch's.
        with np.errstate(divide="ignore"):
            log_p = np.maximum(engine.log(output), -100)
            log_rest = np.maximum(engine.log1p(-output), -100)
        slope = (output - target) / np.maximum(output * (1 - output), 1e-12)
        return -(target * log_p + (1 - target) * log_rest), slope

    def probabilities(self, output: Array) -> Array | None:
        if math.prod(output.shape[1:]) != 1:
            return None
        positive = (sigmoid(output) if self.from_logits else output).reshape(-1, 1)
        return np.hstack([1 - positive, positive])


@dataclass(frozen=True)
class MultiCriterion(Criterion):
    """A weighted sum of criteria on a graph's named outputs, all against the same target.

    Predictions come from the output with the largest weight.
    """

    criteria: Mapping[str, Criterion] = setting(checks.mapping(Criterion.parse))
    weights: Mapping[str, float] | None = setting(
        checks.optional(checks.mapping(checks.number(0))), None
    )

    def _weight(self, name: str) -> float:
        return (self.weights or {}).get(name, 1.0)

    def _named(self, output: Value) -> dict[str, Array]:
        if isinstance(output, np.ndarray) and len(self.criteria) == 1:
            return dict.fromkeys(self.criteria, output)
        if not (isinstance(output, dict) and self.criteria and output.keys() >= set(self.criteria)):
            raise ShapeError(f"MultiCriterion needs the outputs {', '.join(self.criteria)}")
        return output

    @internal
    def main_name(self) -> str:
        return max(sorted(self.criteria), key=self._weight)

    def main_output(self, output: Value) -> Array:
        return self._named(output)[self.main_name()]

    def estimates(self, output: Value) -> Array:
        return self.criteria[self.main_name()].estimates(self.main_output(output))

    def probabilities(self, output: Value) -> Array | None:
        return self.criteria[self.main_name()].probabilities(self.main_output(output))

    def check_targets(self, output: Value, target: Array) -> None:
        for name, criterion in self.criteria.items():
            criterion.check_targets(self._named(output)[name], target)

    def apply(self, output: Value, target: Array) -> tuple[Array, Value]:
        total, gradients = np.zeros(len(target)), {}
        for name, criterion in sorted(self.criteria.items()):
            losses, gradient = _applied(criterion, self._named(output)[name], target)
            total += self._weight(name) * losses
            gradients[name] = self._weight(name) * gradient
        return total, gradients if isinstance(output, dict) else gradients[self.main_name()]


def _row_totals(values: Array) -> Array:
    return sum_over(values, range(1, values.ndim)).reshape(len(values))


def _check_width(criterion: Criterion, target: Array, shape: Shape) -> None:
    if math.prod(target.shape[1:]) != math.prod(shape):
        raise ShapeError(
            f"{type(criterion).__name__}: each row needs {math.prod(shape)} target values, "
            f"got {math.prod(target.shape[1:])}"
        )
