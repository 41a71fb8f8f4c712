"""Layers wired by named values, for residual and multi-output nets."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, arrays_in
from sparknorm.core.fields import Converted, config
from sparknorm.core.graph import Operation, OperationGraph
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType, as_type
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.nn.containers.sequential import Container

Names = tuple[str, ...]


def _names(value: object) -> Any:
    return checks.sequence(checks.text)((value,) if isinstance(value, str) else value)


class Graph(Container):
    """Layers that read and write named values, each written once.

    With several `inputs` it takes a tuple in their order, or a dict. With several `outputs` it
    gives a dict. The outputs default to the values that no layer reads.

        block = nn.Graph("x")
        block.add(nn.Linear(8, 8), outputs="h").add(nn.Add(), ["x", "h"]).add(nn.ReLU())

    Args:
        input_types: A `TensorType`, a kind or a row's shape for some inputs, by name. Without it
            an input has the type that its layers ask for, such as integers for an `Embedding`.
    """

    only_wires_children = True

    inputs: Converted[Names, str | Sequence[str]] = config(_names, default="input")
    outputs: Converted[Names | None, str | Sequence[str] | None] = config(
        checks.optional(_names), default=None
    )
    input_types: Converted[Mapping[str, TensorType] | None, Mapping[str, Any] | None] = config(
        checks.optional(checks.mapping(as_type)), default=None, kw_only=True, omit_default=True
    )
    wiring: tuple[tuple[Names, Names], ...] = config(
        checks.sequence(checks.sequence(_names, 2)), default=(), init=False
    )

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
        return self.extend([(module, inputs, outputs)])

    def extend(self, nodes: Iterable[tuple[Module, Sequence[str], Sequence[str]]]) -> Self:
        """`add` each (layer, inputs, outputs), in linear time. After an error none is added."""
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

    @property
    def input_names(self) -> Names:
        return self.inputs

    @property
    def input_type(self) -> tuple[TensorType | None, ...] | None:
        declared = self.input_types
        return tuple(map(declared.get, self.inputs)) if declared else None

    def validate(self) -> None:
        if not self.inputs or len(set(self.inputs)) != len(self.inputs) or self.outputs == ():
            raise ConfigError(f"{self.label}: it needs distinct inputs and at least one output")
        if unknown := (self.input_types or {}).keys() - set(self.inputs):
            name = min(unknown)
            hint = checks.suggestion(name, self.inputs)
            raise ConfigError(f"{self.label}: input_types names no input {name!r}; {hint}")
        if len(self.layers) != len(self.wiring):
            raise ConfigError(f"{self.label}: {len(self.layers)} layers, {len(self.wiring)} wired")
        known = set(self.inputs)
        for layer, reads, writes in self.nodes():
            self._check_node(layer, reads, writes, known)
            known.update(writes)

    def _known(self) -> set[str]:
        return set(self.inputs).union(*(writes for _, writes in self.wiring))

    def _check_node(self, layer: Module, reads: Names, writes: Names, known: set[str]) -> None:
        if unknown := set(reads) - known:
            name = min(unknown)
            hint = checks.suggestion(name, known)
            raise ConfigError(f"{layer.label} reads {name!r}, which is not yet written; {hint}")
        if not writes or known.intersection(writes) or len(set(writes)) != len(writes):
            raise ConfigError(f"{layer.label}: its outputs {writes} need new, distinct names")
        if not reads or (len(reads) > 1 and not layer.takes_several):
            raise ConfigError(f"{layer.label} cannot take {len(reads)} inputs")

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        incoming = list(x) if isinstance(x, dict) else self.inputs
        if set(incoming) != set(self.inputs) or len(arrays_in(x)) != len(self.inputs):
            raise ShapeError(f"{self.label}: expected the inputs {', '.join(self.inputs)}")
        numbers = {name: number for number, name in enumerate(incoming)}
        inputs, operations = tuple(numbers.values()), []
        for layer, reads, writes in self.nodes():
            read = tuple(numbers[name] for name in reads)
            written = tuple(numbers.setdefault(name, len(numbers)) for name in writes)
            operations.append(Operation(layer, read if layer.takes_several else read[0], written))
        outputs = {name: numbers[name] for name in self.output_names}
        results = outputs if len(outputs) > 1 else numbers[self.output_names[0]]
        return OperationGraph(inputs, operations, results).apply(x, ctx)

    def sources_of_children(self, source: str) -> Iterator[str]:
        return (", ".join(reads) for reads, _ in self.wiring)
