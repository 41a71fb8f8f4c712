"""The layer that takes a table as it is."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import (
    Field,
    Kind,
    children,
    config,
    mode,
    parameter,
    transient,
)
from sparknorm.core.graph import numbers_in
from sparknorm.core.initializers import Gaussian
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TABLE, TensorType
from sparknorm.core.tracing import trace
from sparknorm.errors import ConfigError, ShapeError, SparknormWarning
from sparknorm.internal import internal
from sparknorm.nn.layers.embedding import row_gradients
from sparknorm.nn.tables.coder import Codes, Layout, TableCoder, codes_of
from sparknorm.nn.tables.codings import Coding

if TYPE_CHECKING:
    from sparknorm.nn.tables.profile import Profile

TREATMENTS = ("number", "scaled", "category", "text", "time", "drop")

# A slot travels as a float32, which holds whole numbers up to 2 ** 24.
_MOST_SLOTS = 1 << 23
_INITIAL_DEVIATION = 0.01
_MOST_NOTED = 20


def _known_after_the_fit() -> Any:
    """A size that no shape tells. Until it is set, the layers after this one wait for theirs."""
    check = checks.optional(checks.integer(1))
    return Field(Kind.CONFIG, None, check, init=False, measure=lambda module, x: None)


class TableEncoder(Module):
    """Turns the raw columns of a table into a vector for each row. It must be a net's first layer.

    A fit chooses each column's treatment from its type and its values, and keeps it in the module.
    The net then takes a pandas DataFrame, a pyarrow Table or a dict of columns, and finds its
    columns by name. Give the next layer None as its input size.

    Args:
        treatments: Overrules the choice for some columns, by name: "number" (piecewise linear in
            quantile bins), "scaled" (a z-score), "category", "text" (a bag of words), "time" or
            "drop".
        bins: For each number. By default up to 48, and fewer in a short or a very wide table.
        dim: The width of the embedding of a text, a list, a sparse Vector, or a column of more
            than 64 categories.
        min_count: Rarer categories share one slot with the unseen ones. By default 5, or 2 in a
            table of under 2,000 rows.
        max_categories: A column with more different values or words is hashed into at most this
            many buckets.
    """

    row_parameters = ("weight",)

    treatments: Mapping[str, str] = config(checks.mapping(checks.one_of(*TREATMENTS)), default={})
    bins: int | None = config(checks.optional(checks.integer(1)), default=None, kw_only=True)
    dim: int = config(checks.integer(1), default=16, kw_only=True)
    min_count: int | None = config(checks.optional(checks.integer(1)), default=None, kw_only=True)
    max_categories: int = config(checks.integer(2), default=1 << 18, kw_only=True)
    width: int | None = _known_after_the_fit()
    left_out: Mapping[str, str] = config(checks.mapping(checks.text), default={}, init=False)
    table_rows: int = config(checks.integer(0), default=0, init=False)
    codings: tuple[Coding, ...] = children(init=False)
    weight: Array = parameter(lambda m: (m.table_rows, m.dim), initial=0)
    # Set while a fit trains on the rows of `coder()` in place of the table.
    takes_codes: bool = mode(False)
    _layout: tuple[object, Layout] | None = transient()

    def validate(self) -> None:
        if self.max_categories > _MOST_SLOTS:
            raise ConfigError(f"{self.label}: max_categories must be at most {_MOST_SLOTS:,}")

    @property
    def columns(self) -> list[str]:
        """The names of the columns that a fitted encoder reads."""
        return [coding.column for coding in self.codings]

    @property
    def input_type(self) -> TensorType:
        return self._laid_out().row_type if self.takes_codes else TensorType(TABLE)

    def output_type(self, x: TensorType) -> TensorType:
        if x.kind != self.input_type.kind:
            raise ShapeError(f"{self.label} takes a table, so it must be the net's first layer")
        return TensorType(FLOAT, (self.width,))

    def apply(self, x: Any, ctx: Context) -> tuple[Array, Pullback]:
        layout, dtype = self._laid_out(), self.weight.dtype
        codes = layout.unpacked(x) if self.takes_codes else codes_of(self.codings, x, dtype)
        fixed, rows = codes.fixed.astype(dtype, copy=False), len(codes.fixed)
        ramps = fixed.take(layout.ramps, axis=1)
        ramps -= layout.ramp_starts
        ids = fixed[:, layout.embedded].astype(np.int64) + layout.first_rows
        bags = _Bags(layout, codes, dtype)
        blocks = [
            np.clip(ramps, 0, 1, out=ramps),
            fixed.take(layout.one_hot, axis=1) == layout.one_hot_slots,
            fixed.take(layout.plain, axis=1),
            self.weight[ids].reshape(rows, ids.shape[1] * self.dim),
            bags.sums(self.weight).reshape(rows, len(layout.bags) * self.dim),
        ]

        def pullback(g: Array) -> Value:
            if layout.table_rows and not self.frozen:
                vectors = g[:, layout.fixed_width :].astype(dtype, copy=False)
                single, pooled = np.split(vectors, [ids.shape[1] * self.dim], axis=1)
                single, edges = single.reshape(-1, self.dim), ctx.shard_edges(rows)
                by_id = None if edges is None else edges * ids.shape[1]
                found = [
                    row_gradients(single, ids.reshape(-1), None, False, by_id),
                    bags.gradients(pooled.reshape(-1, self.dim), edges),
                ]
                used, gradients = map(np.concatenate, zip(*found, strict=True))
                ctx.accumulate_rows(self, "weight", used, gradients)
            return unread_gradient(x) if self.takes_codes else None

        return np.concatenate(blocks, axis=1, dtype=dtype), pullback

    def _laid_out(self) -> Layout:
        if self._layout is None or self._layout[0] is not self.codings:
            self._layout = self.codings, Layout(self.codings)
        return self._layout[1]

    @internal
    def coder(self) -> TableCoder:
        """The module that gives what this one takes with `takes_codes`."""
        return TableCoder(self.codings, self.weight.dtype.name)

    @internal
    def fit_columns(
        self,
        names: Sequence[str],
        profile: Callable[[Mapping[str, str | None], int], Mapping[str, Profile]],
        seed: int,
    ) -> None:
        """Choose the codings of these columns, and draw the embedding. A fit does this by itself.

        `profile` makes the one pass over the rows. It gets each column's treatment, if it has one,
        and `max_categories`.
        """
        from sparknorm.nn.tables.choice import Options, choose

        for unknown in sorted(self.treatments.keys() - set(names)):
            hint = checks.suggestion(unknown, names)
            raise ConfigError(f"{self.label}: {unknown!r} is not a feature column; {hint}")
        asked = {name: self.treatments.get(name) for name in names}
        asked = {name: treatment for name, treatment in asked.items() if treatment != "drop"}
        if not asked:
            raise ConfigError(f"{self.label}: the table has no feature column")
        options = Options(self.treatments, self.bins, self.min_count)
        codings, self.left_out = choose(profile(asked, self.max_categories), options)
        self.codings = tuple(codings)
        layout = self._laid_out()
        self.table_rows = layout.table_rows
        self.width = layout.fixed_width + layout.vector_count * self.dim
        rng = np.random.default_rng([seed % 2**64, 1])
        self.weight = Gaussian(0, _INITIAL_DEVIATION).draw((self.table_rows, self.dim), rng)
        if self.left_out:
            notes = [f"{name!r} ({reason})" for name, reason in self.left_out.items()]
            listed = ", ".join(notes[:_MOST_NOTED]) + ", ..." * (len(notes) > _MOST_NOTED)
            warnings.warn(f"left out of the model: {listed}", SparknormWarning, stacklevel=2)


class _Bags:
    """The entries of a batch's bags. Bag b of row r is number r * bags + b."""

    def __init__(self, layout: Layout, codes: Codes, dtype: np.dtype[Any]) -> None:
        self._per_row = len(layout.bags)
        self._counts = codes.fixed[:, layout.bags].astype(np.int64).reshape(-1)
        self._offsets = np.concatenate([[0], np.cumsum(self._counts)])
        firsts = np.repeat(np.tile(layout.first_bag_rows, len(codes.fixed)), self._counts)
        self._ids = codes.pairs[:, 0].astype(np.int64) + firsts
        self._weights = codes.pairs[:, 1:].astype(dtype)

    def sums(self, table: Array) -> Array:
        terms = table[self._ids] * self._weights
        if not len(terms):
            return np.zeros((len(self._counts), table.shape[1]), table.dtype)
        return kernels.active().embed(terms, np.arange(len(terms)), self._offsets)

    def gradients(self, g: Array, edges: Array | None) -> tuple[Array, Array]:
        by_entry = np.repeat(g, self._counts, axis=0) * self._weights
        edges = None if edges is None else self._offsets[edges * self._per_row]
        return row_gradients(by_entry, self._ids, None, False, edges)


def encoder_of(net: Module) -> TableEncoder | None:
    """The TableEncoder with which `net` begins, if it has one."""
    found = [layer for layer in net.modules().values() if isinstance(layer, TableEncoder)]
    if not found:
        return None
    graph = trace(net)
    inputs = numbers_in(graph.inputs)
    readers = [op.module for value in inputs for op in graph.readers.get(value, ())]
    if len(inputs) > 1 or len(found) > 1 or len(readers) > 1 or readers[0] is not found[0]:
        raise ConfigError(
            f"{net.label}: a TableEncoder must be the first layer, and the only one that reads the "
            "net's only input"
        )
    return found[0]


def taking_codes(net: Module, takes_codes: bool = True) -> Module:
    """A copy of `net` whose encoder takes the rows of its `coder()`, or again a table."""
    copy = net.clone()
    encoder = encoder_of(copy)
    assert encoder is not None
    encoder.takes_codes = takes_codes
    if not encoder.table_rows:  # With nothing to learn, the next layer can skip its gradient.
        encoder.frozen = takes_codes
    return copy
