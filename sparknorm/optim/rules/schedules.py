"""Learning-rate schedules: each gives a factor on the optimizer's `lr`."""

from dataclasses import KW_ONLY, dataclass

from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError
from sparknorm.optim.rules import portable


@dataclass(frozen=True)
class Schedule(Record):
    """A factor on the learning rate. Lengths count steps from 0, or epochs with `unit="epoch"`.

    Over the first `warmup` units the factor is multiplied by a ramp that rises to 1. A subclass is
    a frozen dataclass that implements `decay`.
    """

    _: KW_ONLY
    warmup: float = setting(checks.number(0), 0.0)
    unit: str = setting(checks.one_of("step", "epoch"), "step")

    @property
    def spans_the_fit(self) -> bool:
        """Whether the factor depends on how long the fit is."""
        return False

    def factor(
        self, step: int, total_steps: int | None = None, steps_per_epoch: int | None = None
    ) -> float:
        per_unit = 1 if self.unit == "step" else steps_per_epoch
        if per_unit is None or (self.spans_the_fit and total_steps is None):
            raise ConfigError(f"{self} needs total_steps and steps_per_epoch")
        ramp = min((step + 1) / (self.warmup * per_unit), 1) if self.warmup else 1
        return ramp * self.decay(step / per_unit, (total_steps or 0) / per_unit)

    def decay(self, position: float, total: float) -> float:
        """The factor after `position` units of `total`. To read `total`, set `spans_the_fit`."""
        raise NotImplementedError(f"{type(self).__name__} must implement decay(position, total)")


@dataclass(frozen=True)
class Constant(Schedule):
    """A factor of 1, after any warm-up."""

    def decay(self, position: float, total: float) -> float:
        return 1.0


@dataclass(frozen=True)
class Step(Schedule):
    """Multiply by `gamma` every `step_size` units."""

    step_size: int = setting(checks.integer(1))
    gamma: float = setting(checks.number(0), 0.1)

    def decay(self, position: float, total: float) -> float:
        return portable.power(self.gamma, position // self.step_size)


@dataclass(frozen=True)
class MultiStep(Schedule):
    """Multiply by `gamma` at each of the `milestones`."""

    milestones: tuple[int, ...] = setting(checks.sequence(checks.integer(0)))
    gamma: float = setting(checks.number(0), 0.1)

    def decay(self, position: float, total: float) -> float:
        return portable.power(self.gamma, sum(position >= at for at in self.milestones))


@dataclass(frozen=True)
class Inverse(Schedule):
    """(1 + gamma * position) ** -power."""

    gamma: float = setting(checks.number(0))
    power: float = setting(checks.number(0), 1.0)

    def decay(self, position: float, total: float) -> float:
        return portable.power(1 + self.gamma * position, -self.power)


@dataclass(frozen=True)
class _Annealing(Schedule):
    _: KW_ONLY
    length: float | None = setting(checks.optional(checks.number(0, above=True)), None)
    final: float = setting(checks.number(0), 0.0)

    @property
    def spans_the_fit(self) -> bool:
        return self.length is None

    def decay(self, position: float, total: float) -> float:
        span = (self.length or total) - self.warmup
        progress = min(max(position - self.warmup, 0) / span, 1) if span > 0 else 0
        return self.final + (1 - self.final) * self._curve(progress)

    def _curve(self, progress: float) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Polynomial(_Annealing):
    """(1 - progress) ** power, from 1 after the warm-up to `final` at `length` or the fit's end."""

    power: float = setting(checks.number(0), 1.0)

    def _curve(self, progress: float) -> float:
        return portable.power(1 - progress, self.power)


@dataclass(frozen=True)
class Cosine(_Annealing):
    """Half a cosine wave, from 1 after the warm-up to `final` at `length` or the fit's end."""

    def _curve(self, progress: float) -> float:
        return portable.falling_cosine(progress)
