"""The columns that `explain` adds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.frames.columns import Frame, InputColumns, check_new_columns, with_columns
from sparknorm.frames.inputs import Inputs, float_type_of
from sparknorm.frames.outputs import Output
from sparknorm.frames.scorer import Scorer, chosen_engine
from sparknorm.models.explanation.shapley import Explainer
from sparknorm.models.prediction import predicted
from sparknorm.models.tasks import Task

COLUMNS = BASE, CONTRIBUTIONS, REASONS = "base", "contributions", "reasons"
REASON_FIELDS = "column", "contribution"
# What `Reasons` gives.
OUTPUTS = Output(BASE, "double"), Output("values", "array<double>"), Output("top", "array<bigint>")


@dataclass(frozen=True)
class Reasons:
    """A head for codes. It gives the base, the contributions, and the places of the largest."""

    explainer: Explainer
    top_k: int

    @classmethod
    def of(cls, net: Module, task: Task, top_k: int) -> "Reasons":
        top_k = checks.checked("explain", "the number of reasons", checks.integer(1), top_k)
        return cls(Explainer(net, task), top_k)

    def __call__(self, codes: Array) -> Sequence[Array]:
        base, values = self.explainer(codes)
        return base, values, np.argsort(-np.abs(values), axis=1, kind="stable")[:, : self.top_k]


def explained(net: Module, task: Task, inputs: Inputs, frame: Frame, top_k: int) -> Frame:
    """`frame` with the columns of the task, and then the `COLUMNS`."""
    head = Reasons.of(net, task, top_k)
    skips = inputs.handle_invalid == "skip"
    scored = predicted(
        net, task, replace(inputs, handle_invalid="keep") if skips else inputs, frame
    )
    columns = InputColumns.of(frame, net, inputs, float_type_of(net))
    check_new_columns(frame, COLUMNS, columns.spec.names)
    scorer = Scorer(head.explainer.coder, columns.spec, OUTPUTS, head, chosen_engine(None))
    base, values, top = columns.scored(scorer).values()
    names = pa.array(head.explainer.columns)
    numbers, places = values.flatten(), top.flatten().to_numpy()
    firsts = np.repeat(values.offsets.to_numpy()[:-1], np.diff(top.offsets.to_numpy()))
    keys = names.take(np.arange(len(numbers)) % len(names))
    pairs = pa.StructArray.from_arrays(
        [names.take(places), numbers.take(firsts + places)], REASON_FIELDS
    )
    # A null among the offsets makes its row null.
    is_null = np.append(base.is_null().to_numpy(zero_copy_only=False), False)
    by_value, by_reason = (pa.array(x.offsets.to_numpy(), mask=is_null) for x in (values, top))
    added = {
        BASE: base,
        CONTRIBUTIONS: pa.MapArray.from_arrays(by_value, keys, numbers),
        REASONS: pa.ListArray.from_arrays(by_reason, pairs),
    }
    kept = base.is_valid().to_pylist() if skips else None
    if not isinstance(scored, pd.DataFrame):
        return with_columns(scored, added, kept)
    plain = {
        CONTRIBUTIONS: [row and dict(row) for row in added[CONTRIBUTIONS].to_pylist()],
        REASONS: added[REASONS].to_pylist(),
    }
    series = {name: pd.Series(rows, scored.index, object) for name, rows in plain.items()}
    whole = with_columns(scored, {BASE: base}, None).assign(**series)
    return cast(Frame, with_columns(whole, {}, kept))
