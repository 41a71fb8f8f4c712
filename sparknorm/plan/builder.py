"""Collecting the instructions of a net, fusing them and running them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from sparknorm.plan.fused import Addition, FusedConvolution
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
        """Drop what `output` does not need, and fuse neighbours where they can be."""
        readers = Counter([output])
        for slot, instruction in reversed(self._instructions.items()):
            if slot in readers:
                readers.update(instruction.inputs)
        instructions: dict[Slot, Instruction] = {}
        for slot, instruction in self._instructions.items():
            if slot not in readers:
                continue
            alone = {read for read in instruction.inputs if readers[read] == 1}
            if isinstance(instruction.run, Pointwise) and alone & instructions.keys():
                instruction = _with_pointwise(instructions, instruction.run, *alone) or instruction
            elif isinstance(instruction.run, Addition) and len(instruction.inputs) == 2:
                instruction = _with_addition(instructions, instruction, alone) or instruction
            instructions[slot] = instruction
        return Plan(instructions, output)


def _with_pointwise(
    instructions: dict[Slot, Instruction], following: Pointwise, source: Slot
) -> Instruction | None:
    """Take the instruction of `source` out, if it can do `following` too."""
    before = instructions[source].run
    both = before.then(following) if isinstance(before, Pointwise | FusedConvolution) else None
    return None if both is None else Instruction(both, instructions.pop(source).inputs)


def _with_addition(
    instructions: dict[Slot, Instruction], addition: Instruction, alone: set[Slot]
) -> Instruction | None:
    """Take out the instruction of a term that is read by nothing else, and can add the other."""
    for term, other in addition.inputs, addition.inputs[::-1]:
        before = instructions[term].run if term in alone & instructions.keys() else None
        if isinstance(before, FusedConvolution) and before.addition is None:
            both = replace(before, addition=cast(Addition, addition.run))
            return Instruction(both, (*instructions.pop(term).inputs, other))
    return None
