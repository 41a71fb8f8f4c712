"""What a model predicts, and how its net's output becomes the columns that users get.

Each field of a task is also a param of its Spark stage and an argument of `sparknorm.fit`.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.arrow_tables import as_table, column_names, matching
from sparknorm.core import checks
from sparknorm.core.context import Value
from sparknorm.core.records import Record
from sparknorm.core.signature import object_array
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.frames.columns import Frame
from sparknorm.frames.nets import output_kinds
from sparknorm.frames.outputs import OUTPUT_TYPE, TENSOR_TYPES, VECTOR, Output, column_type
from sparknorm.frames.scorer import ColumnPerValue, Head, column_per_tensor
from sparknorm.models.top_classes import likeliest_classes
from sparknorm.nn.criteria.classification import check_reading, class_names_of, output_meaning
from sparknorm.nn.criteria.predictions import Classes, are_named
from sparknorm.optim.fitting.labels import Label, class_numbers
from sparknorm.optim.fitting.settings import option

# A column that a task needs for itself, where the user has turned it off.
SCRATCH = "_sparknorm_prediction"


class Decoding(NamedTuple):
    """`head` gives an array for each of the `outputs`. A `struct` is one column for them all."""

    outputs: list[Output]
    head: Head
    struct: str | None = None


class Arrival(NamedTuple):
    """What is known of the input columns: their possible types, and the floats that they hold."""

    types: Sequence[Value]
    number_type: str = "float"
    has_vector: bool = False


@dataclass(frozen=True)
class Task(Record):
    """What a net's numbers mean."""

    # Whether floats are read in the type of the net's parameters, as they were in its training.
    reads_as_trained: ClassVar[bool] = True

    def decoding(self, net: nn.Module, arrival: Arrival) -> Decoding:
        raise NotImplementedError

    def finished(
        self, net: nn.Module, frame: Frame, scored: dict[str, pa.Array]
    ) -> dict[str, pa.Array]:
        """The columns to add to a frame, from those of the `decoding`."""
        return scored

    def meaning(self) -> dict[str, object]:
        """The fields that decide the predictions, and not only their columns' names and types."""
        layout = ("_col", "_cols", "_type")
        return {key: value for key, value in self.to_json().items() if not key.endswith(layout)}


@dataclass(frozen=True)
class SupervisedTask(Task):
    """A task that is learned from a label."""

    label_col: str = option(checks.text, "the column to predict", "label")
    prediction_col: str = option(checks.text, "the column of predictions", "prediction")
    criterion: nn.Criterion | None = option(
        nn.Criterion.parse, "the loss; by default it suits what the net gives", None
    )

    def output_names(self) -> list[str]:
        others = ("label_col", "quantiles_col")
        fields = (field.name for field in dataclasses.fields(self) if field.name not in others)
        return [getattr(self, name) for name in fields if name.endswith("_col")]


@dataclass(frozen=True)
class Classification(SupervisedTask):
    """Choosing one class for each row. The classes' names are the net's `class_names`."""

    raw_prediction_col: str = option(checks.text, 'the net\'s scores; "" for none', "rawPrediction")
    probability_col: str = option(checks.text, 'class probabilities; "" for none', "probability")
    predicted_label_col: str = option(
        checks.text,
        'for named classes, such as text labels: the predicted name; "" for none',
        "predictedLabel",
    )
    label_index_col: str = option(
        checks.text,
        "for named classes, in a table that has the label: its class number, which MLlib's "
        'evaluators take as their labelCol; "" for none',
        "labelIndex",
    )
    threshold: float | None = option(
        checks.number(0, 1),
        "for two classes: predict the second where its probability is above this",
        None,
    )
    binary_classes: tuple[int, int] | None = option(
        checks.sequence(checks.integer(0), 2),
        "the only two classes, for labels such as 1 and 2; a fit sets it",
        None,
    )

    def decoding(self, net: nn.Module, arrival: Arrival) -> Decoding:
        needs_class = self.predicted_label_col and are_named(class_names_of(net))
        outputs = [
            Output(self.raw_prediction_col, VECTOR),
            Output(self.probability_col, VECTOR),
            Output(self.prediction_col or (SCRATCH if needs_class else ""), "double"),
        ]
        meaning = output_meaning(net, arrival.types[0])
        check_reading(net, meaning, self.criterion)
        wanted = [bool(output.name) for output in outputs]
        head = Classes(self.criterion, meaning, self.threshold, self.binary_classes, wanted)
        return Decoding([output for output in outputs if output.name], head)

    def finished(
        self, net: nn.Module, frame: Frame, scored: dict[str, pa.Array]
    ) -> dict[str, pa.Array]:
        classes = class_names_of(net)
        if classes is None or not are_named(classes):
            return scored
        if self.predicted_label_col:
            chosen = scored[self.prediction_col] if self.prediction_col else scored.pop(SCRATCH)
            scored[self.predicted_label_col] = class_names(classes, chosen)
        if self.label_index_col and matching(column_names(frame), self.label_col):
            labels = object_array(as_table(frame, [self.label_col])[0].to_pylist())
            scored[self.label_index_col] = pa.array(
                class_numbers(labels, classes), from_pandas=True
            )
        return scored


