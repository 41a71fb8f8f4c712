"""What `train`, `predict` and `evaluate` do for a net that takes a table's raw columns."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparknorm import nn
from sparknorm.cli.csv.reading import Roles
from sparknorm.cli.io.inputs import Features
from sparknorm.cli.io.reading import read_table
from sparknorm.cli.io.typed_models import read_typed, takes_typed_columns
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.nets import begins_with_encoder, build_table_net
from sparknorm.core.signature import TABLE, TensorType
from sparknorm.errors import ConfigError
from sparknorm.formats import catalog
from sparknorm.nn.tables.codings import Binned, Scaled
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.spark.columns.sources import find, is_number

# A label of more different whole numbers than this is taken for a quantity.
_MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class RawFeatures(Features):
    """Columns of any type, which the net's TableEncoder finds by name."""

    def params(self, single: str, several: str) -> dict[str, Any]:
        return {several: self.table.features, "handleInvalid": self.handle_invalid}

    def input_type(self) -> TensorType:
        return TensorType(TABLE)

    def model(self, section: config.Model, given: catalog.Model | None) -> catalog.Model:
        if given is not None:
            module = given.module
        elif section.layers:
            module = build_table_net(section.layers, section.treatments)
        else:
            module = nn.TableEncoder(section.treatments or {})
        module = module.astype(section.dtype) if section.dtype else module
        return catalog.Model(module, None, dict(given.job) if given else {})


def takes_raw_columns(section: config.Model, model: catalog.Model | None) -> bool:
    """Whether the job's net begins with a TableEncoder, as the default net does."""
    if model is not None:
        return encoder_of(model.module) is not None
    return not section.layers or begins_with_encoder(section.layers)


def read_features(
    spark: SparkSession,
    section: config.Model,
    source: config.Input,
    path: str,
    model: catalog.Model | None,
    label: str | None = None,
    is_label_text: bool = False,
    **options: Any,
) -> Features:
    """The table at `path`, read for the job's net. The `options` are those of `read_table`."""
    texts = [label] if label and is_label_text else []
    if not takes_raw_columns(section, model):
        if section.treatments:
            raise ConfigError("--treat needs a net that begins with a TableEncoder")
        if model is not None and takes_typed_columns(model.module):
            return read_typed(spark, source, path, model.module, label, texts, **options)
        table = read_table(spark, source, path, roles=Roles(label, texts), **options)
        return Features.of(table, source, model)
    encoder = encoder_of(model.module) if model else None
    if encoder is not None and encoder.codings:
        source = dataclasses.replace(source, columns=tuple(encoder.columns))
        # A column that was fitted with its own notation or unit is read by the encoder alone.
        numbers = {
            c.column
            for c in encoder.codings
            if isinstance(c, Scaled) or (isinstance(c, Binned) and c.reading == "number")
            if not (c.notation or c.unit)
        }
        texts += [name for name in encoder.columns if name not in numbers]
        roles = Roles(label, texts, "numeral")
    else:
        source = dataclasses.replace(source, columns=source.columns or ("*",))
        asked = (section.treatments or {}).items()
        texts += [name for name, treatment in asked if treatment not in ("number", "scaled")]
        roles = Roles(label, texts, None)
    table = read_table(spark, source, path, roles=roles, **options)
    if table.format == "images":
        raise ConfigError("images need a model: give --model, or [model] layers in a job file")
    return RawFeatures(table, None, None, source.handle_invalid)


def task_for(df: DataFrame, label: str) -> str:
    """Regression for arrays, fractions or many different numbers. It says what it chose."""
    column, kind = find(df, label)
    if is_number(kind):
        values = df.select(column.cast("double")).dropna().distinct()
        found = [value for (value,) in values.take(_MOST_NUMBERED_CLASSES + 1)]
        are_classes = len(found) <= _MOST_NUMBERED_CLASSES and all(v.is_integer() for v in found)
    else:
        are_classes = kind.typeName() == "string"
    task = "classification" if are_classes else "regression"
    terminal.say(f"Task: {task}, judging by the column {label!r}; --task overrules that")
    return task
