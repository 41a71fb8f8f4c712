"""Update rules. An optimizer is an immutable setting; a `Trainer` holds its state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple, cast

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import arrays_in
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError
from sparknorm.optim.rules import portable
from sparknorm.optim.rules.schedules import Schedule

_RULE = checks.one_of("pytorch", "caffe")
_LIMIT = checks.optional(checks.number(0, above=True))


class Update(NamedTuple):
    """What `Optimizer.update` needs to know about one step.

    `step` counts from 0. `rate` is the learning rate after the schedule and `lr_mult`, and
    `decay_mult` multiplies the weight decay. The gradient is a sum over the batch: times
    `gradient_scale` it is the clipped mean.
    """

    step: int
    rate: float
    decay_mult: float
    gradient_scale: float


@dataclass(frozen=True)
class Optimizer(Record):
    """The base class of optimizers, with the settings that they share.

    `clip_value` bounds each entry of the global batch's gradient, and then `clip_norm` its
    L2 norm over all parameters. Weight decay is added after both.

    A subclass is a frozen dataclass that implements `update`, and names in `state_names` the
    arrays that it keeps from step to step.
    """

    state_names: ClassVar[tuple[str, ...]] = ()

    lr: float = setting(checks.number(0), 1e-3)
    _: KW_ONLY
    weight_decay: float = setting(checks.number(0), 0.0)
    schedule: Schedule | None = setting(checks.optional(Schedule.parse), None)
    clip_norm: float | None = setting(_LIMIT, None)
    clip_value: float | None = setting(_LIMIT, None)

    def update(self, weight: Array, gradient: Array, state: Sequence[Array], at: Update) -> None:
        """Change `weight` and `state` in place. All are vectors, and the state starts as zeros."""
        raise NotImplementedError(f"{type(self).__name__} must implement update")


def run_update(
    optimizer: Optimizer, weight: Array, gradient: Array, state: Sequence[Array], at: Update
) -> None:
    """`optimizer.update`, checked: new weights that it returned would be lost without a sign."""
    returned = cast(Callable[..., object], optimizer.update)(weight, gradient, state, at)
    if returned is not None and any(
        isinstance(array, np.ndarray) and not any(array is own for own in (weight, *state))
        for array in arrays_in(returned)
    ):
        raise ConfigError(
            f"{type(optimizer).__name__}: update must change the weights in place, "
            "as in `weight -= step`, and not return new ones"
        )


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with g = gradient + weight_decay * w.

    `rule="pytorch"`: v = momentum * v + g, and w -= lr * v.
    `rule="caffe"`: v = momentum * v + lr * g, and w -= v. They part when the rate changes.
    """

    state_names: ClassVar[tuple[str, ...]] = ("velocity",)

    lr: float = setting(checks.number(0), 0.01)
    momentum: float = setting(checks.number(0, 1, below=True), 0.0)
    nesterov: bool = setting(checks.flag, False)
    rule: str = setting(_RULE, "pytorch")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise ConfigError("SGD: nesterov needs a momentum above 0")

    def update(self, weight: Array, gradient: Array, state: Sequence[Array], at: Update) -> None:
        kernels.active().sgd_step(
            weight,
            gradient,
            state[0],
            gradient_scale=at.gradient_scale,
            decay=self.weight_decay * at.decay_mult,
            momentum=self.momentum,
            nesterov=self.nesterov,
            inner_rate=at.rate if self.rule == "caffe" else 1.0,
            outer_rate=1.0 if self.rule == "caffe" else at.rate,
        )


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with weight decay added to the gradient.

    `rule="pytorch"` adds `eps` after correcting the bias of the second moment, "caffe" before.
    """

    state_names: ClassVar[tuple[str, ...]] = ("mean", "square")
    _decoupled: ClassVar[bool] = False

    betas: tuple[float, float] = setting(
        checks.sequence(checks.number(0, 1, below=True), 2), (0.9, 0.999)
    )
    eps: float = setting(checks.number(0, above=True), 1e-8)
    rule: str = setting(_RULE, "pytorch")

    def update(self, weight: Array, gradient: Array, state: Sequence[Array], at: Update) -> None:
        first, second = (1 - portable.power(beta, at.step + 1) for beta in self.betas)
        decay = self.weight_decay * at.decay_mult
        kernels.active().adam_step(
            weight,
            gradient,
            state[0],
            state[1],
            gradient_scale=at.gradient_scale,
            decay=0.0 if self._decoupled else decay,
            shrink=1 - at.rate * decay if self._decoupled else 1.0,
            betas=self.betas,
            rate=at.rate * math.sqrt(second) / first,
            eps=self.eps * (math.sqrt(second) if self.rule == "pytorch" else 1),
        )


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay: w shrinks by lr * weight_decay each step."""

    _decoupled: ClassVar[bool] = True

    _: KW_ONLY
    weight_decay: float = setting(checks.number(0), 0.01)
