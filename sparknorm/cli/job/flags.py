"""The flags of the commands that take a job file. Each stands for one of its keys."""

import inspect
import tomllib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from sparknorm.cli.job import config
from sparknorm.cli.job.places import reach_models_of
from sparknorm.core import checks
from sparknorm.errors import ConfigError
from sparknorm.optim.fitting.settings import Option


def listed(text: str, kind: type = str) -> list[Any]:
    try:
        return [kind(part.strip()) for part in text.split(",")]
    except ValueError:
        raise ConfigError(f"expected numbers with commas between them, got {text!r}") from None


def sizes(text: str) -> list[int]:
    return listed(text.lower().replace("x", ","), int)


def _numbers(text: str) -> list[float]:
    return listed(text, float)


def _image_size(text: str) -> int | list[int]:
    found = sizes(text)
    return found[0] if len(found) == 1 else found


def _treatments(pairs: list[str]) -> dict[str, str]:
    if not all("=" in pair for pair in pairs):
        raise ConfigError("--treat takes NAME=TREATMENT, such as zip=category")
    return dict(pair.rpartition("=")[::2] for pair in pairs)


class Flag(NamedTuple):
    name: str
    key: str
    help: str
    kind: Any = str
    parse: Callable[[Any], Any] = lambda value: value

    @property
    def option(self) -> Any:
        return typer.Option(self.name, help=self.help, show_default=False)

    @property
    def keyword(self) -> str:
        return self.name.partition("/")[0].removeprefix("--").replace("-", "_")


def _of_option(key: str, option: Option) -> Flag:
    """The flag of a key in [train], with the explanation that the estimators give."""
    name, text = key.replace("_", "-"), f"{option.doc[0].upper()}{option.doc[1:]}."
    if isinstance(option.default, bool):
        return Flag(f"--{name}/--no-{name}", f"train.{key}", text, bool)
    return Flag(f"--{name}", f"train.{key}", text, parse=partial(_value, option.check))


def _value(check: checks.Check, text: str) -> object:
    """The text itself, a TOML value or a list of them, whichever passes the check."""
    values: list[object] = [text]
    for source in (text, f"[{text}]"):
        with suppress(ValueError, RecursionError):
            values.append(tomllib.loads(f"value = {source}")["value"])
    for value in values:
        with suppress(ConfigError):
            checks.checked("flag", "value", check, value)
            return value
    return values[:2][-1]  # The job's own check will say what is wrong with it.


WEIGHTS = Flag("--weights", "model.weights", "A caffemodel, or BigDL's weights file.")
OUTPUTS = Flag("--outputs", "model.outputs", "Cut a Caffe net at these blobs.", parse=listed)
SHAPE = Flag("--shape", "input.shape", "The shape of one row, such as 3,32,32.", parse=sizes)
OVERWRITE = Flag("--overwrite", "output.overwrite", "Replace earlier output.", bool)
MASTER = Flag("--master", "spark.master", "A Spark master or sc:// URL; local by default.")
SAVE = Flag("--save", "output.model", "Where the model goes: .safetensors, .onnx or .prototxt.")
DDOF = Flag("--ddof", "fit.ddof", "1 for the sample variance (default), or 0.", int)
TOP_K = Flag("--top-k", "output.top_k", "Give this many labels, with their probabilities.", int)

