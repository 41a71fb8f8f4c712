"""From a model and its rows to a report, by the same steps in memory and on Spark."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from sparknorm.arrays import Array
from sparknorm.arrow_tables import arrays_named, as_table
from sparknorm.core.module import Module
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError, DataError
from sparknorm.frames.inputs import Inputs
from sparknorm.frames.reader import ColumnSpec, Reader, present_rows
from sparknorm.models.evaluation.classification import ClassificationReport, class_sums
from sparknorm.models.evaluation.regression import RegressionReport, error_sums
from sparknorm.models.evaluation.report import Report
from sparknorm.models.evaluation.sums import Sums
from sparknorm.models.prediction import predicted
from sparknorm.models.tasks import Classification, Regression, Task
from sparknorm.nn.criteria.classification import class_names_of

# Takes a batch of the label and of the `Evaluation.outputs`.
Summarize: TypeAlias = Callable[[Sequence[pa.Array]], Sums]

# Each further pass widens a crowd of scores thousands of times, and a float has 53 bits.
_MOST_PASSES = 5
_MOST_ROWS, _MOST_VALUES = 1 << 16, 1 << 22


class Evaluation:
    """The `task` and `inputs` with which to score rows, and the `outputs` that this adds.

    Those have scratch names, so neither the model's own names nor a table's columns matter.
    """

    def __init__(self, net: Module, task: Task, inputs: Inputs) -> None:
        nothing = Sums(0, 0)
        self._blank: Report
        if isinstance(task, Classification):
            names, both = class_names_of(net), task.binary_classes
            self._blank = ClassificationReport(nothing, task.label_col, names, both)
            wanted = ["prediction_col", "probability_col"]
        elif isinstance(task, Regression):
            quantiles = task.quantiles
            self._blank = RegressionReport(nothing, task.label_col, quantiles)
            wanted = ["prediction_col", "quantiles_col"] if quantiles else ["prediction_col"]
        else:
            raise ConfigError("only a classifier or a regressor can be evaluated")
        scratch = {name: f"_sparknorm_{name}" for name in wanted}
        unused = {f.name: "" for f in fields(task) if f.name.endswith("_col")}
        changes: dict[str, Any] = unused | scratch | {"label_col": task.label_col}
        self.task = replace(task, **changes)
        self.net, self.label, self.outputs = net, task.label_col, list(scratch.values())
        skips = inputs.handle_invalid == "skip"
        self.inputs = replace(inputs, handle_invalid="keep") if skips else inputs

    def report(self, summed: Callable[[Summarize], Sums]) -> Report:
        """`summed` makes a pass over the rows. Only crowded scores call for more than one."""
        report = self._blank
        for _ in range(_MOST_PASSES):
            report = replace(report, _sums=summed(partial(_sums_of, report)))
            if not report.rows:
                raise DataError(f"no row has both a label in {self.label!r} and a prediction")
            if not isinstance(report, ClassificationReport):
                break
            report.check_labels()
            if not report.needs_finer_bins():
                break
        return report

    def of_frame(self, frame: pd.DataFrame | pa.Table | pa.RecordBatch) -> Report:
        (labels,) = arrays_named(frame, [self.label])
        names = table_columns(self.net)
        if names is None and self.inputs.columns is not None:
            names = tuple(name for part, _ in self.inputs.by_input(self.net) for name in part)
        table = as_table(frame, names and list(dict.fromkeys(names)))

        def parts(summarize: Summarize) -> Iterator[Sums]:
            start, count = 0, _MOST_VALUES >> 10
            while start < len(table):
                scored = predicted(self.net, self.task, self.inputs, table.slice(start, count))
                outputs = arrays_named(scored, self.outputs)
                yield summarize([labels.slice(start, count), *outputs])
                start += count
                width = outputs[-1].nbytes // (8 * len(scored)) + 1
                count = min(_MOST_VALUES // width + 1, _MOST_ROWS)

        def summed(summarize: Summarize) -> Sums:
            return reduce(lambda *both: Sums.merged(both), parts(summarize), Sums(0, 0))

        return self.report(summed)


def _sums_of(report: Report, batch: Sequence[pa.Array]) -> Sums:
    is_whole = ~batch[0].is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    is_whole &= present_rows(batch[1])
    if not is_whole.any():
        return Sums(0, len(is_whole))
    labels, *columns = (column.filter(pa.array(is_whole)) for column in batch)
    outputs = [_numbers(column, "prediction") for column in columns]
    if not all(np.isfinite(output).all() for output in outputs):
        raise DataError("the model predicts NaN or infinity for some rows")
    if isinstance(report, ClassificationReport):
        sums = class_sums(report, labels, outputs[0][:, 0], outputs[1])
    else:
        truth = _numbers(labels, report.label, outputs[0].shape[1:])
        if np.isinf(truth).any():
            raise DataError(f"column {report.label!r} holds infinity")
        kept = ~np.isnan(truth).all(axis=1)
        sums = error_sums(truth[kept], outputs[0][kept], outputs[1][kept] if outputs[1:] else None)
    return replace(sums, left_out=len(is_whole) - sums.rows)


def _numbers(column: pa.Array, name: str, shape: tuple[int, ...] | None = None) -> Array:
    """A flat row of floats for each number, array or Vector."""
    if pa.types.is_decimal(column.type):  # Arrow's direct cast may be off in the last bit.
        column = column.cast(pa.string()).cast(pa.float64())
    spec = ColumnSpec((name,), shape, strict=False, dtype=np.float64, keeps_invalid_cells=True)
    return np.asarray(Reader(spec).read(column).x).reshape(len(column), -1)
