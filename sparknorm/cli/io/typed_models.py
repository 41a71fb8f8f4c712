"""Feeding a model that takes text, files or several inputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from sparknorm.cli.csv.reading import Roles
from sparknorm.cli.io.inputs import Features
from sparknorm.cli.io.reading import read_table
from sparknorm.cli.job import config
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.core.signature import BYTES, TEXT, TensorType
from sparknorm.core.type_inference import named_inputs
from sparknorm.errors import ConfigError
from sparknorm.formats import catalog


def takes_typed_columns(net: Module) -> bool:
    if net.takes_several:
        return bool(net.input_names)
    return any(kind.kind in (TEXT, BYTES) for kind in named_inputs(net).values())


@dataclass(frozen=True)
class TypedFeatures(Features):
    """One column for each of the model's `inputs`, in their order."""

    inputs: Mapping[str, TensorType]

    def params(self, single: str, several: str) -> dict[str, Any]:
        columns = dict(zip(self.inputs, self.table.features, strict=True))
        return {"inputMap": columns, "handleInvalid": self.handle_invalid}

    def input_type(self) -> Value:
        first, *others = self.inputs.values()
        return (first, *others) if others else first

    def model(self, section: config.Model, given: catalog.Model | None) -> catalog.Model:
        assert given is not None
        module = given.module.astype(section.dtype) if section.dtype else given.module
        return catalog.Model(module, None, given.job | {"columns": self.table.features})


def read_typed(
    spark: SparkSession,
    source: config.Input,
    path: str,
    net: Module,
    label: str | None,
    texts: Sequence[str],
    **options: Any,
) -> TypedFeatures:
    """Without --columns, an input reads the column of its own name, or a file's content."""
    if source.image or source.shape:
        raise ConfigError("this model prepares its own input, so drop --shape and image options")
    inputs = named_inputs(net)
    names = source.columns or ["content" if k.kind == BYTES else n for n, k in inputs.items()]
    pairs = zip(names, inputs.values(), strict=False)
    roles = Roles(label, [*texts, *(n for n, kind in pairs if kind.kind in (TEXT, BYTES))])
    source = dataclasses.replace(source, columns=tuple(names))
    table = read_table(spark, source, path, roles=roles, **options)
    if len(table.features) != len(inputs):
        raise ConfigError(f"--columns must name one column for each input: {', '.join(inputs)}")
    return TypedFeatures(table, None, None, source.handle_invalid, inputs)
