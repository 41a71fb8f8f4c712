"""A part of a net's graph, as a net of its own."""

from collections.abc import Sequence
from typing import cast

from sparknorm.core.context import Refs, arrays_in
from sparknorm.core.graph import Operation, OperationGraph, numbers_in
from sparknorm.core.module import Module
from sparknorm.nn.containers.graph import Graph


def part_of(
    graph: OperationGraph, inputs: Sequence[int], outputs: Refs, names: Sequence[str] | None = None
) -> Graph:
    """A Graph that shares the layers between `inputs` and `outputs`. `names` names the inputs."""
    needed, steps = set(numbers_in(outputs)), list[Operation]()
    for op in reversed(graph.operations):
        if not needed.isdisjoint(set(numbers_in(op.outputs)).difference(inputs)):
            steps.append(op)
            needed.update(numbers_in(op.inputs))
    named = dict(zip(inputs, names or (), strict=False))
    if isinstance(outputs, dict):
        named = {value: name for name, value in outputs.items()} | named

    def names_of(refs: Refs) -> list[str]:
        return [named.get(value, f"value_{value}") for value in arrays_in(refs)]

    given = dict(zip(inputs, names_of(tuple(inputs)), strict=True))
    types = {given[value]: kind for value, kind in graph.declared.items() if value in given}
    part = Graph(list(given.values()), names_of(outputs), input_types=types or None)
    return part.extend(
        (cast(Module, op.module), names_of(op.inputs), names_of(op.outputs))
        for op in reversed(steps)
    )
