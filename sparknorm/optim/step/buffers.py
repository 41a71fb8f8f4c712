"""The one owner of a fit's memory: parameters, gradients and optimizer state in flat vectors."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import tree
from sparknorm.core.module import Module
from sparknorm.kernels.layout import aligned
from sparknorm.optim.step.row_updates import RowTable


class Run(NamedTuple):
    """Neighbouring parameters with the same multipliers, which one call updates together."""

    place: slice
    lr_mult: float
    decay_mult: float


class FlatBuffers:
    """Moves the parameters that are not frozen into `weights`, and their gradients into `message`.

    So a step takes one exchange, and one update for each `Run`. `message` holds the gradients,
    then a further gradient for each further use of a shared layer, then the batch's loss and
    weight. Those uses are added only after the exchange: adding them first would round differently
    on each number of workers.

    The `row_parameters` of layers stay out of those vectors: each is one of the `tables`.

    `uses` says how often each layer runs, by its `id`.
    """

    def __init__(
        self,
        module: Module,
        dtype: np.dtype[np.floating],
        state_names: Sequence[str],
        uses: Mapping[int, int],
    ) -> None:
        self._module, self._state_names = module, state_names
        slots = [
            (owner.multipliers.get(name, (1.0, 1.0)), path, owner, name)
            for path, owner, name in module.parameter_slots()
            if not owner.frozen and name not in owner.row_parameters
        ]
        sizes = [(getattr(owner, name).size, uses.get(id(owner), 1)) for *_, owner, name in slots]
        total = sum(size for size, _ in sizes)
        self.weights = aligned((total,), dtype)
        self.message = aligned((sum(size * count for size, count in sizes) + 2,), dtype)
        self.message.fill(0)
        self.gradients, self.loss_and_weight = self.message[:total], self.message[-2:]
        self.state = np.zeros((len(state_names), total), dtype)
        self.runs: list[Run] = []
        self._places: dict[str, slice] = {}
        self._by_use: dict[tuple[int, str], list[Array]] = {}
        end, spare = 0, total
        for multipliers, run in groupby(sorted(slots, key=lambda s: s[0]), key=lambda s: s[0]):
            start = end
            for _, path, owner, name in run:
                shape, size = getattr(owner, name).shape, getattr(owner, name).size
                place = self._places[path] = slice(end, end + size)
                end += size
                places = [place]
                for _ in range(1, uses.get(id(owner), 1)):
                    places.append(slice(spare, spare + size))
                    spare += size
                by_use = [self.message[part].reshape(shape) for part in places]
                self._by_use[id(owner), name] = by_use
                owner.move_parameter(name, self.weights[place].reshape(shape), by_use[0])
            self.runs.append(Run(slice(start, end), *multipliers))
        self._shared = [by_use for by_use in self._by_use.values() if len(by_use) > 1]
        self.tables: dict[tuple[int, str], RowTable] = {}
        self._table_state: dict[str, Array] = {}
        for path, owner, name in module.parameter_slots():
            if not owner.frozen and name in owner.row_parameters:
                table = getattr(owner, name)
                rows = table.reshape(len(table), math.prod(table.shape[1:]))
                state = self._table_state[path] = np.zeros((len(state_names), *rows.shape), dtype)
                multipliers = owner.multipliers.get(name, (1.0, 1.0))
                self.tables[id(owner), name] = RowTable(rows, list(state), multipliers)

    def gradients_by_use(self, owner: object, name: str) -> list[Array]:
        """The views of `message` for the gradient of one parameter, one for each use."""
        return self._by_use[id(owner), name]

    def add_up_uses(self) -> None:
        for first, *further in self._shared:
            for gradient in further:
                first += gradient

    def optimizer_state(self) -> dict[str, Array]:
        """Writable views, under names such as "velocity/0.weight"."""
        return {
            f"{name}/{path}": values[place]
            for name, values in zip(self._state_names, self.state, strict=True)
            for path, place in self._places.items()
        } | {
            f"{name}/{path}": values.reshape(-1)
            for path, state in self._table_state.items()
            for name, values in zip(self._state_names, state, strict=True)
        }

    def arrays(self) -> dict[str, Array]:
        """Writable views of everything that a step changes."""
        own = tree.flatten(self._module).arrays
        return {f"module/{path}": array for path, array in own.items()} | self.optimizer_state()

    def continue_from(self, earlier: "FlatBuffers") -> None:
        """Take over the optimizer's state of each parameter that has kept its path and size."""
        before = earlier.optimizer_state()
        for name, values in self.optimizer_state().items():
            if name in before and len(before[name]) == len(values):
                values[:] = before[name]
