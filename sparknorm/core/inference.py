"""Prediction: a net's graph as a fused plan, and a caller's rows in the types that it wants."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import FLOAT_TYPES, Array, is_frame
from sparknorm.core.context import Context, Refs, Value, arrays_in, map_arrays
from sparknorm.core.fields import open_sizes
from sparknorm.core.graph import Operation, OperationGraph, numbers_in
from sparknorm.core.layer import Layer
from sparknorm.core.signature import TABLE, TensorType, object_array
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import output_types, unsized_layers, wanted_types
from sparknorm.errors import ConfigError, DataError, ShapeError
from sparknorm.plan import Addition, Plan, PlanBuilder, Slot


def plan_of(graph: OperationGraph) -> Plan:
    """The instructions of every operation, with neighbours fused where they can be."""
    builder = PlanBuilder()

    def take_apart(slot: Slot, refs: Refs) -> Value:
        if isinstance(refs, int):
            return slot
        places = iter(range(len(refs)))
        return map_arrays(lambda _: builder.add(itemgetter(next(places)), slot), refs)

    def put_together(slots: Value) -> Slot:
        if isinstance(slots, int):
            return slots
        return builder.add(partial(_in_form_of, slots), *arrays_in(slots))

    def add(op: Operation, slots: Value) -> Value:
        instructions = op.module.inference_instructions()
        if instructions and isinstance(instructions[0], Addition):
            is_flat = isinstance(slots, tuple) and all(isinstance(slot, int) for slot in slots)
            if is_flat:
                return take_apart(builder.add(instructions[0], *slots), op.outputs)
            instructions = [instructions[0].run]
        slot = put_together(slots)
        for instruction in instructions:
            slot = builder.add(instruction, slot)
        if not isinstance(op.outputs, int):
            names = list(op.outputs) if isinstance(op.outputs, dict) else len(op.outputs)
            slot = builder.add(lambda y: Context().parts(op.module, y, names), slot)
        return take_apart(slot, op.outputs)

    start = builder.INPUT
    start = start if isinstance(graph.inputs, int) else builder.add(arrays_in, start)
    return builder.build(put_together(graph.walk(take_apart(start, graph.inputs), add)))


def _in_form_of(like: Value, *parts: Array) -> Value:
    return dict(zip(like, parts, strict=True)) if isinstance(like, dict) else parts


def require_sizes(layer: Layer) -> None:
    if waiting := open_sizes(layer):
        raise ConfigError(
            f"{layer.label}: {waiting[0]} is None, so it waits for data; fit the net first, or "
            "call net.sized(input_shape)"
        )


def ragged_values(graph: OperationGraph) -> set[int]:
    """The inputs whose readers all take rows of different lengths in one batch."""

    def takes_ragged(op: Operation, value: int) -> bool:
        wanted = dict(op.module.wanted_types(op.inputs)).get(value, TensorType())
        return wanted.varies and op.module.takes_mixed_lengths

    return {
        value
        for value in numbers_in(graph.inputs)
        if all(takes_ragged(op, value) for op in graph.readers.get(value, ()))
    }


class _Prepared(NamedTuple):
    graph: OperationGraph
    plan: Plan | None
    types: list[TensorType]
    # The places of the inputs whose rows may differ in length, though a layer needs them equal.
    grouped_by: list[int]


class Predictor:
    """A net's inference, prepared once for each form of input. Threads may share it.

    A plan holds copies of weights. Without `keeps_plans` each call builds its own, and so sees
    writes into the net's arrays.
    """

    def __init__(self, net: Layer, *, keeps_plans: bool = True) -> None:
        for layer in unsized_layers(net):
            require_sizes(layer)
        self._net = net
        self._keeps_plans = keeps_plans
        self._prepared: dict[object, _Prepared] = {}

    def __call__(self, x: Value) -> Value:
        x = in_accepted_form(self._net, x)
        form = tuple(x) if isinstance(x, dict) else len(x) if isinstance(x, tuple) else None
        if form not in self._prepared:
            self._prepared[form] = self._prepare(x)
        graph, plan, types, grouped_by = self._prepared[form]
        if plan is None:
            plan = plan_of(graph)
        x = converted(x, types)
        if grouped_by and (keys := [i for i in grouped_by if arrays_in(x)[i].dtype == object]):
            return _by_equal_lengths(plan, x, keys, types)
        return map_arrays(np.ascontiguousarray, plan(x))

    def _prepare(self, x: Value) -> _Prepared:
        graph = trace(self._net, x)
        wanted, ragged = wanted_types(graph), ragged_values(graph)
        output_types(graph, map_arrays(lambda t: TensorType(t.kind), wanted))  # Checks the kinds.
        types: list[TensorType] = arrays_in(wanted)
        places = enumerate(zip(numbers_in(graph.inputs), types, strict=True))
        grouped_by = [i for i, (value, kind) in places if kind.varies and value not in ragged]
        return _Prepared(graph, plan_of(graph) if self._keeps_plans else None, types, grouped_by)


def in_accepted_form(net: Layer, x: Value) -> Value:
    """One batch, or for a net with several inputs a tuple or a dict of batches."""
    if isinstance(x, np.ndarray):
        return x
    if net.takes_several:
        if is_frame(x) and net.input_names:
            columns = x.column_names if type(x).__module__.startswith("pyarrow") else list(x)
            missing = [name for name in net.input_names if name not in columns]
            if missing:
                raise ShapeError(
                    f"{net.label} takes the input {missing[0]!r}, but no column has that name"
                )
            return {name: np.asarray(x[name]) for name in net.input_names}
        return _by_input(net, x) if isinstance(x, list | tuple) else x
    is_records = isinstance(x, list) and x and all(isinstance(row, dict) for row in x)
    if is_records and wanted_types(trace(net)).kind == TABLE:
        names = dict.fromkeys(name for row in x for name in row)
        x = {name: [row.get(name) for row in x] for name in names}
    if isinstance(x, dict):
        if wanted_types(trace(net)).kind == TABLE:
            return MappingProxyType(x)  # One table, where a dict would be several inputs.
        if len(x) != 1 or tuple(x) != (net.input_names or tuple(x)):
            raise ShapeError(f"{net.label} takes one input, but got {', '.join(map(str, x))}")
        (x,) = x.values()
    return list(x) if isinstance(x, tuple) else x


def _by_input(net: Layer, x: Sequence[Value]) -> tuple[Value, ...]:
    """A batch for each input, from either such batches or rows with a value for each input."""
    count = len(net.input_names or ())
    if not count or not all(isinstance(row, list | tuple) and len(row) == count for row in x):
        return tuple(x)
    if isinstance(x, tuple) and all(isinstance(batch, list) for batch in x):
        return x
    # A square fits both readings, so only its brackets can tell.
    is_list_of_tuples = isinstance(x, list) and all(isinstance(row, tuple) for row in x)
    if len(x) == count and not is_list_of_tuples:
        raise ShapeError(
            f"{net.label}: {count} by {count} values could be rows or inputs; give a list with a "
            "tuple for each row, or a tuple with a list for each input"
        )
    return tuple([row[index] for row in x] for index in range(count))


def converted(x: Value, types: list[TensorType]) -> Value:
    remaining = iter(types)
    return map_arrays(lambda values: next(remaining).batch(values), x)


def as_inputs(net: Layer, x: Value) -> Value:
    """A caller's rows as the arrays that `net` takes."""
    x = in_accepted_form(net, x)
    if all(type(a) is np.ndarray and a.dtype in FLOAT_TYPES and a.ndim for a in arrays_in(x)):
        return x  # Every layer that takes numbers takes these, so the graph need not be asked.
    return converted(x, arrays_in(wanted_types(trace(net, x))))


