"""The commands and their flags. Each imports what it needs, so `inspect` skips Spark."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

import sparknorm
from sparknorm.cli import config, terminal
from sparknorm.core import checks
from sparknorm.errors import ConfigError
from sparknorm.formats import catalog

app = typer.Typer(
    help="Neural nets on Spark, with results that ignore the partitioning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _text(flag: str, explanation: str) -> Any:
    return typer.Option(flag, help=explanation, show_default=False)


def _set_verbose(verbose: bool) -> None:
    if verbose:
        os.environ[config.VERBOSE_VARIABLE] = "1"


JobFile = Annotated[
    Path | None, typer.Argument(help="A TOML job file. Flags win over it.", show_default=False)
]
ModelFile = Annotated[
    Path, typer.Argument(help="A .safetensors, .onnx, .bigdl or .prototxt file, or a saved stage.")
]
Model = Annotated[str | None, _text("--model", "A model file in any format.")]
Weights = Annotated[str | None, _text("--weights", "A caffemodel, or BigDL's weights file.")]
Outputs = Annotated[str | None, _text("--outputs", "Cut a Caffe net at these blobs.")]
Input = Annotated[str | None, _text("--input", "Parquet, CSV, or a folder of images.")]
Format = Annotated[str | None, _text("--format", "parquet, csv or images, where names do not say.")]
Columns = Annotated[
    str | None, _text("--columns", "Feature columns or patterns, such as 'age,pixel*'.")
]
Shape = Annotated[str | None, _text("--shape", "The shape of one row, such as 3,32,32.")]
Invalid = Annotated[str | None, _text("--handle-invalid", "error, skip or keep.")]
Separator = Annotated[str | None, _text("--separator", "Of CSV cells: a character, or tab.")]
Decimal = Annotated[str | None, _text("--decimal", "The decimal mark of CSV numbers: . or ,")]
SkipLines = Annotated[int | None, _text("--skip-lines", "Lines of text above the CSV header.")]
Encoding = Annotated[str | None, _text("--encoding", "Of a CSV file; UTF-8 by default.")]
ImageSize = Annotated[str | None, _text("--image-size", "Height,width; by default the model's.")]
ChannelOrder = Annotated[str | None, _text("--channel-order", "rgb, bgr or gray.")]
Mean = Annotated[str | None, _text("--mean", "Subtracted from pixels of 0 to 255; one or three.")]
Scale = Annotated[str | None, _text("--scale", "Then multiplied by; one or three.")]
Save = Annotated[
    str | None, _text("--save", "Where the model goes: .safetensors, .onnx or .prototxt.")
]
Output = Annotated[
    str | None, _text("--output", "Where the table goes: Parquet, or CSV if it ends in .csv.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier output.")]
Master = Annotated[str | None, _text("--master", "A Spark master or sc:// URL; local by default.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Verbose = Annotated[
    bool,
    typer.Option("--verbose", help="Show Spark's log and stack traces.", callback=_set_verbose),
]


def _list(text: str | None, kind: type = str) -> list[Any] | None:
    try:
        return None if text is None else [kind(part.strip()) for part in text.split(",")]
    except ValueError:
        raise ConfigError(f"expected numbers with commas between them, got {text!r}") from None


def _sizes(text: str | None) -> list[int] | None:
    return _list(text and text.lower().replace("x", ","), int)


def _job(flags: dict[str, Any], **sections: dict[str, Any]) -> config.Job:
    """The job file, under the flags that `fit`, `train` and `predict` share."""
    size = _sizes(flags.get("image_size"))
    image = {
        "size": size and (size * 2 if len(size) == 1 else size),
        "channel_order": flags.get("channel_order"),
        "mean": _list(flags.get("mean"), float),
        "scale": _list(flags.get("scale"), float),
    }
    same_name = ("format", "handle_invalid", "separator", "decimal", "skip_lines", "encoding")
    return config.load_job(
        flags["job_file"],
        model={
            "path": flags["model"],
            "weights": flags["weights"],
            "outputs": _list(flags["outputs"]),
        },
        input={
            "path": flags["source"],
            "columns": _list(flags["columns"]),
            "shape": _sizes(flags["shape"]),
            "image": {key: value for key, value in image.items() if value is not None} or None,
            **{key: flags[key] for key in same_name},
        },
        output={
            "model": flags.get("save"),
            "path": flags["output"],
            "overwrite": flags["overwrite"] or None,
        },
        spark={"master": flags["master"]},
        **sections,
    )


@app.command()
def fit(
    job_file: JobFile = None,
    model: Model = None,
    weights: Weights = None,
    outputs: Outputs = None,
    source: Input = None,
    format: Format = None,
    columns: Columns = None,
    shape: Shape = None,
    handle_invalid: Invalid = None,
    separator: Separator = None,
    decimal: Decimal = None,
    skip_lines: SkipLines = None,
    encoding: Encoding = None,
    ddof: Annotated[
        int | None, _text("--ddof", "1 for the sample variance (default), or 0.")
    ] = None,
    save: Save = None,
    output: Output = None,
    overwrite: Overwrite = False,
    master: Master = None,
    verbose: Verbose = False,
) -> None:
    """Fit batch-norm statistics to a table. Without a model, fit one BatchNorm layer."""
    job = _job(locals(), fit={"ddof": ddof})
    from sparknorm.cli.fit import run

    run(job)


@app.command()
def train(
    job_file: JobFile = None,
    model: Model = None,
    weights: Weights = None,
    outputs: Outputs = None,
    source: Input = None,
    format: Format = None,
    columns: Columns = None,
    shape: Shape = None,
    handle_invalid: Invalid = None,
    separator: Separator = None,
    decimal: Decimal = None,
    skip_lines: SkipLines = None,
    encoding: Encoding = None,
    label: Annotated[str | None, _text("--label", "The label column; 'label' by default.")] = None,
    solver: Annotated[str | None, _text("--solver", "A Caffe solver file.")] = None,
    epochs: Annotated[int | None, _text("--epochs", "Passes over the data.")] = None,
    workers: Annotated[int | None, _text("--workers", "Tasks that train together.")] = None,
    checkpoint: Annotated[
        str | None, _text("--checkpoint", "A folder to save to and resume from.")
    ] = None,
    mlflow_experiment: Annotated[
        str | None, _text("--mlflow-experiment", "Log the run there.")
    ] = None,
    save: Save = None,
    output: Output = None,
    overwrite: Overwrite = False,
    master: Master = None,
    verbose: Verbose = False,
) -> None:
    """Train a net, with batch norm synchronized across the workers."""
    given = {"label": label, "solver": solver, "max_epochs": epochs, "num_workers": workers}
    job = _job(
        locals(),
        train=given | {"checkpoint_dir": checkpoint, "mlflow_experiment": mlflow_experiment},
    )
    from sparknorm.cli.train import run

    run(job)


@app.command()
def predict(
    job_file: JobFile = None,
    model: Model = None,
    weights: Weights = None,
    outputs: Outputs = None,
    source: Input = None,
    format: Format = None,
    columns: Columns = None,
    shape: Shape = None,
    handle_invalid: Invalid = None,
    separator: Separator = None,
    decimal: Decimal = None,
    skip_lines: SkipLines = None,
    encoding: Encoding = None,
    image_size: ImageSize = None,
    channel_order: ChannelOrder = None,
    mean: Mean = None,
    scale: Scale = None,
    stream: Annotated[
        str | None, _text("--stream", "Watch the input folder, with this checkpoint folder.")
    ] = None,
    interval: Annotated[
        float | None, _text("--interval", "Seconds between a stream's batches.")
    ] = None,
    once: Annotated[
        bool, typer.Option("--once", help="End a stream when it has caught up.")
    ] = False,
    output: Output = None,
    overwrite: Overwrite = False,
    master: Master = None,
    verbose: Verbose = False,
) -> None:
    """Run a model over a table, a folder of images or a stream of files."""
    job = _job(
        locals(), stream={"checkpoint_dir": stream, "interval": interval, "once": once or None}
    )
    from sparknorm.cli.predict import run

    run(job, model)


def _open(
    path: Path,
    weights: str | None,
    outputs: str | None,
    shape: str | None,
    *,
    weightless: bool = False,
) -> catalog.Model:
    return catalog.open_model(
        path,
        Path(weights) if weights else None,
        shape=checks.checked("the model", "--shape", checks.row_shape, _sizes(shape)),
        outputs=_list(outputs),
        weightless=weightless,
    )


@app.command()
def inspect(
    model: ModelFile,
    weights: Weights = None,
    outputs: Outputs = None,
    shape: Shape = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Show a model's layers, output shapes, parameter counts and batch-norm health."""
    from sparknorm.cli import inspection

    opened = _open(model, weights, outputs, shape, weightless=True)
    if as_json:
        print(json.dumps(inspection.summary(opened), indent=1))
    else:
        inspection.show(opened)


