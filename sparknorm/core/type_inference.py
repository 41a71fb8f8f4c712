"""What a graph tells of types: the inputs it wants, what each operation gives, and its meaning."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from sparknorm.core import checks
from sparknorm.core.constructor import take_sizes
from sparknorm.core.context import (
    InferenceContext,
    Pullback,
    Runnable,
    Value,
    arrays_in,
    map_arrays,
)
from sparknorm.core.fields import fields_of, open_sizes
from sparknorm.core.graph import Operation, OperationGraph, numbers_in
from sparknorm.core.layer import Layer, on_no_rows
from sparknorm.core.signature import FLOAT, TABLE, Meaning, Signature, TensorType, as_type
from sparknorm.core.tracing import trace
from sparknorm.errors import ConfigError, ShapeError

# One row's type or shape; or for several inputs a list of those, or a dict.
InputTypes: TypeAlias = TensorType | str | Sequence[Any] | Mapping[str, Any]

# A layer's rule sees only fixed lengths. What differs between its answers for these two varies.
TRIAL_LENGTHS = (720, 1680)


def wanted_types(graph: OperationGraph) -> Value:
    """The types that the graph asks of its inputs, in their form. Floats, unless a layer says."""
    wanted: dict[int, TensorType] = {}
    for op in reversed(graph.operations):
        asked = dict(op.module.wanted_types(op.inputs))
        if op.module.moves_values and not asked:
            results = [graph.declared.get(v, wanted.get(v)) for v in numbers_in(op.outputs)]
            kinds = {result.kind for result in results if result is not None}
            if len(kinds) == 1:
                asked = dict.fromkeys(numbers_in(op.inputs), TensorType(kinds.pop()))
        for value in numbers_in(op.inputs):
            wanted[value] = _serving_both(asked.get(value, TensorType()), wanted.get(value))
    wanted |= graph.declared
    return map_arrays(lambda value: wanted.get(value, TensorType()), graph.inputs)


def table_columns(net: Layer) -> tuple[str, ...] | None:
    """The columns of the table that `net` takes, or None for a net that takes tensors."""
    wanted = TensorType() if net.takes_several else wanted_types(trace(net))
    return wanted.columns if wanted.kind == TABLE else None


def _serving_both(first: TensorType, second: TensorType | None) -> TensorType:
    """Floats can hold ids, up to a limit that the reader checks, but not the other way round."""
    if second in (None, first):
        return first
    return TensorType(first.kind if second and second.kind == first.kind else FLOAT)


def output_types(
    graph: OperationGraph,
    inputs: Value,
    visit: Callable[[Layer, Value, Value], None] = lambda module, x, y: None,
) -> Value:
    """The types of the outputs, in their form. `visit` sees each layer with its two types."""

    def through(op: Operation, x: Value) -> Value:
        y = result_type(op, x)
        visit(op.module, x, y)
        return y

    return graph.walk(inputs, through)


def output_of_no_rows(net: Layer, inputs: Value) -> Value:
    """Arrays with no rows in the form of the net's output. The net does not run."""
    return map_arrays(TensorType.no_rows, output_types(trace(net, inputs), inputs))


def probe(net: Layer, inputs: Value) -> Value | None:
    """`output_of_no_rows`, or None if only the data can tell the shape of an output."""
    outputs = output_types(trace(net, inputs), inputs)
    if any(kind.shape is None for kind in arrays_in(outputs)):
        return None
    return map_arrays(TensorType.no_rows, outputs)


def result_type(op: Operation, x: Value) -> Value:
    """What one operation gives. Its shape is unknown wherever that of an input is."""
    module, given = op.module, arrays_in(x)
    _check_kinds(module, x)
    if any(part.shape is None for part in given) or unsized_layers(module):
        kind = given[0].kind if module.moves_values else FLOAT
        return map_arrays(lambda _: TensorType(kind), op.outputs)
    if not any(part.varies for part in given):
        return module.output_type(x)
    short, long = (module.output_type(_with_length(x, length)) for length in TRIAL_LENGTHS)
    others = iter(arrays_in(long))
    return map_arrays(lambda part: _varying_between(part, next(others)), short)


def _with_length(x: Value, length: int) -> Value:
    return map_arrays(lambda part: part.with_length(length), x)


def _varying_between(first: TensorType, second: TensorType) -> TensorType:
    if first == second:
        return first
    sizes = zip(first.shape or (), second.shape or (), strict=True)
    return TensorType(first.kind, tuple(a if a == b else None for a, b in sizes))


def _check_kinds(module: Layer, x: Value) -> None:
    if isinstance(x, tuple | dict) and not module.takes_several:
        raise ShapeError(f"{module.label} takes one tensor, but gets {len(x)}")
    if module.moves_values or module.input_type is not None or not module.has_type_rule:
        return
    for part in arrays_in(x):
        if part.kind != FLOAT:
            raise ShapeError(f"{module.label} takes floats, but its input holds {part.kind} values")


def unsized_layers(net: Layer) -> list[Layer]:
    return [layer for layer in net.modules().values() if open_sizes(layer)]


