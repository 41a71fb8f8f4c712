"""Everything about one call that is not the module or its input."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective
from sparknorm.core.random import generator
from sparknorm.errors import ConfigError, ShapeError, StateError
from sparknorm.internal import internal

# An array, a tuple of arrays for a layer with several ends, or a dict for a graph with several.
Value: TypeAlias = Any
Pullback: TypeAlias = Callable[[Value], Value]
# The numbers of some values, in the form in which a layer takes or gives them.
Refs: TypeAlias = int | tuple[int, ...] | dict[str, int]
T = TypeVar("T")


class Runnable(Protocol):
    """What a context needs of a module."""

    is_training: bool
    frozen: bool
    grad_input: Value

    @property
    def label(self) -> str: ...
    @property
    def row_parameters(self) -> tuple[str, ...]: ...
    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]: ...
    def gradient(self, name: str) -> Array: ...


class HaltedError(Exception):
    """Raised by `Context.observe` to stop a branch of a net. A graph still runs its other ones."""


class Context:
    """Carries the mode, the random numbers and the collective, and gathers what layers learn.

    `row_keys` has a uint64 for each row of the batch, from which its random draws follow. In a fit,
    `shard_edges` has the row at which each virtual shard begins, and then the number of rows.
    """

    has_backward_pass = True

    def __init__(
        self,
        collective: Collective = ALONE,
        row_keys: Array | None = None,
        shard_edges: Array | None = None,
    ) -> None:
        self.collective = collective
        self._shard_edges = shard_edges
        self._row_keys = row_keys
        self._draws = 0
        self._updates: list[Callable[[], None]] = []

    def call(self, module: Runnable, x: Value) -> tuple[Value, Pullback]:
        """Run a module. Containers run their children through this."""
        return applied(module, x, self)

    @internal
    def parts(self, module: Runnable, y: Value, names: Sequence[str] | int) -> tuple[Value, ...]:
        """The tensors of `module`'s result, of which there must be so many, or these names."""
        if isinstance(y, dict) and not isinstance(names, int) and y.keys() == set(names):
            return tuple(y[name] for name in names)
        found, expected = arrays_in(y), names if isinstance(names, int) else len(names)
        if len(found) != expected:
            raise ShapeError(f"{module.label} gives {len(found)} outputs, but {expected} are named")
        return tuple(found)

    def is_training(self, module: Runnable) -> bool:
        """Whether a layer such as Dropout should act as in training. Ask this, not the module."""
        return module.is_training

    def uses_batch_statistics(self, module: Runnable, use_global_stats: bool | None) -> bool:
        return module.is_training if use_global_stats is None else not use_global_stats

    def observe(self, module: Runnable, x: Array) -> None:
        """Called with the input of a layer that is about to use its stored statistics."""

    def prepared(self, module: Runnable, build: Callable[[], T]) -> T:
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
        return kernels.active().derive_keys(self._row_keys, self._draws)

    def shard_edges(self, length: int) -> Array | None:
        """Where the virtual shards begin on an axis that runs through the batch row by row.

        None outside a fit, where the batch is one shard.
        """
        edges = self._shard_edges
        if edges is None or length == edges[-1]:
            return edges
        if not edges[-1] or length % edges[-1]:
            raise ShapeError(
                f"a sum over {length} terms does not run evenly through a batch of {edges[-1]} "
                "rows, so its bits would depend on the workers; for rows of different lengths use "
                "ctx.over_tokens, and for a sum that is not over the batch ctx.accumulate"
            )
        return np.asarray(edges * (length // edges[-1]))

    def over_tokens(self, offsets: Array) -> Self:
        """This context for packed tokens: row r has those from offsets[r] to offsets[r + 1].

        Layers that are called through the result see each token as a row.
        """
        inner, lengths = copy.copy(self), np.diff(offsets)
        if self._shard_edges is not None:
            inner._shard_edges = offsets[self.shard_edges(len(lengths))]
        if self._row_keys is not None:
            places = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
            keys = np.repeat(self.row_keys(len(lengths)), lengths)
            inner._row_keys = keys + places.astype(np.uint64)
        return inner

    def accumulate_sum(self, module: Runnable, name: str, by_row: Array) -> None:
        """`accumulate` the sum over the first axis, to the same bits on any number of workers.

        `by_row` has the gradient that each row gives the parameter.
        """
        if not module.frozen:
            like = getattr(module, name)
            if not by_row.ndim or by_row.size != len(by_row) * like.size:
                raise ShapeError(
                    f"{module.label}: accumulate_sum takes a gradient of {name} for each row, in "
                    f"the shape (rows, {', '.join(map(str, like.shape))}), but got {by_row.shape}"
                )
            by_row = by_row.reshape(len(by_row), like.size).astype(like.dtype, copy=False)
            total = kernels.active().sum_rows(
                np.ascontiguousarray(by_row), self.shard_edges(len(by_row))
            )
            self.accumulate(module, name, total.reshape(like.shape))

    def wants_gradient(self, x: Value) -> bool:
        """False where nobody will read the gradient of this input, so a layer may skip it."""
        return True

    def accumulate(self, module: Runnable, name: str, gradient: Array) -> None:
        """Add this shard's gradient of a parameter, unless the module is frozen."""
        if not module.frozen:
            total = module.gradient(name)
            total += gradient

    def accumulate_product(self, module: Runnable, name: str, left: Array, right: Array) -> None:
        """`accumulate` the matrix product of `left` and `right`.

        Where the inner axis runs through the batch, the bits are the same on any number of workers.
        """
        # As in `left @ right`, a vector is one row or one column, and further axes are stacks.
        rows, columns = np.atleast_2d(left), right[:, None] if right.ndim == 1 else right
        stack = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
        rows, columns = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (rows, columns))
        shape, depth = (*rows.shape[:-1], columns.shape[-1]), columns.shape[-2]

        def multiply(out: Array) -> None:
            fits = shape == out.shape or (
                1 in (left.ndim, right.ndim) and math.prod(shape) == out.size
            )
            if rows.shape[-1] != depth or not fits:
                raise ShapeError(
                    f"{module.label}: accumulate_product takes two matrices whose product has the "
                    f"shape of {name}, {out.shape}, but got {left.shape} and {right.shape}"
                )
            edges, products = self.shard_edges(depth), out.reshape(shape)
            for at in np.ndindex(stack):
                g, x = (np.ascontiguousarray(part, out.dtype) for part in (rows[at].T, columns[at]))
                kernels.active().linear_weight_gradient(g, x, edges, products[at])

        self.accumulate_in_place(module, name, multiply)

    @internal
    def accumulate_in_place(
        self, module: Runnable, name: str, write: Callable[[Array], object]
    ) -> None:
        """`accumulate` what `write` puts into an array of zeros like the parameter.

        A training step hands `write` the gradient's own memory, which spares a copy.
        """
        if not module.frozen:
            write(gradient := np.zeros_like(getattr(module, name)))
            self.accumulate(module, name, gradient)

    @internal
    def accumulate_rows(self, module: Runnable, name: str, ids: Array, gradients: Array) -> None:
        """`accumulate` a gradient that is 0 but for the rows `ids`, which are sorted and differ."""
        self.accumulate_in_place(module, name, lambda out: out.__setitem__(ids, gradients))

    def defer(self, update: Callable[[], None]) -> None:
        """Change a module only at `commit`, once the whole call has succeeded."""
        self._updates.append(update)

    def commit(self) -> None:
        for update in self._updates:
            update()
        self._updates.clear()


class InferenceContext(Context):
    """Stored statistics and no dropout, whatever the mode. Nothing is kept for a backward pass."""

    has_backward_pass = False

    def call(self, module: Runnable, x: Value) -> tuple[Value, Pullback]:
        return applied(module, x, self)[0], no_pullback

    def is_training(self, module: Runnable) -> bool:
        return False

    def uses_batch_statistics(self, module: Runnable, use_global_stats: bool | None) -> bool:
        return False


class RecordingContext(Context):
    """Leaves `output` and `grad_input` on every module, as BigDL does."""

    def call(self, module: Runnable, x: Value) -> tuple[Value, Pullback]:
        y, pullback = applied(module, x, self)
        self.defer(lambda: setattr(module, "output", y))

        def recording(g: Value) -> Value:
            module.grad_input = pullback(g)
            return module.grad_input

        return y, recording


def applied(module: Runnable, x: Value, ctx: Context) -> tuple[Value, Pullback]:
    """`module.apply`, checked: a bare output would unpack too, and pass its first row for all."""
    result: Any = module.apply(x, ctx)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not (callable(result[1]) or result[1] is None):
        raise ConfigError(
            f"{module.label}: apply must return the output and its pullback, "
            "as in `return 2 * x, lambda g: 2 * g`"
        )
    return result[0], result[1]


def no_pullback(g: Value) -> Value:
    raise StateError("inference keeps nothing for a backward pass")


def map_arrays(function: Callable[[Any], Any], value: Value) -> Value:
    """`function` of each of `arrays_in(value)`, in the form of `value`."""
    if isinstance(value, dict):
        return {name: function(array) for name, array in value.items()}
    return tuple(map(function, value)) if isinstance(value, tuple) else function(value)


def arrays_in(value: Value) -> list[Any]:
    """The members of a tuple or a dict, or else just the value."""
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, tuple) else [value]


def unread_gradient(x: Value) -> Value:
    """Zeros that take no memory, for an input that `Context.wants_gradient` turned down."""
    return map_arrays(lambda array: np.broadcast_to(array.dtype.type(0), array.shape), x)
