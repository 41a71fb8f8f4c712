"""The layer that takes a table as it is."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise, starmap
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks, tree
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import (
    Field,
    Kind,
    child,
    children,
    config,
    parameter,
    transient,
)
from sparknorm.core.graph import numbers_in
from sparknorm.core.initializers import Gaussian
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TABLE, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError, ShapeError, SparknormWarning
from sparknorm.internal import internal
from sparknorm.nn.layers.embedding import row_gradients
from sparknorm.nn.norms.batch_norm import BatchNorm
from sparknorm.nn.tables.coder import Codes, Layout, TableCoder, codes_of
from sparknorm.nn.tables.codings import Coding
from sparknorm.nn.tables.label_statistics import (
    MOST_SUMS,
    LabelStatistics,
    crosses_of,
    uniform_draws,
)
from sparknorm.nn.tables.module_coding import MODULE, ModuleCoding
from sparknorm.plan import Instructions

if TYPE_CHECKING:
    from sparknorm.nn.tables.profile import Profile

TREATMENTS = ("number", "scaled", "category", "text", "time", "drop")

# A slot travels as a float32, which holds whole numbers up to 2 ** 24.
_MOST_SLOTS = 1 << 23
_INITIAL_DEVIATION = 0.01
_ROWS_TO_SHOW_HALF = 10
_MOST_NOTED = 20
_ENTRIES_AT_ONCE = 1 << 16


def _treatment(value: object) -> object:
    if not isinstance(value, Module) and value not in TREATMENTS:
        raise checks.ExpectedError(f"one of {', '.join(map(repr, TREATMENTS))}, or a module")
    return value


_ASKED = checks.mapping(_treatment)


def _known_after_the_fit() -> Any:
    """A size that no shape tells. Until it is set, the layers after this one wait for theirs."""
    check = checks.optional(checks.integer(1))
    return Field(Kind.CONFIG, None, check, init=False, measure=lambda module, x: None)


class EnsembleNeeds(NamedTuple):
    """What the encoder of an ensemble must know: its `views`, and how to average the label."""

    views: tuple[int, ...]
    label_width: int
    of_classes: bool


class CodeEncoder(Module):
    """The part of a `TableEncoder` that learns: it widens a row of codes into a vector.

    A fit codes each row once, and trains this layer in the encoder's place.
    """

    row_parameters = ("weight",)

    treatments: Mapping[str, str] = config(
        checks.mapping(checks.one_of(*TREATMENTS, MODULE)), default={}
    )
    bins: int | None = config(checks.optional(checks.integer(1)), default=None, kw_only=True)
    dim: int = config(checks.integer(1), default=16, kw_only=True)
    min_count: int | None = config(checks.optional(checks.integer(1)), default=None, kw_only=True)
    max_categories: int = config(checks.integer(2), default=1 << 18, kw_only=True)
    width: int | None = _known_after_the_fit()
    left_out: Mapping[str, str] = config(checks.mapping(checks.text), default={}, init=False)
    table_rows: int = config(checks.integer(0), default=0, init=False)
    codings: tuple[Coding, ...] = children(init=False)
    weight: Array = parameter(lambda m: (m.table_rows, m.dim), initial=0)
    # Brings the outputs of columns' modules to unit scale, whatever their own.
    norm: BatchNorm | None = child(default=None, init=False)
    # For an ensemble: how many bins of a number each member sees.
    views: tuple[int, ...] = config(
        checks.sequence(checks.integer(0)), default=(), init=False, omit_default=True
    )
    statistics: LabelStatistics | None = child(default=None, init=False)
    _layout: tuple[object, Layout] | None = transient()

    def validate(self) -> None:
        if self.max_categories > _MOST_SLOTS:
            raise ConfigError(f"{self.label}: max_categories must be at most {_MOST_SLOTS:,}")

    @property
    def input_type(self) -> TensorType:
        return self._laid_out().row_type

    def output_type(self, x: TensorType) -> TensorType:
        if x.kind != self.input_type.kind:
            raise ShapeError(f"{self.label} takes a table, so it must be the net's first layer")
        return TensorType(FLOAT, (self.width,))

    def _codes(self, x: Value) -> Codes:
        return self._laid_out().unpacked(x)

    def _input_gradient(self, x: Value) -> Value:
        return unread_gradient(x)

    def apply(self, x: Value, ctx: Context) -> tuple[Array, Pullback]:
        layout, dtype = self._laid_out(), self.weight.dtype
        codes = self._codes(x)
        fixed, rows = codes.fixed.astype(dtype, copy=False), len(codes.fixed)
        ids = fixed[:, layout.embedded].astype(np.int64) + layout.first_rows
        bags = _Bags(layout, codes, dtype)
        plain = fixed.take(layout.plain, axis=1)
        if self.norm is not None:
            normalized = ctx.call(self.norm, plain.take(layout.module_outputs, axis=1))[0]
            plain[:, layout.module_outputs] = normalized * layout.module_scales
        embedded = self.weight[ids]
        shown = self._shown(ids, ctx) if self.views and ctx.is_training(self) else None
        if shown is not None:
            embedded *= shown
        blocks = [
            fixed.take(layout.one_hot, axis=1) == layout.one_hot_slots,
            plain,
            fixed[:, :0] if self.statistics is None else ctx.call(self.statistics, fixed)[0],
            embedded.reshape(rows, ids.shape[1] * self.dim),
            bags.sums(self.weight).reshape(rows, len(layout.bags) * self.dim),
        ]

        def pullback(g: Array) -> Value:
            if layout.table_rows and not self.frozen:
                vectors = g[:, g.shape[1] - layout.vector_count * self.dim :].astype(
                    dtype, copy=False
                )
                single, pooled = np.split(vectors, [ids.shape[1] * self.dim], axis=1)
                if shown is not None:
                    single = single.reshape(embedded.shape) * shown
                single, edges = single.reshape(-1, self.dim), ctx.shard_edges(rows)
                by_id = None if edges is None else edges * ids.shape[1]
                found = [
                    row_gradients(single, ids.reshape(-1), None, False, by_id),
                    bags.gradients(pooled.reshape(-1, self.dim), edges),
                ]
                used, gradients = map(np.concatenate, zip(*found, strict=True))
                ctx.accumulate_rows(self, "weight", used, gradients)
            return self._input_gradient(x)

        y = np.empty((rows, self.width or 0), dtype)
        kernels.active().ramps(fixed, layout.ramps, layout.ramp_scales, layout.ramp_starts, y)
        np.concatenate(blocks, axis=1, out=y[:, len(layout.ramps) :])
        return y, pullback

    def inference_instructions(self) -> Instructions:
        (plain,), layout = super().inference_instructions(), self._laid_out()
        # Reading a bag or running a column's module takes far longer than widening.
        if len(layout.bags) or self.norm is not None:
            return [plain]

        @cache
        def compiled() -> Callable[[Array], Array]:
            from sparknorm.nn.tables.widening import Widening

            return Widening(layout, self.weight, self.statistics)

        def run(x: Value) -> Value:
            return (
                compiled()(self._codes(x).fixed) if kernels.active().name == "numba" else plain(x)
            )

        return [run]

    def _shown(self, ids: Array, ctx: Context) -> Array | None:
        """Dropout of whole embeddings. A rare category's, which would learn noise, drops most."""
        if not ids.shape[1]:
            return None
        draws, counts = uniform_draws(ctx, *ids.shape), self._laid_out().slot_counts[ids]
        return np.asarray(draws * (counts + _ROWS_TO_SHOW_HALF) < counts)[:, :, None]

    @internal
    def fixed_codes(self, x: Value) -> Array:
        """The input of `statistics` for these rows."""
        return self._codes(x).fixed

    @internal
    def has_appended_slot(self, fixed: Array) -> Array:
        """Whether each row of `fixed_codes` has a value that an update gave its slot."""
        layout = self._laid_out()
        return np.asarray((fixed >= layout.slot_ends - layout.appended).any(axis=1))

    @property
    @internal
    def view_widths(self) -> tuple[int, ...]:
        """The output begins with so many values for each of the `views`."""
        return self._laid_out().view_widths if self.views else ()

    def _laid_out(self) -> Layout:
        if self._layout is None or self._layout[0] is not self.codings:
            self._layout = self.codings, Layout(self.codings, self.views)
        return self._layout[1]