@app.command()
def convert(
    model: ModelFile,
    target: Annotated[Path, typer.Argument(help="A .safetensors, .onnx or .prototxt file.")],
    weights: Weights = None,
    outputs: Outputs = None,
    shape: Shape = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
) -> None:
    """Write a model in another format. A prototxt gets a caffemodel beside it."""
    catalog.check_free(catalog.files_of(target), overwrite)
    catalog.save_model(_open(model, weights, outputs, shape), target)
    terminal.say("Wrote " + " and ".join(map(str, catalog.files_of(target))))


@app.command()
def audit(
    model: ModelFile,
    prototxt: Annotated[Path, typer.Argument(help="The Caffe net that the model should match.")],
    weights: Weights = None,
    shape: Shape = None,
    phase: Annotated[
        str | None, _text("--phase", "TRAIN or TEST; by default the model's mode.")
    ] = None,
    rename: Annotated[
        list[str] | None, _text("--rename", "PROTOTXT_NAME=MODEL_NAME; may repeat.")
    ] = None,
    ignore_type: Annotated[
        list[str] | None, _text("--ignore-type", "A layer type; may repeat.")
    ] = None,
    ignore_name: Annotated[
        list[str] | None, _text("--ignore-name", "A layer name; may repeat.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check a model's hyperparameters against a prototxt. Exits with 1 on a mismatch."""
    from sparknorm.formats import caffe

    pairs = [pair.partition("=") for pair in rename or ()]
    if not all(all(parts) for parts in pairs):
        raise ConfigError("--rename takes PROTOTXT_NAME=MODEL_NAME")
    report = caffe.audit(
        _open(model, weights, None, shape, weightless=True).module,
        prototxt,
        rename={theirs: ours for theirs, _, ours in pairs},
        ignore_types=ignore_type or (),
        ignore_names=ignore_name or (),
        phase=phase and phase.upper(),
    )
    if as_json:
        print(json.dumps(report.to_json(), indent=1))
    else:
        rows = [(f.severity, f.layer, f.field, f.expected, f.actual) for f in report.findings]
        if rows:
            terminal.show_table(["Severity", "Layer", "Field", "Prototxt", "Model"], rows)
        terminal.say(f"The model {'matches' if report.ok else 'does not match'} {prototxt}")
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def demo(
    output: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("output/demo"),
    overwrite: Overwrite = False,
    master: Master = None,
    verbose: Verbose = False,
) -> None:
    """Normalize and classify handwritten digits, however they are partitioned."""
    from sparknorm.cli.demo import run

    run(output, overwrite, config.Spark(master))


@app.command()
def doctor(job_file: JobFile = None, master: Master = None, verbose: Verbose = False) -> None:
    """Check Java, versions, engine, threads, slots and whether workers reach each other."""
    from sparknorm.cli.doctor import run

    raise typer.Exit(0 if run(config.load_job(job_file, spark={"master": master}).spark) else 1)


def _print_version(asked: bool) -> None:
    if asked:
        terminal.say(sparknorm.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    pass
