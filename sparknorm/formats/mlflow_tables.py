"""The MLflow model of a net that takes raw columns: a frame goes in, and predictions come out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, DataType, Schema
from mlflow.types.schema import AnyType
from mlflow.types.schema import Array as ArrayType

from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.module import Module
from sparknorm.core.signature import TABLE, TensorType
from sparknorm.core.type_inference import output_of_no_rows
from sparknorm.nn import MSE, Criterion
from sparknorm.nn.criteria.classification import class_names_of, output_meaning
from sparknorm.nn.criteria.predictions import Classes, are_named
from sparknorm.nn.tables.encoder import encoder_of

_ROWS_AT_ONCE = 8192
_COLUMN_TYPES = {"f": DataType.double, "i": DataType.long, "b": DataType.boolean}


@dataclass
class TablePyfunc:
    """`task`, `criterion` and `threshold` say how to read the net's output, as a stage does."""

    module: Module
    task: str | None = None
    criterion: Any = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        self._predict, self._names = self.module.compile(), class_names_of(self.module)
        self._criterion = checks.optional(Criterion.parse)(self.criterion)
        self._classes = Classes(self._criterion, output_meaning(self.module), self.threshold)

    def get_raw_model(self) -> Module:
        return self.module

    def signature(self) -> Any:
        """Inputs may have any type.

        MLflow would refuse integers for a double, a null among integers, and a date as text. The
        encoder takes all of those, and checks the rest itself.
        """
        encoder = encoder_of(self.module)
        assert encoder is not None
        outputs = []
        for name, values in self._columns(
            output_of_no_rows(self.module, TensorType(TABLE))
        ).items():
            kind = _COLUMN_TYPES.get(values.dtype.kind, DataType.string)
            outputs.append(ColSpec(ArrayType(kind) if values.ndim > 1 else kind, name))
        inputs = [ColSpec(AnyType(), name) for name in encoder.columns]
        return ModelSignature(Schema(inputs), Schema(outputs))

    def predict(self, model_input: Any, params: Any = None) -> Any:
        starts = range(0, max(len(model_input), 1), _ROWS_AT_ONCE)
        pieces = [
            self._columns(self._predict(model_input.iloc[at : at + _ROWS_AT_ONCE])) for at in starts
        ]
        found = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        return model_input[[]].assign(**{name: values.tolist() for name, values in found.items()})

    def _columns(self, output: Value) -> dict[str, Any]:
        if self.task == "regression" or not (self.task or self._names):
            values = (self._criterion or MSE()).main_output(output).astype(np.float64)
            values = values.reshape(len(values), np.prod(values.shape[1:], dtype=int))
            return {"prediction": values[:, 0] if values.shape[1] == 1 else values}
        _, probabilities, chosen = self._classes(output)
        columns = {"prediction": chosen.astype(np.float64), "probability": probabilities}
        if self._names is None or not are_named(self._names):
            return columns
        nameless = [None] * (probabilities.shape[1] - len(self._names))
        return {"predictedLabel": np.array([*self._names, *nameless])[chosen], **columns}
