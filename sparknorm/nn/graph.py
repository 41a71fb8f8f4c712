"""Layers wired by named values, for residual and multi-output nets."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Self

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, HaltedError, Pullback, Value
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.nn.sequential import Container
from sparknorm.plan import PlanBuilder, Slot

Names = tuple[str, ...]


def _names(value: object) -> Any:
    return checks.sequence(checks.text)((value,) if isinstance(value, str) else value)


class Graph(Container):
    """Layers that read and write named values, each written once.

    With several `inputs` it takes a tuple in their order, or a dict. With several `outputs` it
    gives a dict. The outputs default to the values that no layer reads.

        block = nn.Graph("x")
        block.add(nn.Linear(8, 8), outputs="h").add(nn.Add(), ["x", "h"]).add(nn.ReLU())
    """

    inputs: Names = config(_names, ("input",))
    outputs: Names | None = config(checks.optional(_names), None)
    wiring: tuple[tuple[Names, Names], ...] = config(
        checks.sequence(checks.sequence(_names, 2)), ()
    )

    def __init__(
        self,
        inputs: str | Sequence[str] = "input",
        outputs: str | Sequence[str] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.inputs = inputs  # type: ignore[assignment]
        self.outputs = outputs  # type: ignore[assignment]
        self.validate()

    def add(
        self,
        module: Module,
        inputs: str | Sequence[str] | None = None,
        outputs: str | Sequence[str] | None = None,
    ) -> Self:
        """Append a layer. By default it reads the newest value and writes under its own name."""
        if inputs is None:
            inputs = self.wiring[-1][1] if self.wiring else self.inputs
        if outputs is None:
            outputs = getattr(module, "name", None) or f"{type(module).__name__}_{len(self)}"
        return self._extend([(module, inputs, outputs)])

    def _extend(self, nodes: Iterable[tuple[Module, Sequence[str], Sequence[str]]]) -> Self:
        """`add` many layers in linear time, or on an error none."""
        known, layers, wiring = self._known(), [], []
        for module, inputs, outputs in nodes:
            reads = checks.checked(self.label, "inputs", _names, inputs)
            writes = checks.checked(self.label, "outputs", _names, outputs)
            layers.append(self._admitted(module))
            self._check_node(module, reads, writes, known)
            known.update(writes)
            wiring.append((reads, writes))
        vars(self).update(layers=(*self.layers, *layers), wiring=(*self.wiring, *wiring))
        return self

    def nodes(self) -> Iterator[tuple[Module, Names, Names]]:
        """Each layer with the values that it reads and writes, in order."""
        return ((layer, *wires) for layer, wires in zip(self.layers, self.wiring, strict=True))

    @property
    def output_names(self) -> Names:
        if self.outputs is not None:
            known = self._known()
            for name in self.outputs:
                if name not in known:
                    hint = checks.suggestion(name, known)
                    raise ConfigError(f"{self.label}: no layer writes the output {name!r}; {hint}")
            return self.outputs
        read = {name for reads, _ in self.wiring for name in reads}
        unread = tuple(name for _, writes in self.wiring for name in writes if name not in read)
        return unread or self.inputs

    @property
    def takes_several(self) -> bool:
        return len(self.inputs) > 1

    def validate(self) -> None:
        if not self.inputs or len(set(self.inputs)) != len(self.inputs) or self.outputs == ():
            raise ConfigError(f"{self.label}: it needs distinct inputs and at least one output")
        if len(self.layers) != len(self.wiring):
            raise ConfigError(f"{self.label}: {len(self.layers)} layers, {len(self.wiring)} wired")
        known = set(self.inputs)
        for layer, reads, writes in self.nodes():
            self._check_node(layer, reads, writes, known)
            known.update(writes)

    def _known(self) -> set[str]:
        return set(self.inputs).union(*(writes for _, writes in self.wiring))

    def _check_node(self, layer: Module, reads: Names, writes: Names, known: set[str]) -> None:
        for name in set(reads) - known:
            hint = checks.suggestion(name, known)
            raise ConfigError(f"{layer.label} reads {name!r}, which is not yet written; {hint}")
        if not writes or known.intersection(writes) or len(set(writes)) != len(writes):
            raise ConfigError(f"{layer.label}: its outputs {writes} need new, distinct names")
        if not reads or (len(reads) > 1 and not layer.takes_several):
            raise ConfigError(f"{layer.label} cannot take {len(reads)} inputs")

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        values = dict(zip(self.inputs, self._in_order(x), strict=True))
        outputs = self.output_names
        last_reader = {name: i for i, (reads, _) in enumerate(self.wiring) for name in reads}
        zeros = {name: partial(np.zeros, v.shape, v.dtype) for name, v in values.items()}
        tape = []
        for index, (layer, reads, writes) in enumerate(self.nodes()):
            if not values.keys() >= set(reads):
                continue
            given = tuple(values[name] for name in reads)
            for name in set(reads).difference(outputs):
                if last_reader[name] == index:
                    del values[name]
            try:
                y, backward = ctx.call(layer, given if layer.takes_several else given[0])
            except HaltedError:
                continue
            for name, value in zip(writes, _results(layer, len(writes), y), strict=True):
                values[name], zeros[name] = value, partial(np.zeros, value.shape, value.dtype)
            tape.append((reads, writes, backward, _packer(y)))
        if not values.keys() >= set(outputs):
            raise HaltedError

        def pullback(g: Value) -> Value:
            gradients = dict(g) if len(outputs) > 1 else {outputs[0]: g}

            def take(name: str) -> Array:
                return np.asarray(gradients.pop(name) if name in gradients else zeros[name]())

            for reads, writes, backward, pack in reversed(tape):
                if gradients.keys().isdisjoint(writes):
                    continue
                dx = backward(pack([take(name) for name in writes]))
                for name, part in zip(reads, dx if isinstance(dx, tuple) else (dx,), strict=True):
                    gradients[name] = gradients[name] + part if name in gradients else part
            return _packer(x, self.inputs)([take(name) for name in self.inputs])

        return _named(outputs, *(values[name] for name in outputs)), pullback

    def _lower(self, plan: PlanBuilder, x: Slot) -> Slot:
        def spread(names: Names, packed: Slot) -> dict[str, Slot]:
            return {name: plan.add(itemgetter(i), packed) for i, name in enumerate(names)}

        several = self.takes_several
        slots = spread(self.inputs, plan.add(self._in_order, x)) if several else {self.inputs[0]: x}
        for layer, reads, writes in self.nodes():
            given = [slots[name] for name in reads]
            y = layer._lowered(plan, plan.add(_tuple, *given) if layer.takes_several else given[0])
            if len(writes) == 1:
                slots[writes[0]] = y
            else:
                slots |= spread(writes, plan.add(partial(_results, layer, len(writes)), y))
        outputs = self.output_names
        if len(outputs) == 1:
            return slots[outputs[0]]
        return plan.add(partial(_named, outputs), *(slots[name] for name in outputs))

    def _in_order(self, x: Value) -> tuple[Array, ...]:
        if isinstance(x, dict) and x.keys() == set(self.inputs):
            return tuple(x[name] for name in self.inputs)
        given = x if isinstance(x, tuple) else (x,)
        if isinstance(x, dict) or len(given) != len(self.inputs):
            raise ShapeError(f"{self.label}: expected the inputs {', '.join(self.inputs)}")
        return given

    def _describe_children(self, source: str) -> list[dict[str, Any]]:
        return [layer._describe(", ".join(reads)) for layer, reads, _ in self.nodes()]


def _tuple(*values: Array) -> tuple[Array, ...]:
    return values


def _named(names: Names, *values: Array) -> Value:
    return dict(zip(names, values, strict=True)) if len(names) > 1 else values[0]


def _results(layer: Module, expected: int, y: Value) -> tuple[Array, ...]:
    results = tuple(y.values()) if isinstance(y, dict) else y if isinstance(y, tuple) else (y,)
    if len(results) != expected:
        raise ShapeError(f"{layer.label} gives {len(results)} outputs, but {expected} are named")
    return results


def _packer(like: Value, names: Names | None = None) -> Any:
    """A function that puts a list of arrays into the form that `like` has."""
    if isinstance(like, dict):
        keys = names or tuple(like)
        return lambda arrays: dict(zip(keys, arrays, strict=True))
    return tuple if isinstance(like, tuple) else itemgetter(0)
