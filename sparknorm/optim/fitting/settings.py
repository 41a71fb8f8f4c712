"""What a fit is asked to do, and how far it has come."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sparknorm.core import checks
from sparknorm.core.records import Record
from sparknorm.nn.criteria.losses import Criterion
from sparknorm.optim.rules.optimizers import Optimizer

History = list[dict[str, float]]

_COUNT = checks.integer(1)


def option(check: checks.Check, doc: str, default: object = dataclasses.MISSING) -> Any:
    """A field of a `Record` that users set as an argument, a Spark param or a job file's key."""
    check = checks.optional(check) if default is None else check
    return field(default=default, metadata={"check": check, "doc": doc})


def _folder(value: Any) -> str:
    return checks.text(os.fspath(value) if isinstance(value, os.PathLike) else value)


@dataclass(frozen=True)
class FitSettings(Record):
    """The one declaration of the training options.

    Each field becomes an argument of `optim.fit`, a param of the Spark estimators, and a key of a
    job file's `[train]` table.
    """

    optimizer: Optimizer = option(
        Optimizer.parse, "an optimizer from sparknorm.optim; Adam() by default"
    )
    criterion: Criterion = option(Criterion.parse, "the loss")
    batch_size: int = option(_COUNT, "rows in a batch, over all workers together", 128)
    max_epochs: int = option(_COUNT, "passes over the data", 10)
    max_steps: int | None = option(
        _COUNT, "stop after this many batches, if that comes first", None
    )
    seed: int = option(checks.integer(), "decides the batches and the dropout masks", 0)
    precise_statistics: bool = option(
        checks.flag,
        "end with the exact statistics of the training rows in place of the moving averages",
        False,
    )
    patience: int | None = option(
        _COUNT,
        "with validation rows, stop after this many epochs without a lower validation loss and "
        "keep the best weights",
        None,
    )
    validation_fraction: float | None = option(
        checks.number(0, 1, below=True),
        "the share of the rows to validate on, which a hash of their content chooses",
        None,
    )
    checkpoint_dir: str | None = option(_folder, "a URI or a folder; a fit resumes from it", None)
    checkpoint_interval: int | None = option(
        _COUNT, "steps between checkpoints, besides each epoch's", None
    )


@dataclass(frozen=True)
class Resources(Record):
    """What a fit on Spark may use. None of it changes the model.

    Each field becomes a param of the Spark estimators, and a key of a job file's `[train]` table.
    """

    num_workers: int = option(_COUNT, "tasks that train together; the model ignores it", 1)
    max_restarts: int = option(checks.integer(0), "times to resume after losing a worker", 2)
    memory_budget_mb: float = option(
        checks.number(0), "MiB of rows that a worker holds; the rest go to disk", 1024.0
    )
    timeout: float = option(
        checks.number(0, 2e6, above=True), "seconds to wait for another worker", 300.0
    )
    worker_wait: float = option(
        checks.number(0, 2e6, above=True),
        "under dynamic allocation, seconds to wait for all workers before training on fewer",
        120.0,
    )


class Option(NamedTuple):
    """One field of the records above. The default of a required one is `dataclasses.MISSING`."""

    check: checks.Check
    doc: str
    default: object = None
    annotation: object = inspect.Parameter.empty


def options_of(*records: type[Record]) -> dict[str, Option]:
    return {
        each.name: Option(each.metadata["check"], each.metadata["doc"], each.default, each.type)
        for record in records
        for each in dataclasses.fields(record)
    }


def show_options(
    function: Callable[..., object], options: Mapping[str, Option], **shown: Any
) -> None:
    """List `options` in place of the function's `**options`, where editors and `help` look."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())[:-1]
    for name, each in options.items():
        default = inspect.Parameter.empty if each.default is dataclasses.MISSING else each.default
        parameter = inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=each.annotation
        )
        parameters.append(parameter.replace(**shown))
    vars(function)["__signature__"] = signature.replace(parameters=parameters)


def param_name(option: str) -> str:
    """An option as Spark spells it: batchSize for batch_size."""
    first, *others = option.split("_")
    return first + "".join("MB" if word == "mb" else word.title() for word in others)


@dataclass
class Position:
    """Everything but arrays that a resumed fit needs.

    `short_rest` is set for a fit that began in a checkpoint of format 1, where the last rows of an
    epoch formed a batch however few they were.
    """

    step: int = 0
    epoch_loss: float = 0.0
    epoch_weight: float = 0.0
    epoch_rows: int = 0
    epoch_seconds: float = 0.0
    best_loss: float | None = None
    stale_epochs: int = 0
    short_rest: bool = False
    history: History = field(default_factory=list)