class TableEncoder(CodeEncoder):
    """Turns the raw columns of a table into a vector for each row. It must be a net's first layer.

    A fit chooses each column's treatment from its type and its values, and keeps it in the module.
    The net then takes a pandas DataFrame, a pyarrow Table or a dict of columns, and finds its
    columns by name. Give the next layer None as its input size.

    Args:
        treatments: Overrules the choice for some columns, by name: "number" (piecewise linear in
            quantile bins), "scaled" (a z-score), "category", "text" (a bag of words, or of runs
            of characters where no spaces mark them), "time" or "drop". A module, such as a
            pretrained embedder, reads its column itself. It is saved with the encoder, and is not
            trained.
        bins: How many each number gets. By default up to 48, and fewer in a short or wide table.
        dim: The width of the embedding of a text, a list, a sparse Vector, or a column of more
            than 64 categories.
        min_count: Rarer categories share one slot with the unseen ones. By default 5, or 2 in a
            table of under 2,000 rows.
        max_categories: A column with more different values or words is hashed into at most this
            many buckets.
    """

    def __init__(
        self,
        treatments: Mapping[str, str | Module] | None = None,
        *,
        bins: int | None = None,
        dim: int = 16,
        min_count: int | None = None,
        max_categories: int = 1 << 18,
        name: str | None = None,
    ) -> None:
        asked = checks.checked("TableEncoder", "treatments", _ASKED, treatments or {})
        modules = {column: how for column, how in asked.items() if isinstance(how, Module)}
        super().__init__(
            asked | dict.fromkeys(modules, MODULE),
            bins=bins,
            dim=dim,
            min_count=min_count,
            max_categories=max_categories,
            name=name,
        )
        self.codings = tuple(starmap(ModuleCoding.of, sorted(modules.items())))

    @property
    def is_fitted(self) -> bool:
        return self.width is not None

    @property
    def columns(self) -> list[str]:
        """The names of the columns that a fitted encoder reads."""
        return [coding.column for coding in self.codings]

    @property
    def input_type(self) -> TensorType:
        return TensorType(TABLE, columns=tuple(self.columns))

    def _codes(self, x: Value) -> Codes:
        return codes_of(self.codings, x, self.weight.dtype)

    def _input_gradient(self, x: Value) -> Value:
        return None

    @internal
    def split(self) -> tuple[TableCoder, CodeEncoder]:
        """The part that learns nothing, and the part that takes its codes."""
        learner = tree.recast(self, CodeEncoder)
        learner.codings = tuple(
            coding.without_module() if isinstance(coding, ModuleCoding) else coding
            for coding in self.codings
        )
        # With nothing to learn here, the next layer can skip the gradient of its input.
        learner.frozen = self.frozen or not self.table_rows
        return TableCoder(self.codings, self.weight.dtype.name), learner

    @internal
    def joined(self, learner: CodeEncoder) -> TableEncoder:
        """This encoder with what the second part of its `split` has learned."""
        whole = tree.recast(learner, TableEncoder)
        whole.codings, whole.frozen = self.codings, self.frozen
        for coding in whole.codings:
            coding.training() if learner.is_training else coding.evaluate()
        return whole

    @internal
    def treatments_of(self, names: Sequence[str]) -> dict[str, str | None]:
        """The columns to profile among these features, each with its treatment if it has one.

        They are sorted, so that the order of a table's columns does not change the model.
        """
        found: dict[str, str | None] = dict.fromkeys(sorted(names))
        for column, treatment in self.treatments.items():
            alike = [name for name in names if name.lower() == column.lower()]
            if column not in found and len(alike) != 1:
                hint = checks.suggestion(column, names)
                raise ConfigError(f"{self.label}: {column!r} is not a feature column; {hint}")
            found[column if column in found else alike[0]] = treatment
        used = {name: treatment for name, treatment in found.items() if treatment != "drop"}
        if not used:
            raise ConfigError(f"{self.label}: the table has no feature column")
        return used

    @internal
    def choose_codings(
        self,
        treatments: Mapping[str, str | None],
        profiles: Mapping[str, Profile],
        seed: int,
        ensemble: EnsembleNeeds | None = None,
    ) -> None:
        """Fit the encoder to the profiles of the columns that `treatments_of` gave."""
        from sparknorm.nn.tables.choice import Options, choose

        modules = {c.column.lower(): c for c in self.codings if isinstance(c, ModuleCoding)}
        asked = {name: treatment for name, treatment in treatments.items() if treatment}
        options = Options(asked, self.bins, self.min_count, for_ensemble=ensemble is not None)
        codings, left_out = choose(profiles, options, modules)
        if ensemble is not None:
            # The finest view has all bins, however many the user asked for.
            self.views = (*ensemble.views[:-1], max(ensemble.views[-1], self.bins or 0))
            sums = min(ensemble.label_width, MOST_SUMS)
            layout = Layout(codings)
            crosses = crosses_of(layout.key_sizes, sums)
            self.statistics = LabelStatistics(crosses, sums, ensemble.of_classes, layout.time_keys)
        self.set_codings(codings, left_out, seed)

    @internal
    def set_codings(
        self, codings: Sequence[Coding], left_out: Mapping[str, str], seed: int
    ) -> None:
        """Take these codings, and draw the embedding for them."""
        self.codings, self.left_out = tuple(codings), left_out
        layout = self._laid_out()
        self.table_rows = layout.table_rows
        counted = 0 if self.statistics is None else self.statistics.width
        self.width = layout.fixed_width + counted + layout.vector_count * self.dim
        rng = np.random.default_rng([seed % 2**64, 1])
        self.weight = Gaussian(0, _INITIAL_DEVIATION).draw((self.table_rows, self.dim), rng)
        if len(layout.module_outputs):
            self.norm = BatchNorm(len(layout.module_outputs), eps=1e-12, affine=False)
        if left_out:
            notes = [f"{name!r} ({reason})" for name, reason in left_out.items()]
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
        sums = np.zeros((len(self._counts), table.shape[1]), table.dtype)
        # A run of bags at a time, since each entry becomes a whole row of the table.
        firsts = np.unique(
            np.searchsorted(self._offsets, np.arange(0, len(self._ids), _ENTRIES_AT_ONCE))
        )
        for first, end in pairwise([*firsts, len(sums)]):
            offsets = self._offsets[first : end + 1]
            entries = slice(offsets[0], offsets[-1])
            terms = table[self._ids[entries]] * self._weights[entries]
            if len(terms):
                sums[first:end] = kernels.active().embed(
                    terms, np.arange(len(terms)), offsets - offsets[0]
                )
        return sums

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
    readers = [op.module for op in graph.readers.get(numbers_in(graph.inputs)[0], ())]
    if len(found) > 1 or table_columns(net) is None or readers[0] is not found[0]:
        raise ConfigError(
            f"{net.label}: a TableEncoder must be the first layer, and the only one that reads the "
            "net's only input"
        )
    return found[0]
