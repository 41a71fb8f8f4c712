"""A job's TOML file, with the command line laid over it."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError
from sparknorm.models.training import TASKS, FitOptions
from sparknorm.optim.fitting.settings import FitSettings, Resources, options_of

_MAX_BYTES = 1 << 20
_VERBOSE_VARIABLE = "SPARKNORM_VERBOSE"

_TEXT = checks.optional(checks.text)
_COUNT = checks.optional(checks.integer(1))
_TABLE = checks.mapping(checks.json_value)


def _choice(*choices: str) -> checks.Check:
    """In any letter case."""
    check = checks.one_of(*choices)
    return checks.optional(lambda value: check(value.lower() if isinstance(value, str) else value))


def one_or_more_names(value: object) -> Any:
    return checks.optional(checks.sequence(checks.text))(
        [value] if isinstance(value, str) else value
    )


def _marks(value: object) -> Any:
    """One text or several, where a number such as -999 needs no quotes."""
    marks = value if isinstance(value, list | tuple) else [value]
    return tuple(str(mark) if type(mark) in (int, float) else checks.text(mark) for mark in marks)


@dataclass(frozen=True)
class Model(Record):
    path: str | None = setting(_TEXT, None)
    weights: str | None = setting(_TEXT, None)
    outputs: tuple[str, ...] | None = setting(one_or_more_names, None)
    layers: tuple[dict[str, Any], ...] | None = setting(
        checks.optional(checks.sequence(_TABLE)), None
    )
    treatments: dict[str, str] | None = setting(checks.optional(checks.mapping(checks.text)), None)
    dtype: str | None = setting(_choice("float32", "float64"), None)
    engine: str | None = setting(_choice("auto", "numba", "numpy", "onnxruntime"), None)
    inverse: bool = setting(checks.flag, False)


@dataclass(frozen=True)
class Input(Record):
    path: str | None = setting(_TEXT, None)
    format: str | None = setting(_choice("parquet", "csv", "images"), None)
    columns: tuple[str, ...] | None = setting(one_or_more_names, None)
    shape: tuple[int, ...] | None = setting(checks.row_shape, None)
    handle_invalid: str = setting(_choice("error", "skip", "keep"), "error")
    image: dict[str, Any] | None = setting(checks.optional(_TABLE), None)
    separator: str | None = setting(_TEXT, None)
    decimal: str | None = setting(_choice(".", ","), None)
    skip_lines: int | None = setting(checks.optional(checks.integer(0)), None)
    encoding: str | None = setting(_TEXT, None)
    multiline: bool = setting(checks.flag, True)
    header: bool | None = setting(checks.optional(checks.flag), None)
    names: tuple[str, ...] | None = setting(one_or_more_names, None)
    thousands: str | None = setting(_TEXT, None)
    missing: tuple[str, ...] = setting(_marks, ())
    quote: str = setting(checks.text, '"')
    keep_totals: bool = setting(checks.flag, False)
    keep_empty_rows: bool = setting(checks.flag, False)
    allow_missing_columns: bool = setting(checks.flag, False)
    recursive: bool | None = setting(checks.optional(checks.flag), None)


@dataclass(frozen=True)
class Output(Record):
    model: str | None = setting(_TEXT, None)
    path: str | None = setting(_TEXT, None)
    format: str | None = setting(_choice("parquet", "csv"), None)
    plot: str | None = setting(_TEXT, None)
    json: bool = setting(checks.flag, False)
    html: str | None = setting(_TEXT, None)
    false_positive_cost: float | None = setting(checks.optional(checks.number(0)), None)
    false_negative_cost: float | None = setting(checks.optional(checks.number(0)), None)
    column: str = setting(checks.text, "output")
    columns: tuple[str, ...] | None = setting(one_or_more_names, None)
    type: str | None = setting(_choice("vector", "array", "array<float>", "array<double>"), None)
    overwrite: bool = setting(checks.flag, False)
    top_k: int | None = setting(_COUNT, None)
    partition_by: tuple[str, ...] | None = setting(one_or_more_names, None)
    incremental: bool = setting(checks.flag, False)


@dataclass(frozen=True)
class Fit(Record):
    ddof: int = setting(checks.integer(0), 1)
    method: str | None = setting(_choice("standard", "minmax", "robust"), None)
    groups: tuple[str, ...] | None = setting(one_or_more_names, None)
    impute: str | None = setting(_choice("mean", "median"), None)
    unseen: str | None = setting(_choice("global", "error"), None)
    update: str | None = setting(_TEXT, None)
    batch_id: int | None = setting(checks.optional(checks.integer(0)), None)


@dataclass(frozen=True)
class Drift(Record):
    threshold: float | None = setting(checks.optional(checks.number(0)), None)
    max_shift: float | None = setting(checks.optional(checks.number(0)), None)
    max_null_share: float | None = setting(checks.optional(checks.number(0, 1)), None)
    max_unseen_share: float | None = setting(checks.optional(checks.number(0, 1)), None)
    top: int = setting(checks.integer(1), 20)
    plot: str | None = setting(_TEXT, None)


_OF_TASKS = {
    name: option
    for name, option in options_of(*TASKS.values()).items()
    if not name.endswith("_col") and name not in ("binary_classes", "prediction_type")
}
TRAINING_OPTIONS = options_of(FitSettings, Resources, FitOptions) | _OF_TASKS
_SHORTER = {"weight_col": "weight", "validation_indicator_col": "validation"}
# The estimators' option that each key of [train] stands for.
TRAINING_KEYS = {_SHORTER.get(name, name): name for name in TRAINING_OPTIONS}

if TYPE_CHECKING:

    class _TrainingOptions(Record):
        def __getattr__(self, option: str) -> Any: ...

else:
    _TrainingOptions = dataclasses.make_dataclass(
        "_TrainingOptions",
        [
            (key, Any, setting(checks.optional(TRAINING_OPTIONS[name].check), None))
            for key, name in TRAINING_KEYS.items()
        ],
        bases=(Record,),
        frozen=True,
    )


@dataclass(frozen=True)
class Train(_TrainingOptions):
    """Keys that are not given take the defaults of the estimator, or of the Caffe solver."""

    task: str = setting(_choice(*TASKS), "classification")
    label: str = setting(checks.text, "label")
    test_path: str | None = setting(_TEXT, None)
    solver: str | None = setting(_TEXT, None)
    seed: int | None = setting(checks.optional(checks.integer(0)), None)
    mlflow_experiment: str | None = setting(_TEXT, None)
    new_head: bool | None = setting(checks.optional(checks.flag), None)


@dataclass(frozen=True)
class Stream(Record):
    checkpoint_dir: str | None = setting(_TEXT, None)
    interval: float = setting(checks.number(0), 10.0)
    once: bool = setting(checks.flag, False)


@dataclass(frozen=True)
class Spark(Record):
    master: str | None = setting(_TEXT, None)
    conf: dict[str, Any] | None = setting(checks.optional(_TABLE), None)

    def settings(self) -> dict[str, str]:
        """TOML reads an unquoted spark.a.b as nested tables, so they are joined again."""
        return _flattened(self.conf or {}, "")


def _flattened(table: Mapping[str, Any], prefix: str) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = str(value).lower() if isinstance(value, bool) else str(value)
    return flat


@dataclass(frozen=True)
class Job:
    model: Model
    input: Input
    output: Output
    fit: Fit
    drift: Drift
    train: Train
    stream: Stream
    spark: Spark
    flagged: frozenset[str]  # the keys that came from the command line
    stated: frozenset[str] = frozenset()  # those, and the keys that came from the file


_SECTIONS = {
    kind.__name__.lower(): kind for kind in (Model, Input, Output, Fit, Drift, Train, Stream, Spark)
}


def load_job(path: Path | None, flags: Mapping[str, Any]) -> Job:
    """`flags` has values by dotted key, such as "input.image.size". They win over the file's."""
    tables = {} if path is None else _read(path)
    try:
        for name, table in tables.items():
            if name not in _SECTIONS:
                raise ConfigError(f"unknown section [{name}]; {checks.suggestion(name, _SECTIONS)}")
            if not isinstance(table, dict):
                raise ConfigError(f"{name} must be a section, written [{name}]")
        for key, value in flags.items():
            _lay_over(tables, key, value)
        sections: dict[str, Any] = {
            name: checks.call_with_options(kind, tables.get(name, {}), f"[{name}]")
            for name, kind in _SECTIONS.items()
        }
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}" if path else str(error)) from None
    stated = frozenset(f"{name}.{key}" for name, table in tables.items() for key in table)
    return Job(**sections, flagged=frozenset(flags), stated=stated)


def _lay_over(table: dict[str, Any], key: str, value: object) -> None:
    name, _, rest = key.partition(".")
    if not rest:
        table[name] = value
    elif isinstance(table.setdefault(name, {}), dict):  # Its own check refuses anything else.
        _lay_over(table[name], rest, value)


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ConfigError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is not a job file")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a TOML job file in UTF-8: {error}") from None


def set_verbose(verbose: bool) -> None:
    if verbose:
        os.environ[_VERBOSE_VARIABLE] = "1"


def is_verbose() -> bool:
    return bool(os.environ.get(_VERBOSE_VARIABLE))


def required(value: str | None, key: str, flag: str) -> str:
    if value is None:
        raise ConfigError(f"give {flag}, or {key} in a job file")
    return value
