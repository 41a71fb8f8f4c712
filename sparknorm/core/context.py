"""Everything about one call that is not the module or its input."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective
from sparknorm.core.random import generator
from sparknorm.errors import StateError
from sparknorm.hashing import derive_keys

if TYPE_CHECKING:
    from sparknorm.core.module import Module

# An array, a tuple of arrays for a layer with several ends, or a dict for a graph with several.
Value: TypeAlias = Any
Pullback: TypeAlias = Callable[[Value], Value]
T = TypeVar("T")


class HaltedError(Exception):
    """Raised by `Context.observe` to stop a branch of a net. A graph still runs its other ones."""


class Context:
    """Carries the mode, the random numbers and the collective, and gathers what layers learn.

    `row_keys` has a uint64 for each row of the batch, from which its random draws follow.
    """

    def __init__(self, collective: Collective = ALONE, row_keys: Array | None = None) -> None:
        self.collective = collective
        self._row_keys = row_keys
        self._draws = 0
        self._updates: list[Callable[[], None]] = []

    def call(self, module: Module, x: Value) -> tuple[Value, Pullback]:
        """Run a module. Containers run their children through this."""
        return module.apply(x, self)

    def is_training(self, module: Module) -> bool:
        return module.is_training

    def uses_batch_statistics(self, module: Module, use_global_stats: bool | None) -> bool:
        return module.is_training if use_global_stats is None else not use_global_stats

    def observe(self, module: Module, x: Array) -> None:
        """Called with the input of a layer that is about to use its stored statistics."""

    def prepared(self, module: Module, build: Callable[[], T]) -> T:
        """What `build` derives from the weights. A context that outlasts a batch may keep it."""
        return build()

    def row_keys(self, rows: int) -> Array:
        """A fresh random key for each row."""
        if self._row_keys is None:
            return generator().integers(2**64, size=rows, dtype=np.uint64)
        if rows != len(self._row_keys):
            raise StateError(
                f"a random layer got {rows} rows of a batch of {len(self._row_keys)}: "
                "in a fit, the layers before it must keep the batch axis"
            )
        self._draws += 1
        return derive_keys(self._row_keys, self._draws)

    def wants_gradient(self, x: Value) -> bool:
        """False where nobody will read the gradient of this input, so a layer may skip it."""
        return True

    def accumulate(self, module: Module, name: str, gradient: Array) -> None:
        """Add this shard's gradient of a parameter, unless the module is frozen."""
        if not module.frozen:
            total = module.gradient(name)
            total += gradient

    def accumulate_product(self, module: Module, name: str, left: Array, right: Array) -> None:
        """`accumulate` the matrix product of `left` and `right`."""
        self.accumulate(module, name, left @ right)

    def defer(self, update: Callable[[], None]) -> None:
        """Change a module only at `commit`, once the whole call has succeeded."""
        self._updates.append(update)

    def commit(self) -> None:
        for update in self._updates:
            update()
        self._updates.clear()


class InferenceContext(Context):
    """Stored statistics and no dropout, whatever the mode. Nothing is kept for a backward pass."""

    def call(self, module: Module, x: Value) -> tuple[Value, Pullback]:
        return module.apply(x, self)[0], _no_pullback

    def is_training(self, module: Module) -> bool:
        return False

    def uses_batch_statistics(self, module: Module, use_global_stats: bool | None) -> bool:
        return False


class RecordingContext(Context):
    """Leaves `output` and `grad_input` on every module, as BigDL does."""

    def call(self, module: Module, x: Value) -> tuple[Value, Pullback]:
        y, pullback = module.apply(x, self)
        self.defer(lambda: setattr(module, "output", y))

        def recording(g: Value) -> Value:
            module.grad_input = pullback(g)
            return module.grad_input

        return y, recording


def _no_pullback(g: Value) -> Value:
    raise StateError("inference keeps nothing for a backward pass")


def map_arrays(function: Callable[[Any], Any], value: Value) -> Value:
    if isinstance(value, dict):
        return {name: function(array) for name, array in value.items()}
    return tuple(map(function, value)) if isinstance(value, tuple) else function(value)


def arrays_in(value: Value) -> list[Array]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, tuple) else [value]


def unread_gradient(x: Value) -> Value:
    """Zeros that take no memory, for an input that `Context.wants_gradient` turned down."""
    return map_arrays(lambda array: np.broadcast_to(array.dtype.type(0), array.shape), x)
