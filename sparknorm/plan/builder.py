"""Collecting the steps of a net, fusing them and running them."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from sparknorm.plan.pointwise import Pointwise

Slot: TypeAlias = int


class Step(NamedTuple):
    run: Callable[..., Any]
    inputs: tuple[Slot, ...]


class Plan:
    """Steps in order, by the slot that each fills. It keeps no activations, so threads share it."""

    def __init__(self, steps: dict[Slot, Step], output: Slot) -> None:
        self.steps = steps
        self._output = output
        last_reader = {read: slot for slot, step in steps.items() for read in step.inputs}
        self._released: dict[Slot, list[Slot]] = {slot: [] for slot in steps}
        for read, slot in last_reader.items():
            self._released[slot].append(read)

    def __call__(self, x: Any) -> Any:
        values = {PlanBuilder.INPUT: x}
        for slot, step in self.steps.items():
            values[slot] = step.run(*[values[read] for read in step.inputs])
            for read in self._released[slot]:
                del values[read]
        return values[self._output]


class PlanBuilder:
    INPUT: Slot = 0

    def __init__(self) -> None:
        self._steps: dict[Slot, Step] = {}

    def add(self, run: Callable[..., Any], *inputs: Slot) -> Slot:
        """Append a step, which must not write to its inputs, and return the slot of its result."""
        slot = len(self._steps) + 1
        self._steps[slot] = Step(run, inputs)
        return slot

    def build(self, output: Slot) -> Plan:
        """Drop what `output` does not need, and fuse pointwise steps that feed only each other."""
        readers = Counter([output])
        for slot, step in reversed(self._steps.items()):
            if slot in readers:
                readers.update(step.inputs)
        steps: dict[Slot, Step] = {}
        for slot, step in self._steps.items():
            if slot not in readers:
                continue
            if isinstance(step.run, Pointwise) and readers[source := step.inputs[0]] == 1:
                before = steps.get(source)
                if (
                    before
                    and isinstance(before.run, Pointwise)
                    and (fused := before.run.then(step.run))
                ):
                    step = Step(fused, steps.pop(source).inputs)
            steps[slot] = step
        return Plan(steps, output)
