"""Collecting the instructions of a net, fusing them and running them."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from sparknorm.plan.pointwise import Pointwise

Slot: TypeAlias = int
# What a layer gives to a plan: functions of one value, to be run one after the other.
Instructions: TypeAlias = Sequence[Callable[[Any], Any]]


class Instruction(NamedTuple):
    run: Callable[..., Any]
    inputs: tuple[Slot, ...]


class Plan:
    """Instructions in order, by the slot that each fills. It keeps no activations."""

    def __init__(self, instructions: dict[Slot, Instruction], output: Slot) -> None:
        self.instructions = instructions
        self._output = output
        last_reader = {
            read: slot for slot, instruction in instructions.items() for read in instruction.inputs
        }
        self._released: dict[Slot, list[Slot]] = {slot: [] for slot in instructions}
        for read, slot in last_reader.items():
            self._released[slot].append(read)

    def __call__(self, x: Any) -> Any:
        values = {PlanBuilder.INPUT: x}
        for slot, instruction in self.instructions.items():
            values[slot] = instruction.run(*[values[read] for read in instruction.inputs])
            for read in self._released[slot]:
                del values[read]
        return values[self._output]


class PlanBuilder:
    INPUT: Slot = 0

    def __init__(self) -> None:
        self._instructions: dict[Slot, Instruction] = {}

    def add(self, run: Callable[..., Any], *inputs: Slot) -> Slot:
        """Append a function that does not write to its inputs. Returns the slot of its result."""
        slot = len(self._instructions) + 1
        self._instructions[slot] = Instruction(run, inputs)
        return slot

    def build(self, output: Slot) -> Plan:
        """Drop what `output` does not need, and fuse each chain of pointwise instructions."""
        readers = Counter([output])
        for slot, instruction in reversed(self._instructions.items()):
            if slot in readers:
                readers.update(instruction.inputs)
        instructions: dict[Slot, Instruction] = {}
        for slot, instruction in self._instructions.items():
            if slot not in readers:
                continue
            if isinstance(instruction.run, Pointwise):
                (source,) = instruction.inputs
                before = instructions.get(source) if readers[source] == 1 else None
                if before and isinstance(before.run, Pointwise) and before.run.norm is None:
                    instruction = Instruction(before.run.then(instruction.run), before.inputs)
                    del instructions[source]
            instructions[slot] = instruction
        return Plan(instructions, output)
