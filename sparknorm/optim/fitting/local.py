"""Fitting a net on plain arrays."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sparknorm.arrays import Array, is_frame
from sparknorm.core import checks
from sparknorm.core.context import Value, arrays_in, map_arrays
from sparknorm.core.inference import Predictor, in_accepted_form
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for, table_columns, wanted_types
from sparknorm.errors import DataError
from sparknorm.nn import TableEncoder
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.optim.data.inputs import training_dtype, training_inputs
from sparknorm.optim.data.shard import Rows
from sparknorm.optim.fitting.labels import Label
from sparknorm.optim.fitting.loop import FitResult, ProgressCallback
from sparknorm.optim.fitting.planner import FitPlan, FitRequest, Trained, plan_fit, run_fit
from sparknorm.optim.fitting.settings import FitSettings, options_of, show_options
from sparknorm.optim.fitting.threads import train_on_threads
from sparknorm.optim.fitting.trunk import Split

if TYPE_CHECKING:
    from sparknorm.nn.tables.profile import Profile, Treatment

# These bound the memory of a trunk's activations. Coding a table has a fixed cost for each call.
_ROWS_AT_ONCE, _TABLE_ROWS_AT_ONCE = 128, 1 << 15


def fit(
    module: Module,
    x: Value,
    target: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    is_validation: ArrayLike | None = None,
    num_workers: int = 1,
    on_progress: ProgressCallback | None = None,
    **options: Any,
) -> FitResult:
    """Train a copy of `module` on arrays, to the bits that `NNClassifier` would reach.

    `x` has the rows, or for a net with several inputs a tuple or a dict of them. It may be a
    pandas frame: of numbers, or of any columns for a net that begins with a `TableEncoder`. A
    `target` of text labels gives the result its `class_names`. The other arguments are those of
    `sparknorm.fit`. Workers are threads, which serve to test a layer's synchronization rather
    than for speed.
    """
    try:
        inspect.signature(FitSettings).bind(**options)
    except TypeError as error:
        raise TypeError(f"fit: {error}") from None
    known = options_of(FitSettings)
    settings = {k: checks.checked("fit", k, known[k].check, v) for k, v in options.items()}
    settings["patience"] = settings.get("patience") or 0
    if is_frame(x) and table_columns(module) is None:
        x = _frame_as_inputs(module, x)
    rows = _Arrays(
        in_accepted_form(module, x),
        np.asarray(target),
        None if weights is None else np.asarray(weights, np.float64),
        None if is_validation is None else np.asarray(is_validation, bool),
        checks.checked("fit", "num_workers", checks.integer(1), num_workers),
        on_progress,
    )
    has_labels = rows.labels.ndim == 1 and rows.labels.dtype.kind != "f"
    classifies = rows.has_text_labels() or (has_labels and class_names_of(module) is not None)
    trained = run_fit(plan_fit(FitRequest(module, classifies, settings), rows), rows)
    return FitResult(trained.module, trained.history)


show_options(fit, options_of(FitSettings))


def _frame_as_inputs(net: Module, frame: Value) -> Value:
    """For a net that takes tensors. One input reads all the columns, in their order."""
    from sparknorm.arrow_tables import as_table

    table = as_table(frame)
    columns = {name: table[name].to_numpy() for name in table.column_names}
    if net.takes_several:
        return in_accepted_form(net, frame) if net.input_names else columns
    if wanted_types(trace(net)).kind != FLOAT:
        return np.column_stack([*columns.values()]) if len(columns) > 1 else columns.popitem()[1]
    for name, kind in zip(table.column_names, table.schema.types, strict=True):
        if np.dtype(kind.to_pandas_dtype()).kind not in "biuf":
            raise DataError(
                f"column {name!r} has the type {kind}, not numbers; to use it, begin the net with "
                "nn.TableEncoder()"
            )
    return np.column_stack([values.astype(np.float64) for values in columns.values()])


@dataclass(frozen=True)
class _Arrays:
    """The `RowSource` of rows that are given as arrays."""

    x: Value
    labels: Array
    weights: Array | None
    marks: Array | None
    workers: int
    on_progress: ProgressCallback | None
    label: str = "target"
    is_strict: bool = True

    @property
    def has_validation_marks(self) -> bool:
        return self.marks is not None

    def has_text_labels(self) -> bool:
        values = self.labels.reshape(-1).tolist() if self.labels.dtype.kind in "OU" else []
        others = [value for value in values if not isinstance(value, str)]
        if 0 < len(others) < len(values):
            raise DataError(f"target holds {others[0]!r} among text labels")
        return len(others) < len(values)

    def label_counts(self, most: int) -> list[tuple[Label | float | None, int]]:
        return list(Counter(self.labels.reshape(-1).tolist()).items())

    def label_profile(self) -> Profile:
        raise NotImplementedError("only the default net has its label scaled")

    def feature_names(self, encoder: TableEncoder) -> list[str]:
        from sparknorm.arrow_tables import column_names

        return column_names(self.x)

    def profiles(self, treatments: Mapping[str, Treatment], most_keys: int) -> dict[str, Profile]:
        from sparknorm.nn.tables.profile import profiles_of

        kept = None if self.marks is None else ~self.marks
        return profiles_of(self.x, kept, treatments, most_keys)

    def input_types(self, net: Module, *, exact: bool = False) -> Value:
        if table_columns(net) is not None:
            return wanted_types(trace(net))
        return training_inputs(net, self.x, training_dtype(net))[1]

    def through(self, split: Split) -> Self:
        columns = table_columns(split.trunk)
        if columns is None:
            x = training_inputs(split.trunk, self.x, training_dtype(split.rest))[0]
        else:
            from sparknorm.arrow_tables import as_table

            x = as_table(self.x, columns)
        step = _ROWS_AT_ONCE if columns is None else _TABLE_ROWS_AT_ONCE
        predict = Predictor(split.trunk)
        batches = [
            arrays_in(predict(map_arrays(itemgetter(slice(start, start + step)), x)))
            for start in range(0, len(arrays_in(x)[0]) or 1, step)
        ]
        return replace(
            self, x=in_form_for(split.rest, map(np.concatenate, zip(*batches, strict=True)))
        )

    def train(self, plan: FitPlan) -> Trained:
        count = len(arrays_in(self.x)[0])
        weights = np.ones(count) if self.weights is None else self.weights
        marks = np.zeros(count, bool) if self.marks is None else self.marks
        rows = Rows(self.x, plan.target.values(self.labels), weights)
        return train_on_threads(plan, rows, marks, self.workers, self.on_progress)
