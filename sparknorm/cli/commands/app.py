"""The commands and their flags. Each imports what it needs, so `inspect` skips Spark."""

import json
from typing import Annotated, Any

import typer

import sparknorm
from sparknorm.cli.io import catalog
from sparknorm.cli.job import config, flags, terminal
from sparknorm.cli.job.flags import Verbose
from sparknorm.cli.job.places import reached
from sparknorm.core import checks
from sparknorm.errors import ConfigError
from sparknorm.models.model import Model

app = typer.Typer(
    help="Neural nets on Spark, with results that ignore the partitioning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _text(flag: str, explanation: str) -> Any:
    return typer.Option(flag, help=explanation, show_default=False)


ModelFile = Annotated[
    str, typer.Argument(help="A .safetensors, .onnx, .bigdl or .prototxt file, or a saved stage.")
]
Weights = Annotated[str | None, flags.WEIGHTS.option]
Outputs = Annotated[str | None, flags.OUTPUTS.option]
Shape = Annotated[str | None, flags.SHAPE.option]
Overwrite = Annotated[bool, flags.OVERWRITE.option]
Master = Annotated[str | None, flags.MASTER.option]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


@app.command()
@flags.of_a_job(
    *flags.READING, *flags.IMAGES, *flags.SCALING, flags.DDOF, flags.SAVE, *flags.WRITING
)
def fit(job: config.Job) -> None:
    """Fit or update a scaler, or fit a net's batch-norm statistics."""
    from sparknorm.cli.commands.fit import run

    run(job)


@app.command()
@flags.of_a_job(*flags.READING, *flags.IMAGES, *flags.TRAINING, flags.SAVE, *flags.WRITING)
def train(job: config.Job) -> None:
    """Train a net. Without a model, make one that takes the table as it is."""
    from sparknorm.cli.commands.train import run

    run(job)


@app.command()
@flags.of_a_job(
    *flags.READING,
    *flags.IMAGES,
    flags.INVERSE,
    flags.TOP_K,
    *flags.STREAMING,
    *flags.PARTITIONS,
    *flags.WRITING,
)
def predict(job: config.Job) -> None:
    """Run a model over a table, a folder of images or a stream of files."""
    from sparknorm.cli.commands.predict import run

    run(job)


@app.command()
@flags.of_a_job(*flags.READING, *flags.DRIFT, *flags.WRITING)
def drift(job: config.Job) -> None:
    """Show how a table differs from the one that a model was fitted on, worst columns first."""
    from sparknorm.cli.commands.drift import run

    raise typer.Exit(run(job))


@app.command()
@flags.of_a_job(
    *flags.READING, *flags.IMAGES, *flags.LABELS, *flags.EVALUATING, flags.OVERWRITE, flags.MASTER
)
def evaluate(job: config.Job) -> None:
    """Measure a trained model on labelled rows: AUC, F1 and confusion, or RMSE, MAE and R²."""
    from sparknorm.cli.commands.evaluate import run

    for path in filter(None, [job.output.plot, job.output.html]):
        catalog.check_replaceable(reached(path, job.spark))
    run(job)


def _open(
    path: str,
    weights: str | None,
    outputs: str | None,
    shape: str | None,
    *,
    weightless: bool = False,
) -> Model:
    row = None if shape is None else flags.sizes(shape)
    return catalog.open_model(
        reached(path),
        reached(weights) if weights else None,
        shape=checks.checked("the model", "--shape", checks.row_shape, row),
        outputs=None if outputs is None else flags.listed(outputs),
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
    from sparknorm.cli.reports import inspection

    opened = _open(model, weights, outputs, shape, weightless=True)
    if as_json:
        print(json.dumps(inspection.summary(opened), indent=1))
    else:
        inspection.show(opened)


@app.command()
def convert(
    model: ModelFile,
    target: Annotated[str, typer.Argument(help="A .safetensors, .onnx or .prototxt file.")],
    weights: Weights = None,
    outputs: Outputs = None,
    shape: Shape = None,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
) -> None:
    """Write a model in another format. A prototxt gets a caffemodel beside it."""
    path = reached(target)
    files = catalog.files_of(path)
    catalog.check_free(files, overwrite)
    opened = _open(model, weights, outputs, shape)
    catalog.save_model(
        opened, path, overwrite=overwrite, **catalog.last_batch(opened, reached(model))
    )
    terminal.say("Wrote " + " and ".join(map(str, files)))


@app.command()
def audit(
    model: ModelFile,
    prototxt: Annotated[str, typer.Argument(help="The Caffe net that the model should match.")],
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
        reached(prototxt),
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
    output: Annotated[str, typer.Option(help="The folder for the results.")] = "output/demo",
    overwrite: Overwrite = False,
    master: Master = None,
    verbose: Verbose = False,
) -> None:
    """Fit models of handwritten digits, with and without Spark, and compare their bits."""
    from sparknorm.cli.commands.demo import run

    run(reached(output, section := config.Spark(master)), overwrite, section)


@app.command()
@flags.of_a_job(flags.MASTER)
def doctor(job: config.Job) -> None:
    """Check Java, versions, engine, threads, slots and whether workers reach each other."""
    from sparknorm.cli.commands.doctor import run

    raise typer.Exit(0 if run(job.spark) else 1)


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
