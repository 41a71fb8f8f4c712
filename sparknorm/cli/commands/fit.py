"""`sparknorm fit`."""

from dataclasses import replace

from sparknorm import nn
from sparknorm.cli.commands import predict, scalers
from sparknorm.cli.io import catalog
from sparknorm.cli.io.inputs import Features, open_given, tensor_inputs
from sparknorm.cli.io.reading import read_table
from sparknorm.cli.io.small_tables import fit_on_driver, is_small
from sparknorm.cli.io.writing import free_model_path, optional_table, write_output
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.session import open_session
from sparknorm.cli.reports import inspection
from sparknorm.frames.inputs import Inputs
from sparknorm.spark import fit_statistics


def run(job: config.Job) -> None:
    if scalers.is_wanted(job.fit):
        scalers.fit(job)
        return
    source_path = config.required(job.input.path, "[input] path", "--input")
    model_path = free_model_path(job.output)
    based_on = catalog.content_before_update(job.model.path, model_path)
    given = open_given(job, job.model.path) if job.model.path else None
    spark = open_session(job.spark, input_path=source_path)
    target = optional_table(spark, job)
    columns = job.input.columns or (catalog.columns_of(given) if given else None)
    table = read_table(spark, replace(job.input, columns=columns), source_path, to_learn_from=True)
    inputs = tensor_inputs(table, job.input, given.inputs if given else Inputs())
    features = Features(table, inputs, is_tensor=True)
    layers = job.model.layers or (_scaler(inputs),)
    model = features.to_fit(replace(job.model, layers=layers), given)
    if target and not is_small(features):
        predict.scored(job, model, features)  # Schema errors come before the work.
    with terminal.working("fitting the statistics"):
        model = replace(model, module=_fitted(model.module, features, job.fit.ddof))
    output = predict.scored(job, model, features) if target else None
    catalog.save_model(model, model_path, overwrite=job.output.overwrite, based_on=based_on)
    inspection.show(model)
    terminal.say(f"Model: {model_path}")
    if target and output is not None:
        write_output(job, output, target)


def _fitted(module: nn.Module, features: Features, ddof: int) -> nn.Module:
    if is_small(features):
        return fit_on_driver(module, features, ddof)
    return fit_statistics(
        module,
        features.table.df,
        features.table.features,
        ddof=ddof,
        input_shape=features.inputs.shape,
        image=features.inputs.image,
        handle_invalid=features.inputs.handle_invalid,
    )


def _scaler(inputs: Inputs) -> dict[str, object]:
    """The layer of a fit without a model. Any eps above 0 would swamp a column in small units."""
    channels_last = inputs.image is not None and inputs.image.channels_last
    return {"type": "BatchNorm", "eps": 0, "channel_axis": -1 if channels_last else 1}