def class_names(classes: Sequence[Label], chosen: pa.Array) -> pa.Array:
    """The name of each chosen class, or null, since a net may have more outputs than names."""
    places = np.minimum(chosen.fill_null(len(classes)).to_numpy(), len(classes))
    return pa.array([*classes, None]).take(places.astype(int))


@dataclass(frozen=True)
class _Estimates:
    criterion: nn.Criterion
    is_scalar: bool

    def __call__(self, output: Value) -> Sequence[Array]:
        values = self.criterion.estimates(output)
        if self.is_scalar and math.prod(values.shape[1:]) != 1:
            raise ShapeError(f"the net gives rows of shape {values.shape[1:]}; set predictionType")
        if isinstance(self.criterion, nn.Quantiles):
            return [values, self.criterion.quantiles(output)]
        return [values]


@dataclass(frozen=True)
class Regression(SupervisedTask):
    """Estimating a number or an array for each row. The net gives it in the label's units."""

    prediction_type: str = option(
        checks.one_of("double", *TENSOR_TYPES),
        "double, vector, array<float> or array<double>; a fit sets it from the label",
        "double",
    )
    quantiles_col: str = option(checks.text, "the column of the predicted quantiles", "quantiles")

    @property
    def quantiles(self) -> Sequence[float] | None:
        """The levels of the quantiles that are predicted, if any."""
        return self.criterion.levels if isinstance(self.criterion, nn.Quantiles) else None

    def decoding(self, net: nn.Module, arrival: Arrival) -> Decoding:
        head = _Estimates(self.criterion or nn.MSE(), self.prediction_type == "double")
        outputs = [Output(self.prediction_col, self.prediction_type)]
        if self.quantiles is not None:
            outputs.append(Output(self.quantiles_col, "array<double>"))
        return Decoding(outputs, head)


@dataclass(frozen=True)
class FeatureExtraction(Task):
    """Giving the net's output as it is, as an embedder or a scaler does."""

    reads_as_trained = False

    output_col: str = option(
        checks.text, "the column to add; each row's tensor is written flat", "output"
    )
    output_cols: tuple[str, ...] | None = option(
        checks.sequence(checks.text),
        "one scalar column for each value; these may replace inputs",
        None,
    )
    output_type: str | None = option(
        OUTPUT_TYPE,
        "vector, array, array<float> or array<double>; by default Vector for Vector, else array",
        None,
    )
    top_k: int | None = option(
        checks.integer(1),
        "give a classifier's likeliest classes in place of its scores: an array of up to this many "
        "structs with a label and a probability",
        None,
    )

    def decoding(self, net: nn.Module, arrival: Arrival) -> Decoding:
        if self.top_k is not None:
            if self.output_type or self.output_cols is not None:
                raise ConfigError(
                    "topK gives one column of structs, so drop outputCols and outputType"
                )
            outputs = [Output("index", "array<bigint>"), Output("probability", "array<double>")]
            head = likeliest_classes(net, arrival.types[-1], self.top_k)
            return Decoding(outputs, head, self.output_col)
        types = output_kinds(net, arrival.types)
        if self.output_cols is None:
            kind = self.output_type or (VECTOR if arrival.has_vector else "array")
            kind = f"array<{arrival.number_type}>" if kind == "array" else kind
            outputs = [Output(name, column_type(given, kind)) for name, given in types.items()]
            if len(outputs) > 1:
                return Decoding(outputs, column_per_tensor, self.output_col)
            return Decoding([outputs[0]._replace(name=self.output_col)], column_per_tensor)
        if len(types) > 1:
            raise ConfigError(
                f"{net.label} has several outputs, which need outputCol, not outputCols"
            )
        (given,) = types.values()
        kind = column_type(given.reshaped((0,)), arrival.number_type)
        outputs = [Output(name, kind) for name in self.output_cols]
        return Decoding(outputs, ColumnPerValue(len(outputs)))

    def finished(
        self, net: nn.Module, frame: Frame, scored: dict[str, pa.Array]
    ) -> dict[str, pa.Array]:
        if self.top_k is None:
            return scored
        both = scored[self.output_col]
        numbers, probabilities = both.field("index"), both.field("probability")
        labels, classes = numbers.flatten(), class_names_of(net)
        if classes is not None and len(classes) > 1:
            labels = pa.array(classes).take(labels)
        pairs = pa.StructArray.from_arrays(
            [labels, probabilities.flatten()], ["label", "probability"]
        )
        return {
            self.output_col: pa.ListArray.from_arrays(
                numbers.offsets.to_numpy(), pairs, mask=both.is_null()
            )
        }