def sized(net: Layer, inputs: Value, seed: int) -> None:
    """Give each layer with an open size that of its input, in the order in which they run."""
    rng = np.random.default_rng(seed % 2**64)

    def through(op: Operation, x: Value) -> Value:
        if unsized_layers(op.module):
            first = arrays_in(x)[0]
            if open_sizes(op.module):
                take_sizes(op.module, first, rng)
            if unsized_layers(op.module):
                on_no_rows(op.module, _with_length(x, TRIAL_LENGTHS[0]), _SizingContext(rng))
        return result_type(op, x)

    trace(net, inputs).walk(inputs, through)
    for layer in unsized_layers(net):
        raise ConfigError(f"no row reaches {layer.label}, so give its {open_sizes(layer)[0]}")


class _SizingContext(InferenceContext):
    """For the children of an opaque layer, which only running it can reach."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self._rng = rng

    def call(self, module: Runnable, x: Value) -> tuple[Value, Pullback]:
        if open_sizes(module):
            take_sizes(module, TensorType.of(arrays_in(x)[0]), self._rng)
        return super().call(module, x)


def named_inputs(net: Layer, given: InputTypes | None = None) -> dict[str, TensorType]:
    """The type of each input by name: what the net asks for, with the shapes that are `given`."""
    names, listed = net.input_names, _listed(net, given)
    if isinstance(given, Mapping):
        names = names or tuple(given)
        if set(names) != set(given):
            raise ConfigError(f"{net.label}: input_shape needs the keys {', '.join(names)}")
        listed = [given[name] for name in names]
    if names is None and not net.takes_several:
        names = ("input",)
    names = names or tuple(f"input_{index}" for index in range(len(listed)))
    if not names:
        raise ConfigError(f"{net.label} takes any number of inputs, so give a shape for each")
    listed = listed or [None] * len(names)
    if len(listed) != len(names) or (len(names) > 1 and not net.takes_several):
        raise ConfigError(
            f"{net.label}: input_shape must give one row's shape for each input, "
            f"not {len(listed)} of them"
        )
    wanted = arrays_in(wanted_types(trace(net, in_form_for(net, names))))
    return {
        name: _combined(net, asked, value)
        for name, asked, value in zip(names, wanted, listed, strict=True)
    }


def _listed(net: Layer, given: InputTypes | None) -> list[Any]:
    if isinstance(given, list | tuple) and given and not isinstance(given[0], int | None):
        return list(given) if not isinstance(given[0], np.number | float) else [given]
    return [] if given is None else [given]


def _combined(net: Layer, asked: TensorType, given: Any) -> TensorType:
    if given is None:
        return asked
    found: TensorType = checks.checked(net.label, "input_shape", as_type, given)
    # A bare shape says nothing of the kind.
    return TensorType(asked.kind, found.shape) if isinstance(given, list | tuple) else found


def in_form_for(net: Layer, parts: Any) -> Value:
    """A tuple of the parts, or the only one: whichever `net` takes."""
    listed = tuple(parts)
    return listed if net.takes_several else listed[0]


def named_outputs(graph_outputs: Value, names: Sequence[str] | None = None) -> dict[str, Any]:
    """Outputs that have no names of their own get `names`, or are numbered."""
    if isinstance(graph_outputs, dict):
        return graph_outputs
    parts = arrays_in(graph_outputs)
    numbered = ["output"] if len(parts) == 1 else [f"output_{i}" for i in range(len(parts))]
    return dict(zip(names or numbered, parts, strict=True))


def signature_of(net: Layer, given: InputTypes | None) -> Signature:
    inputs = named_inputs(net, given)
    x = in_form_for(net, inputs.values())
    graph = trace(net, x)
    if given is None:
        usual = in_form_for(net, map(_usual_type(graph), numbers_in(graph.inputs), arrays_in(x)))
        try:
            output_types(graph, usual)
            inputs, x = dict(zip(inputs, arrays_in(usual), strict=True)), usual
        except ShapeError:
            pass  # The rows are not vectors, so only the data can tell their shape.
    own_names = getattr(net, "output_names", None)
    return Signature(inputs, named_outputs(output_types(graph, x), own_names))


def _usual_type(graph: OperationGraph) -> Callable[[int, TensorType], TensorType]:
    """Takes an input of unknown shape for a vector as long as the first size that it meets."""

    def usual(value: int, wanted: TensorType) -> TensorType:
        while wanted == TensorType() and value in graph.readers:
            op = graph.readers[value][0]
            for name, field in fields_of(type(op.module)).items():
                if field.measure and (length := getattr(op.module, name)):
                    return TensorType(FLOAT, (length,))
            if not op.module.keeps_shape:
                break
            value = numbers_in(op.outputs)[0]
        return wanted

    return usual


def meanings(graph: OperationGraph) -> dict[int, Meaning]:
    """The meaning of every value of a graph."""
    found = dict.fromkeys(numbers_in(graph.inputs), Meaning.SCORES)
    for op in graph.operations:
        given = {found[value] for value in numbers_in(op.inputs)}
        common = given.pop() if len(given) == 1 else Meaning.SCORES
        found |= dict.fromkeys(numbers_in(op.outputs), op.module.output_meaning(common))
    return found
