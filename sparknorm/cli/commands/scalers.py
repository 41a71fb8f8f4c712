"""`sparknorm fit` and `sparknorm predict` for a scaler."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.cli.io import catalog
from sparknorm.cli.io.reading import Table, folder_text, read_table
from sparknorm.cli.io.writing import (
    free_model_path,
    optional_table,
    output_format,
    ready_for,
    write_output,
)
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.choosing import chosen
from sparknorm.cli.job.session import open_session
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.files import located
from sparknorm.frames.inputs import Inputs
from sparknorm.ml import Scaler, ScalerModel, as_stage
from sparknorm.models.model import Model
from sparknorm.models.tasks import FeatureExtraction
from sparknorm.nn import ColumnScaler
from sparknorm.spark.columns.sources import find, is_number, matching, type_of
from sparknorm.spark.platform.remote_errors import sql_error
from sparknorm.spark.storage.outputs import OutputFolder
from sparknorm.spark.storage.paths import anchored

_FILE_ENDING = ".safetensors"


def is_wanted(section: config.Fit) -> bool:
    """Whether a fit is to make a scaler, and not to fit a net's batch norm."""
    return any([section.method, section.groups, section.impute, section.unseen, section.update])


def fit(job: config.Job) -> None:
    source_path = config.required(job.input.path, "[input] path", "--input")
    if job.model.path or job.model.layers:
        raise ConfigError("a scaler takes no net; to add rows to a saved one, give --update MODEL")
    output, update = job.output, job.fit.update
    if update and Path(output.model or update) == Path(update):
        output = dataclasses.replace(output, model=update, overwrite=True)
    path = config.required(output.model, "[output] model", "--save")
    file = free_model_path(output) if _is_file(path) else None
    spark = open_session(job.spark, input_path=source_path)
    if file is None:
        folder = OutputFolder(spark, path, "stage", overwrite_hint="give --overwrite")
        folder.check(overwrite=output.overwrite, needed=filter(None, [source_path, output.path]))
    target = optional_table(spark, job)
    # A saved stage remembers by itself what it was loaded from.
    based_on = None if file is None else catalog.content_before_update(update, file)
    with terminal.working("fitting the statistics"):
        model, df = (_updated if update else _fitted)(spark, job, source_path)
    # The model comes last, so that a run that failed can be repeated without counting rows twice.
    if target:
        write_output(job, _scaled(job, model, df), target)
    if file is None:
        (model.write().overwrite() if output.overwrite else model.write()).save(anchored(path))
    else:
        module = model.toModule()
        catalog.save_model(
            Model(module, model.model.task, Inputs(module.columns, (module.width,))),
            file,
            overwrite=output.overwrite,
            based_on=based_on,
            last_batch=model.lastBatchId,
            last_digest=model.lastBatchDigest,
        )
    terminal.say(f"{model.module!r}\nModel: {path}")


def _is_file(path: str) -> bool:
    """A scaler is one file, or a saved stage, which is a folder."""
    ending = Path(path).suffix.lower()
    if ending in (".onnx", ".prototxt", ".caffemodel"):
        raise ConfigError(f"{path}: a scaler is a {_FILE_ENDING} file or a folder")
    return ending == _FILE_ENDING


def _fitted(spark: SparkSession, job: config.Job, path: str) -> tuple[ScalerModel, DataFrame]:
    table, section = read_table(spark, job.input, path, to_learn_from=True), job.fit
    groups = chosen(section.groups, table.df.columns) if section.groups else None
    names = [name for name in table.features if name not in (groups or ())]
    if not names:
        raise ConfigError("--columns names only group columns")
    scaler = Scaler(
        **({"inputCol": names[0]} if len(names) == 1 else {"inputCols": names}),
        **_outputs(job.output, names, is_number(type_of(table.df, names[0]))),
        method=section.method,
        groupCols=groups,
        impute=section.impute,
        ddof=section.ddof,
        handleUnseen=section.unseen,
    )
    if job.output.path:
        ready_for(output_format(job.output), table.df)
    model = scaler.fit(table.df)
    if section.batch_id is not None:
        model = model.withLastBatchId(section.batch_id)
    return model, table.df