READING = (
    Flag("--model", "model.path", "A model file in any format, or a Hugging Face name or folder."),
    WEIGHTS,
    OUTPUTS,
    Flag("--input", "input.path", "Parquet, CSV, or a folder of images."),
    Flag("--format", "input.format", "parquet, csv or images, where names do not say."),
    Flag("--columns", "input.columns", "Features, or patterns: 'age,pixel*'.", parse=listed),
    SHAPE,
    Flag("--handle-invalid", "input.handle_invalid", "error, skip or keep."),
    Flag(
        "--recursive/--no-recursive",
        "input.recursive",
        "Read all folders below the input, without columns for day=1; or pass over them.",
        bool,
    ),
    Flag(
        "--allow-missing-columns",
        "input.allow_missing_columns",
        "Read a column as nulls from the files that lack it.",
        bool,
    ),
    Flag("--header/--no-header", "input.header", "Whether a CSV file has a row of names.", bool),
    Flag(
        "--names", "input.names", "Of all CSV columns; with --header, for its names.", parse=listed
    ),
    Flag("--separator", "input.separator", "Of CSV cells: a character, or tab."),
    Flag("--decimal", "input.decimal", "The decimal mark of CSV numbers: . or ,"),
    Flag("--thousands", "input.thousands", "The mark between groups of digits, as in 1,352."),
    Flag("--missing", "input.missing", "A cell that means no value; may repeat.", list[str]),
    Flag("--quote", "input.quote", "Around CSV cells: a character, or none."),
    Flag("--skip-lines", "input.skip_lines", "Lines of text above the CSV header.", int),
    Flag("--encoding", "input.encoding", "Of a CSV file; UTF-8 by default."),
    Flag(
        "--multiline/--no-multiline", "input.multiline", "Whether CSV cells may span lines.", bool
    ),
    Flag("--keep-totals", "input.keep_totals", "A CSV row that looks like a total is data.", bool),
    Flag("--keep-empty-rows", "input.keep_empty_rows", "A CSV row of empty cells is data.", bool),
)
IMAGES = (
    Flag("--image-size", "input.image.size", "Height,width; or the model's.", parse=_image_size),
    Flag("--channel-order", "input.image.channel_order", "rgb, bgr or gray."),
    Flag("--mean", "input.image.mean", "Taken from pixels of 0 to 255; 1 or 3.", parse=_numbers),
    Flag("--scale", "input.image.scale", "Then multiplied by; 1 or 3.", parse=_numbers),
    Flag(
        "--background",
        "input.image.background",
        "Behind transparent pixels: a gray level or R,G,B; 255 by default.",
        parse=_numbers,
    ),
    Flag(
        "--pixel-range",
        "input.image.pixel_range",
        "Black,white in images of more than 8 bits.",
        parse=_numbers,
    ),
    Flag(
        "--channels-last/--channels-first",
        "input.image.channels_last",
        "Where the net wants the channels, if its shape does not say.",
        bool,
    ),
)
SCALING = (
    Flag("--method", "fit.method", "Fit a scaler: standard, minmax or robust."),
    Flag("--groups", "fit.groups", "Scale within the groups of these columns.", parse=listed),
    Flag("--impute", "fit.impute", "Fill gaps with the mean or the median."),
    Flag("--unseen", "fit.unseen", "For a group that was not fitted: global (default) or error."),
    Flag("--update", "fit.update", "Add the rows to this scaler, in place unless --save is given."),
    Flag("--batch-id", "fit.batch_id", "A rising number; an update that repeats counts once.", int),
)
INVERSE = Flag("--inverse", "model.inverse", "Undo a scaler, from its output columns.", bool)
DRIFT = (
    Flag(
        "--threshold", "drift.threshold", "Exit with 3 if a PSI is above this, such as 0.25.", float
    ),
    Flag("--max-shift", "drift.max_shift", "The same for a mean's shift in deviations.", float),
    Flag("--max-null-share", "drift.max_null_share", "The same for a share of nulls.", float),
    Flag("--max-unseen-share", "drift.max_unseen_share", "The same for unseen values.", float),
    Flag("--top", "drift.top", "How many rows to print; 20 by default.", int),
    Flag("--plot", "drift.plot", "Where the histograms go; NAME.drift.png by default."),
)
LABELS = (
    Flag("--label", "train.label", "The label column; 'label' by default."),
    Flag("--task", "train.task", "classification or regression."),
    Flag("--threshold", "train.threshold", "Predict the second class above this.", float),
)
EVALUATING = (
    Flag("--plot", "output.plot", "Where the plots go; by default beside the model."),
    Flag("--json", "output.json", "Print JSON instead of text.", bool),
    Flag("--html", "output.html", "Write a report in one HTML file there."),
    Flag("--false-positive-cost", "output.false_positive_cost", "For the best threshold.", float),
    Flag("--false-negative-cost", "output.false_negative_cost", "For the best threshold.", float),
)
_TRAINING = (
    *LABELS,
    Flag(
        "--treat",
        "model.treatments",
        "NAME=number, scaled, category, text, time or drop; may repeat.",
        list[str],
        _treatments,
    ),
    Flag("--class-weights", "train.class_weights", "balanced: all classes count alike."),
    Flag("--test", "train.test_path", "A table to report the accuracy or the error on."),
    Flag("--solver", "train.solver", "A Caffe solver file."),
    Flag("--epochs", "train.max_epochs", "Passes over the data.", int),
    Flag("--workers", "train.num_workers", "Tasks that train together.", int),
    Flag("--checkpoint", "train.checkpoint_dir", "A folder to save to and resume from."),
    Flag("--mlflow-experiment", "train.mlflow_experiment", "Log the run there."),
    Flag(
        "--new-head/--keep-head",
        "train.new_head",
        "Freeze the model and train a new last layer; the default for a pretrained one.",
        bool,
    ),
)
TRAINING = _TRAINING + tuple(
    _of_option(key, config.TRAINING_OPTIONS[name])
    for key, name in config.TRAINING_KEYS.items()
    if all(flag.key != f"train.{key}" for flag in _TRAINING)
)
STREAMING = (
    Flag("--stream", "stream.checkpoint_dir", "Watch the input, with this checkpoint folder."),
    Flag("--interval", "stream.interval", "Seconds between a stream's batches.", float),
    Flag("--once", "stream.once", "End a stream when it has caught up.", bool),
)
PARTITIONS = (
    Flag(
        "--partition-by", "output.partition_by", "A folder for each value of these.", parse=listed
    ),
    Flag("--incremental", "output.incremental", "Score only the partitions that changed.", bool),
)
WRITING = (
    Flag("--output", "output.path", "Where the table goes: Parquet, or CSV if it ends in .csv."),
    OVERWRITE,
    MASTER,
)

Verbose = Annotated[
    bool,
    typer.Option(
        "--verbose", help="Show Spark's log and stack traces.", callback=config.set_verbose
    ),
]
_JobFile = Annotated[
    Path | None, typer.Argument(help="A TOML job file. Flags win over it.", show_default=False)
]


def of_a_job(*flags: Flag) -> Callable[[Callable[[config.Job], None]], Callable[..., None]]:
    """Make a function of a job into a command that takes a job file and these flags."""

    def decorate(run: Callable[[config.Job], None]) -> Callable[..., None]:
        def command(job_file: Path | None, verbose: bool, **values: Any) -> None:
            given = {
                flag.key: flag.parse(value)
                for flag in flags
                if (value := values[flag.keyword]) not in (None, [])
            }
            reach_models_of(job := config.load_job(job_file, given))
            run(job)

        # Typer reads a command's arguments from its signature.
        annotations = {
            "job_file": _JobFile,
            **{flag.keyword: Annotated[flag.kind | None, flag.option] for flag in flags},
            "verbose": Verbose,
        }
        command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                inspect.Parameter(
                    name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind
                )
                for name, kind in annotations.items()
            ]
        )
        command.__annotations__ = annotations
        command.__name__, command.__doc__ = run.__name__, run.__doc__
        return command

    return decorate
