"""Recording a net's graph, by running the `apply` of its containers on placeholders."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count, islice
from typing import NoReturn

import numpy as np

from sparknorm.core import tree
from sparknorm.core.context import (
    InferenceContext,
    Pullback,
    Refs,
    Runnable,
    Value,
    applied,
    map_arrays,
    no_pullback,
)
from sparknorm.core.graph import Operation, OperationGraph, numbers_in
from sparknorm.core.layer import Layer
from sparknorm.core.plus import Plus
from sparknorm.core.signature import TensorType


def trace(net: Layer, like: Value = None, *, training: bool = False) -> OperationGraph:
    """The graph of `net`, for inputs in the form of `like`: one tensor, a tuple or a dict.

    A user's layer with children is opened if it does nothing but pass values between them and add
    them. Otherwise it stays one operation. So it does for `training`, where its own pullback, and
    its choice of children in each step, must hold.
    """
    if like is None and net.takes_several:
        like = net.input_names
    recorder = _Recorder(opens_any_layer=not training)
    x = map_arrays(lambda _: recorder.new_symbol(), like)
    inputs, outputs = recorder.refs(x), recorder.refs(recorder.call(net, x)[0])
    operations = [
        Operation(module, reads, recorder.taken_apart.get(result, result))
        for module, reads, result in recorder.calls
    ]
    return OperationGraph(inputs, operations, outputs, recorder.declared)


class _OpaqueError(Exception):
    """A layer did something with a placeholder that the graph cannot record."""


class _Symbol:
    """Stands for a layer's result, which may turn out to be several tensors."""

    def __init__(self, recorder: _Recorder, number: int) -> None:
        self.recorder = recorder
        self.number = number

    def __add__(self, other: object) -> Value:
        return self.recorder.call(Plus(), (self, other))[0]

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        self.recorder.refuse()

    __getattr__ = __bool__ = __len__ = __iter__ = __getitem__ = __eq__ = __ne__ = _refuse
    __array__ = __array_ufunc__ = __array_function__ = __iadd__ = _refuse
    __hash__ = object.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A layer that asks whether it has an array must take the branch that an array takes."""
        return np.ndarray


class _Recorder(InferenceContext):
    def __init__(self, opens_any_layer: bool) -> None:
        super().__init__()
        self.calls: list[tuple[Layer, Refs, int]] = []
        self.taken_apart: dict[int, Refs] = {}
        self.declared: dict[int, TensorType] = {}
        self._opens_any_layer = opens_any_layer
        self._numbers = count()
        self._refusals = 0

    def new_symbol(self) -> _Symbol:
        return _Symbol(self, next(self._numbers))

    def refuse(self) -> NoReturn:
        self._refusals += 1  # In case the layer catches the error.
        raise _OpaqueError

    def refs(self, value: Value) -> Refs:
        def number(symbol: object) -> int:
            if not isinstance(symbol, _Symbol) or symbol.number in self.taken_apart:
                self.refuse()
            return symbol.number

        found: Refs = map_arrays(number, value)
        return found

    def call(self, module: Runnable, x: Value) -> tuple[Value, Pullback]:
        assert isinstance(module, Layer)
        inputs = self.refs(x)
        has_children = next(tree.children_of(module), None) is not None
        may_open = has_children and self._opens_any_layer and not module.never_learns
        opens = module.only_wires_children or may_open
        y = self._opened(module, x) if opens else None
        if y is None:
            y = self.new_symbol()
            self.calls.append((module, inputs, y.number))
            if module.output_count > 1:
                names = getattr(module, "output_names", None)
                y = self.parts(module, y, names or module.output_count)
                y = dict(zip(names, y, strict=True)) if names else y
        else:
            self.declared |= dict(module.wanted_types(inputs))
        return y, no_pullback

    def _opened(self, module: Layer, x: Value) -> Value:
        """The result of a container whose children were recorded, or None where it is opaque."""
        calls, taken_apart, declared = len(self.calls), len(self.taken_apart), dict(self.declared)
        refusals = self._refusals
        try:
            y = applied(module, x, self)[0]
            self.refs(y)
            if self._refusals == refusals:
                return y
        except _OpaqueError:
            pass
        except Exception:
            # A user's layer may fail on a placeholder in any way. A real fault shows when it runs.
            if module.only_wires_children:
                raise
        del self.calls[calls:]
        self.taken_apart = dict(islice(self.taken_apart.items(), taken_apart))
        self.declared, self._refusals = declared, refusals
        return None

    def parts(self, module: Runnable, y: Value, names: Sequence[str] | int) -> tuple[Value, ...]:
        """The result of the last call becomes several values, when it is first taken apart."""
        length = names if isinstance(names, int) else len(names)
        if not isinstance(y, _Symbol) or length == 1:
            return super().parts(module, y, names)
        if not self.calls or numbers_in(self.refs(y)) != [self.calls[-1][2]]:
            self.refuse()
        parts = tuple(self.new_symbol() for _ in range(length))
        named = parts if isinstance(names, int) else dict(zip(names, parts, strict=True))
        self.taken_apart[y.number] = self.refs(named)
        return parts
