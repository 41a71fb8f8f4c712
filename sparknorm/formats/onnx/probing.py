"""Trying a wrapped model on a few rows, to learn its outputs and whether it mixes rows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, numpy_helper

from sparknorm.arrays import Array
from sparknorm.core.signature import FLOAT, INTEGER
from sparknorm.errors import DataError
from sparknorm.foreign.onnx_model import OnnxModel, Port
from sparknorm.formats.onnx import surgery

# A tensor for each input of a model.
Batch = Sequence[Array]

# Sizes to try for free axes: short sequences, and then what image nets need.
_FREE_SIZES = ((7, 12), (224, 256))
_SPREADS = (1, 0.1, 30, 1, 3, 0.01, 1)
# Fewer rows are tried where each has more values than this.
_LARGE_ROW = 1 << 16
_ROUNDING = 1e-4
_ALONG_AN_AXIS = ("ArgMax", "ArgMin", "CumSum", "Softmax", "LogSoftmax", "TopK", "Hardmax")


class Trial(NamedTuple):
    """A batch, the model's outputs for it, and those for each of its rows alone."""

    rows: int
    together: list[Array] | None
    alone: list[list[Array]]


def trials(model: OnnxModel, graph: GraphProto, examples: Sequence[Batch]) -> list[Trial]:
    """One for each example. Without any, rows are made up, and may all be refused by the model."""
    if examples:
        return [_tried(model, batch) for batch in examples]
    varies = any(None in port.shape for port in model.inputs)
    found: list[Trial] = []
    for sizes in _FREE_SIZES if varies else [_FREE_SIZES[0][:1]]:
        for size in sizes:
            with suppress(DataError):
                found.append(_tried(model, _made_up(model.inputs, graph, size)))
        if found:
            break
    return found


def _tried(model: OnnxModel, batch: Batch) -> Trial:
    rows = min(len(batch[0]), model.batch_size or len(_SPREADS))
    alone = [model.run([tensor[row : row + 1] for tensor in batch]) for row in range(rows)]
    if rows > 1 and all(port.has_batch_axis for port in model.inputs):
        with suppress(DataError):  # Some declare a free batch, but work only on one row.
            return Trial(rows, model.run([tensor[:rows] for tensor in batch]), alone)
    return Trial(rows, None, alone)


def _made_up(ports: Sequence[Port], graph: GraphProto, free_size: int) -> Batch:
    rng, shapes = np.random.default_rng(0), [_sized(port, free_size) for port in ports]
    rows = 2 if max(map(np.prod, shapes)) > _LARGE_ROW else len(_SPREADS)
    batch = []
    for port, shape in zip(ports, shapes, strict=True):
        if categories := _categories(graph, port):
            values = rng.choice(np.array(categories, port.dtype), (rows, *shape))
        elif port.kind == FLOAT:
            values = (rng.normal(size=(*shape[::-1], rows)) * _SPREADS[:rows]).T
        elif port.kind == INTEGER:  # Only 0 and 1 suit ids, masks and types of token alike.
            values = rng.integers(2, size=(rows, *shape))
            values.reshape(rows, -1)[1:, 0] = 1
        else:
            values = rng.choice(["a", "the best of days", "no"], (rows, *shape))
        batch.append(np.ascontiguousarray(values, port.dtype))
    return batch


def _sized(port: Port, free_size: int) -> list[int]:
    is_image = len(port.shape) == 3 and port.kind == FLOAT and port.shape[2] not in (1, 3)
    return [
        size or (3 if is_image and axis == 0 else free_size if port.text_count == 0 else 1)
        for axis, size in enumerate(port.shape)
    ]


def _categories(graph: GraphProto, port: Port) -> list[Any]:
    """The values that the first of scikit-learn's encoders to read this input knows."""
    downstream = surgery.computed_from(graph, [port.name])
    for node in graph.node:
        if not downstream.isdisjoint(node.input[:1]):
            for key, known in surgery.attributes_of(node).items():
                is_text = key.endswith("_strings")
                if key.startswith(("cats_", "keys_", "pool_")) and is_text == bool(port.text_count):
                    listed = known if isinstance(known, list) else []
                    return [item.decode() if is_text else item for item in listed]
    return []


def largest_shift(trial: Trial) -> float:
    """How far a result moves with its neighbours, as a share of the row's largest value."""
    if trial.together is None:
        return 0.0
    return max(
        _shift(alone[0], together[row])
        for row, outputs in enumerate(trial.alone)
        for alone, together in zip(outputs, trial.together, strict=True)
    )


def _shift(alone: Any, together: Any) -> float:
    alone, together = np.asarray(alone), np.asarray(together)
    is_float = alone.dtype.kind == "f"
    if np.array_equal(alone, together, equal_nan=is_float):
        return 0.0
    if not is_float or alone.shape != together.shape:
        return np.inf
    with np.errstate(all="ignore"):
        gap = np.abs(alone.astype(float) - together).max() / np.abs(alone).max()
    return float(np.nan_to_num(gap, nan=np.inf))


def is_more_than_rounding(shift: float) -> bool:
    return shift > _ROUNDING


def batch_wide_operator(graph: GraphProto) -> str | None:
    """An operator that may work across rows, though only on data that no trial has."""
    data = surgery.computed_from(
        graph, (info.name for info in surgery.inputs_of(graph)), shapes_count=False
    )
    constants = surgery.constants_in(graph)
    for node in graph.node:
        if not data.isdisjoint(node.input[:1]) and _spans_first_axis(node, constants):
            return node.op_type
    return None


def _spans_first_axis(node: NodeProto, constants: dict[str, Any]) -> bool:
    if node.op_type.startswith("DynamicQuantize"):
        return True
    if not node.op_type.startswith("Reduce") and node.op_type not in _ALONG_AN_AXIS:
        return False
    attributes = surgery.attributes_of(node)
    if node.op_type != "TopK" and any(node.input[1:2]):
        axes = constants.get(node.input[1])
        return axes is not None and not axes.external_data and 0 in numpy_helper.to_array(axes)
    if node.op_type in _ALONG_AN_AXIS:
        return bool(attributes.get("axis", 0 if node.op_type.startswith("Arg") else -1) == 0)
    return 0 in attributes.get("axes", [0])
