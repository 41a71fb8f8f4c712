"""The quick way from a table's row to its predictions. It needs the compiled kernels."""

from collections.abc import Mapping
from functools import lru_cache

import pyarrow as pa

from sparknorm import nn
from sparknorm.arrow_tables import arrays_named, as_table, matching
from sparknorm.core.signature import TABLE, TensorType
from sparknorm.frames.inputs import Inputs
from sparknorm.models.serving.cells import RowCoder
from sparknorm.models.serving.row_plan import NetSnapshot, row_plan
from sparknorm.models.serving.stand_ins import RowClasses
from sparknorm.models.tasks import SCRATCH, Arrival, Classification, SupervisedTask
from sparknorm.nn.criteria.predictions import Classes

_MOST_KEY_SETS, _MOST_NAMINGS = 16, 1024


class TableServer:
    """What can be prepared for the rows of a table. It holds while the net stays as it is."""

    def __init__(
        self, net: nn.Module, encoder: nn.TableEncoder, task: SupervisedTask, inputs: Inputs
    ) -> None:
        self._net, self._task, self._columns = net, task, encoder.columns
        self._snapshot = NetSnapshot(net)
        self._coder = RowCoder(encoder.codings, inputs.time_zones or {}, encoder.weight.dtype)
        self._plan = row_plan(net, encoder)
        arrival = Arrival([TensorType(TABLE, columns=tuple(self._columns))])
        outputs, head, _ = task.decoding(net, arrival)
        self._head = RowClasses(**vars(head)) if isinstance(head, Classes) else head
        self._outputs = [(output.name, output.dtype, output.is_array) for output in outputs]
        self._keys = lru_cache(_MOST_KEY_SETS)(self._keys_among)
        self._names = lru_cache(_MOST_NAMINGS, typed=True)(self._named)

    def still_holds(self) -> bool:
        return self._snapshot.still_holds()

    def __call__(self, row: Mapping[str, object]) -> dict[str, object]:
        features, labels = self._keys(tuple(row))
        arrays = self._head(self._plan(self._coder([row[key] for key in features])))
        scored: dict[str, object] = {}
        for (name, dtype, is_array), array in zip(self._outputs, arrays, strict=True):
            values = array.astype(dtype).ravel()
            scored[name] = values.tolist() if is_array else values.item()
        if isinstance(self._task, Classification) and self._outputs:
            chosen = scored.pop(SCRATCH, scored.get(self._task.prediction_col))
            label = [row[key] for key in labels]
            is_plain = all(isinstance(value, str | int | float | None) for value in label)
            scored |= (self._names if is_plain else self._named)(chosen, *label)
        return scored

    def _keys_among(self, keys: tuple[str, ...]) -> tuple[list[str], list[str]]:
        """The key of each column, and that of the label if there is one."""
        names, label = list(map(str, keys)), self._task.label_col
        places = {key: [place] for place, key in enumerate(keys)}
        features = arrays_named(places, self._columns)
        has_label = isinstance(self._task, Classification) and matching(names, label)
        labels = arrays_named(places, [label]) if has_label else []
        return [keys[at[0].as_py()] for at in features], [keys[at[0].as_py()] for at in labels]

    def _named(self, chosen: object, *label: object) -> dict[str, object]:
        """The columns that the task makes of the predicted class and of the label."""
        given = self._task.prediction_col or SCRATCH
        frame = as_table({self._task.label_col: label} if label else {})
        columns = self._task.finished(self._net, frame, {given: pa.array([chosen], pa.float64())})
        return {name: column[0].as_py() for name, column in columns.items() if name != given}
