"""What a fit is asked to do, and how far it has come."""

from dataclasses import dataclass, field

from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.nn.criteria import Criterion
from sparknorm.optim.optimizers import Optimizer

History = list[dict[str, float]]


@dataclass(frozen=True)
class FitSettings(Record):
    optimizer: Optimizer = setting(Optimizer.parse)
    criterion: Criterion = setting(Criterion.parse)
    batch_size: int = setting(checks.integer(1), 128)
    max_epochs: int = setting(checks.integer(1), 10)
    max_steps: int | None = setting(checks.optional(checks.integer(1)), None)
    seed: int = setting(checks.integer(), 0)
    precise_statistics: bool = setting(checks.flag, False)
    patience: int | None = setting(checks.optional(checks.integer(1)), None)
    checkpoint_dir: str | None = setting(checks.optional(checks.text), None)
    checkpoint_interval: int | None = setting(checks.optional(checks.integer(1)), None)


@dataclass
class Position:
    """Everything but arrays that a resumed fit needs."""

    step: int = 0
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    epoch_rows: int = 0
    epoch_seconds: float = 0.0
    best_loss: float | None = None
    stale_epochs: int = 0
    history: History = field(default_factory=list)
