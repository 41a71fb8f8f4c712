"""Reading a table for a net that takes raw columns, typed inputs or one tensor of floats."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pyspark.sql import SparkSession

from sparknorm.cli.csv.reading import CsvTyping
from sparknorm.cli.io.catalog import columns_of
from sparknorm.cli.io.inputs import Features, tensor_inputs
from sparknorm.cli.io.reading import Table, read_table
from sparknorm.cli.job import config
from sparknorm.cli.job.nets import begins_with_encoder
from sparknorm.core.signature import BYTES, TEXT
from sparknorm.core.type_inference import named_inputs
from sparknorm.errors import ConfigError
from sparknorm.frames.inputs import Inputs
from sparknorm.models.model import Model
from sparknorm.nn.tables.codings import DURATION, KEY_RULES, Binned, Categories, Scaled
from sparknorm.nn.tables.encoder import encoder_of

# Reads the table, given its feature columns and how a CSV file types them.
_Read = Callable[[tuple[str, ...] | None, CsvTyping], Table]


def takes_raw_columns(section: config.Model, model: Model | None) -> bool:
    """Whether the job's net begins with a TableEncoder, as the default net does."""
    if model is not None:
        return encoder_of(model.module) is not None
    return not section.layers or begins_with_encoder(section.layers)


def read_features(
    spark: SparkSession,
    section: config.Model,
    source: config.Input,
    path: str,
    model: Model | None,
    label: str | None = None,
    is_label_text: bool = False,
    **options: Any,
) -> Features:
    """The table at `path`, read for the job's net. The `options` are those of `read_table`.

    What `source` does not say of the columns and the images, the model does.
    """

    def read(columns: tuple[str, ...] | None, csv_typing: CsvTyping) -> Table:
        texts = [*csv_typing.texts, label] if label and is_label_text else csv_typing.texts
        csv_typing = csv_typing._replace(label=label, texts=texts)
        return read_table(
            spark, replace(source, columns=columns), path, csv_typing=csv_typing, **options
        )

    if takes_raw_columns(section, model):
        options["keeps_duration"] = lambda name: name != label and _takes_duration(model, name)
        return _raw(read, section, source, model)
    if section.treatments:
        raise ConfigError("--treat needs a net that begins with a TableEncoder")
    if model is not None and _takes_typed_columns(model):
        return _typed(read, source, model)
    table = read(source.columns or (columns_of(model) if model else None), CsvTyping())
    inputs = tensor_inputs(table, source, model.inputs if model else Inputs())
    return Features(table, inputs, is_tensor=True)


def _takes_duration(model: Model | None, name: str) -> bool:
    """A fit learns durations as such. A fitted model may have learned them as bare counts."""
    encoder = encoder_of(model.module) if model else None
    if encoder is None or not encoder.codings:
        return True
    coding = next((c for c in encoder.codings if c.column.lower() == name.lower()), None)
    if isinstance(coding, Categories):
        return coding.rules == KEY_RULES
    return isinstance(coding, Binned | Scaled) and coding.unit == DURATION


def _raw(read: _Read, section: config.Model, source: config.Input, model: Model | None) -> Features:
    encoder = encoder_of(model.module) if model else None
    if encoder is not None and encoder.codings:
        # A column that was fitted with its own notation or unit is read by the encoder alone.
        numbers = {
            c.column
            for c in encoder.codings
            if isinstance(c, Scaled) or (isinstance(c, Binned) and c.reading == "number")
            if not (c.notation or c.unit)
        }
        texts = [name for name in encoder.columns if name not in numbers]
        table = read(tuple(encoder.columns), CsvTyping(texts=texts, features="numeral"))
    else:
        asked = (section.treatments or {}).items()
        texts = [name for name, treatment in asked if treatment not in ("number", "scaled")]
        table = read(source.columns, CsvTyping(texts=texts, features=None))
    if table.format == "images":
        raise ConfigError("images need a model: give --model, or [model] layers in a job file")
    named = table.features if source.columns else None
    return Features(table, Inputs(named, handle_invalid=source.handle_invalid))


def _takes_typed_columns(model: Model) -> bool:
    net = model.module
    if net.takes_several:
        return bool(net.input_names or model.inputs.columns)
    return any(kind.kind in (TEXT, BYTES) for kind in named_inputs(net).values())


def _typed(read: _Read, source: config.Input, model: Model) -> Features:
    """Unless columns are named, an input reads the column of its own name, or a file's content."""
    if source.image or source.shape:
        raise ConfigError("this model prepares its own input, so drop --shape and image options")
    net, inputs = model.module, replace(model.inputs, handle_invalid=source.handle_invalid)
    if inputs.columns is not None and not source.columns:
        texts = [names[0] for names, kind in inputs.by_input(net) if kind.kind in (TEXT, BYTES)]
        return Features(read(columns_of(model), CsvTyping(texts=texts)), inputs)
    kinds = named_inputs(net)
    names = source.columns or tuple("content" if k.kind == BYTES else n for n, k in kinds.items())
    pairs = zip(names, kinds.values(), strict=False)
    table = read(
        names, CsvTyping(texts=[name for name, kind in pairs if kind.kind in (TEXT, BYTES)])
    )
    if len(table.features) != len(kinds):
        raise ConfigError(f"--columns must name one column for each input: {', '.join(kinds)}")
    columns = dict(zip(kinds, table.features, strict=True)) if net.takes_several else table.features
    return Features(table, replace(inputs, columns=columns))