def _by_equal_lengths(plan: Plan, x: Value, keys: list[int], types: list[TensorType]) -> Value:
    """Run each group of rows with equal shapes as a dense batch, so that nothing is padded."""
    parts = arrays_in(x)
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"the inputs have {' and '.join(str(len(p)) for p in parts)} rows")
    groups: dict[object, list[int]] = {}
    for row in range(len(parts[0])):
        groups.setdefault(tuple(parts[i][row].shape for i in keys), []).append(row)

    def dense(i: int, rows: list[int]) -> Array:
        if i not in keys:
            return np.asarray(parts[i][rows])
        return np.stack(list(parts[i][rows])) if rows else types[i].with_length(1).no_rows()

    results = []
    for rows in groups.values() or [[]]:
        chosen = iter([dense(i, rows) for i in range(len(parts))])
        results.append(plan(map_arrays(lambda _, chosen=chosen: next(chosen), x)))  # type: ignore[misc]
    order = np.argsort([row for rows in groups.values() for row in rows])
    by_output = iter(zip(*map(arrays_in, results), strict=True))
    return map_arrays(lambda _: _joined(next(by_output))[order], results[0])


def _joined(batches: tuple[Array, ...]) -> Array:
    if len({batch.shape[1:] for batch in batches}) == 1:
        return np.concatenate(batches)
    return object_array([row for batch in batches for row in batch])