def _updated(spark: SparkSession, job: config.Job, path: str) -> tuple[ScalerModel, DataFrame]:
    section = job.fit
    model = opened(job, section.update or "")
    fitted = {
        "--method": (section.method, model.getOrDefault("method")),
        "--impute": (section.impute, model.module.impute),
        "--ddof": (section.ddof if "fit.ddof" in job.flagged else None, model.module.ddof),
        "--groups": (section.groups, model.module.group_columns),
    }
    for flag, (given, own) in fitted.items():
        if given is not None and str(given).lower() != str(own).lower():
            raise ConfigError(f"{flag} is {given}, but the scaler was fitted with {own or 'none'}")
    df = rows_for(spark, job.input, path, model.module, to_update=True, to_learn_from=True)
    updated = model.update(df, section.batch_id)
    if section.batch_id is not None and section.batch_id == model.lastBatchId:
        terminal.say(f"Batch {section.batch_id} is already counted.")
    return (updated.setParams(handleUnseen=section.unseen) if section.unseen else updated), df


def opened(job: config.Job, path: str) -> ScalerModel:
    """The scaler in a file or a folder. Spark must be running."""
    if not _is_file(path):
        stage: ScalerModel = ScalerModel.load(anchored(path))
        return stage.setParams(**_named_outputs(job.output))
    given = catalog.open_model(located(path))
    module = given.module
    if not isinstance(module, ColumnScaler):
        raise ConfigError(
            f"{path} keeps no counts of its data; fit it with --method standard to update it "
            "or to measure drift"
        )
    model: ScalerModel = as_stage(given)
    if given.task == FeatureExtraction():
        model.setParams(**_outputs(job.output, module.columns, module.takes_scalars))
    notes = catalog.last_batch(given, located(path))
    model = model.withLastBatchId(notes["last_batch"], notes["last_digest"])
    return model.setParams(**_named_outputs(job.output))


def _outputs(output: config.Output, names: Sequence[str], are_scalars: bool) -> dict[str, Any]:
    by_default = {"outputCols": [f"{name}_scaled" for name in names]} if are_scalars else {}
    return by_default | _named_outputs(output)


def _named_outputs(output: config.Output) -> dict[str, Any]:
    """The params for the output columns that the job names, if it does."""
    if output.columns:
        return {"outputCol": None, "outputCols": output.columns}
    if output.type or output.column != config.Output().column:
        return {"outputCols": None, "outputCol": output.column, "outputType": output.type}
    return {}


def rows_for(
    spark: SparkSession,
    source: config.Input,
    path: str,
    module: ColumnScaler,
    *,
    to_update: bool = False,
    **how: Any,
) -> DataFrame:
    """The table with the scaler's input columns, which --columns may only repeat."""
    table = read_table(
        spark, dataclasses.replace(source, columns=source.columns or module.columns), path, **how
    )
    given = {name.lower() for name in table.features} - set(map(str.lower, module.group_columns))
    different = given ^ set(map(str.lower, module.columns))
    if different:
        name = min(different)
        side = "has no" if name in given else "also needs the"
        raise SchemaError(f"the scaler {side} column {name!r}; it has {', '.join(module.columns)}")
    return _in_fitted_types(table, module, [*module.group_columns, *module.columns * to_update])


def _in_fitted_types(table: Table, module: ColumnScaler, names: Sequence[str]) -> DataFrame:
    """A CSV file and a partition's name have no types, so their columns take those of the fit."""
    casts = {}
    for name in (n for n in names if table.format == "csv" or matching(table.df, folder_text(n))):
        (column, found), kind = find(table.df, name), module.types[name]
        if kind != found.simpleString():
            cast = column.cast(kind)
            is_lost = column.isNotNull() & (
                cast.isNull() if kind == "float" else ~cast.eqNullSafe(column)
            )
            error = sql_error(
                f"column {name!r} was fitted as {kind}, but holds ", column.cast("string")
            )
            casts[name] = sf.when(is_lost, error).otherwise(cast)
    return table.df.withColumns(casts) if casts else table.df


def scored(
    spark: SparkSession, job: config.Job, path: str, source_path: str, **how: Any
) -> DataFrame:
    """The table that `predict` writes: scaled, or with --inverse in its original units."""
    model = opened(job, path)
    if not job.model.inverse:
        rows = rows_for(spark, job.input, source_path, model.module, **how)
        return _scaled(job, model, rows)
    scaled = model.getOrDefault("outputCols" if model.isSet("outputCols") else "outputCol")
    source = dataclasses.replace(job.input, columns=scaled)
    table = read_table(spark, source, source_path, **how)
    df = model.inverse(_in_fitted_types(table, model.module, model.module.group_columns))
    return ready_for(output_format(job.output), df)


def _scaled(job: config.Job, model: ScalerModel, df: DataFrame) -> DataFrame:
    return ready_for(output_format(job.output), model.transform(df))
