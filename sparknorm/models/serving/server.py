"""A model's prediction for one row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import pyarrow as pa

from sparknorm.core.module import Module
from sparknorm.frames.inputs import Inputs
from sparknorm.models.prediction import predicted
from sparknorm.models.tasks import Task


class Served(Protocol):
    """The parts of a `Model`."""

    @property
    def module(self) -> Module: ...
    @property
    def task(self) -> Task: ...
    @property
    def inputs(self) -> Inputs: ...


def predicted_one(model: Served, row: Mapping[str, object]) -> dict[str, object]:
    inputs = model.inputs
    if inputs.handle_invalid == "skip":
        inputs = replace(inputs, handle_invalid="keep")
    table = pa.table({name: [value] for name, value in row.items()})
    (scored,) = predicted(model.module, model.task, inputs, table).to_pylist()
    return {name: value for name, value in scored.items() if name not in row}
