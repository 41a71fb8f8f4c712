"""A net as data: its leaf layers in the order in which they run, joined by numbered values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparknorm.core.context import (
    Context,
    HaltedError,
    Pullback,
    Refs,
    Value,
    arrays_in,
    map_arrays,
)
from sparknorm.core.layer import Layer
from sparknorm.core.signature import TensorType


def numbers_in(refs: Refs) -> list[int]:
    return arrays_in(refs)


class Operation(NamedTuple):
    """One call of a layer. A layer that runs twice has two."""

    module: Layer
    inputs: Refs
    outputs: Refs


@dataclass(frozen=True)
class OperationGraph:
    """Each value is written once, by the caller or by an operation, before any reads it.

    `declared` has the types that layers and containers ask of the values that they read.
    """

    inputs: Refs
    operations: Sequence[Operation]
    outputs: Refs
    declared: dict[int, TensorType] = field(default_factory=dict)

    @cached_property
    def writers(self) -> dict[int, Operation]:
        return {value: op for op in self.operations for value in numbers_in(op.outputs)}

    @cached_property
    def readers(self) -> dict[int, list[Operation]]:
        found: dict[int, list[Operation]] = {}
        for op in self.operations:
            for value in numbers_in(op.inputs):
                found.setdefault(value, []).append(op)
        return found

    def only_reader(self, op: Operation) -> Operation | None:
        """The operation that alone needs the result of `op`, if there is one."""
        if not isinstance(op.outputs, int) or op.outputs in numbers_in(self.outputs):
            return None
        readers = self.readers.get(op.outputs, [])
        return readers[0] if len(readers) == 1 else None

    def uses(self) -> Counter[int]:
        """How often each layer runs, by its `id`."""
        return Counter(id(op.module) for op in self.operations)

    def walk(self, x: Value, visit: Callable[[Operation, Value], Value]) -> Value:
        """Pass anything that stands for tensors through the graph, such as their types or names.

        `visit` gets each operation with what stands for its input, and gives that for its output.
        """
        values, ctx = dict(zip(numbers_in(self.inputs), arrays_in(x), strict=True)), Context()
        for op in self.operations:
            y = visit(op, map_arrays(values.__getitem__, op.inputs))
            values.update(_results(op, y, ctx))
        return map_arrays(values.__getitem__, self.outputs)

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        """Run the operations through `ctx.call`. `x` has the form of `inputs`."""
        values = dict(zip(numbers_in(self.inputs), arrays_in(x), strict=True))
        tape: list[tuple[Operation, Value, Pullback]] = []
        for op, finished in zip(self.operations, self._last_read, strict=True):
            if not all(value in values for value in numbers_in(op.inputs)):
                continue  # This branch was halted.
            given = map_arrays(values.__getitem__, op.inputs)
            for value in finished:
                del values[value]
            try:
                y, backward = ctx.call(op.module, given)
            except HaltedError:
                continue
            values.update(_results(op, y, ctx))
            if ctx.has_backward_pass:
                tape.append((op, y, backward))
        if not all(value in values for value in numbers_in(self.outputs)):
            raise HaltedError

        def pullback(g: Value) -> Value:
            gradients: dict[int, Value] = {}
            _add_to(gradients, self.outputs, g)
            for op, y, backward in reversed(tape):
                if not gradients.keys().isdisjoint(numbers_in(op.outputs)):
                    _add_to(gradients, op.inputs, backward(_taken(gradients, op.outputs, y)))
            return _taken(gradients, self.inputs, x)

        return map_arrays(values.__getitem__, self.outputs), pullback

    @cached_property
    def _last_read(self) -> list[list[int]]:
        """For each operation, the values that nothing needs after it."""
        last = {v: i for i, op in enumerate(self.operations) for v in numbers_in(op.inputs)}
        found: list[list[int]] = [[] for _ in self.operations]
        for value in last.keys() - set(numbers_in(self.outputs)):
            found[last[value]].append(value)
        return found


def _results(op: Operation, y: Value, ctx: Context) -> list[tuple[int, Value]]:
    if isinstance(op.outputs, int):
        return [(op.outputs, y)]
    names = list(op.outputs) if isinstance(op.outputs, dict) else len(op.outputs)
    return list(zip(numbers_in(op.outputs), ctx.parts(op.module, y, names), strict=True))


def _add_to(gradients: dict[int, Value], refs: Refs, g: Value) -> None:
    if isinstance(refs, dict) and isinstance(g, dict):  # An output may go without a gradient.
        pairs = [(refs[name], part) for name, part in g.items()]
    else:
        pairs = [(refs, g)] if isinstance(refs, int) else [*zip(numbers_in(refs), g, strict=True)]
    for value, part in pairs:
        gradients[value] = gradients[value] + part if value in gradients else part


def _taken(gradients: dict[int, Value], refs: Refs, like: Value) -> Value:
    """The gradients of `refs` in the form of `like`, with zeros for a value that has none."""

    def take(value: int, array: Value) -> Value:
        return gradients.pop(value) if value in gradients else map_arrays(np.zeros_like, array)

    if isinstance(refs, int):
        return take(refs, like)
    if isinstance(refs, dict) and isinstance(like, dict):
        return {name: take(refs[name], array) for name, array in like.items()}
    parts = tuple(map(take, numbers_in(refs), arrays_in(like)))
    if isinstance(like, dict):
        return dict(zip(like, parts, strict=True))
    return parts if isinstance(like, tuple) else parts[0]
