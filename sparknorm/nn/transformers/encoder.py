"""The encoder of the BERT family: from the ids of a text's tokens to one vector."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import (
    Context,
    InferenceContext,
    Pullback,
    Runnable,
    Value,
    arrays_in,
    no_pullback,
    unread_gradient,
)
from sparknorm.core.fields import Converted, child, children, config, parameter
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TensorType, as_integers
from sparknorm.errors import ConfigError, DataError, InvalidRowsError, ShapeError
from sparknorm.kernels import transformer
from sparknorm.kernels.operands import PackedWeights
from sparknorm.kernels.threads import thread_count
from sparknorm.nn.layers.embedding import Embedding
from sparknorm.nn.layers.linear import Linear
from sparknorm.nn.norms.row_norms import LayerNorm
from sparknorm.nn.transformers.blocks import EncoderBlock, Packing, dropped, is_fused
from sparknorm.nn.transformers.pooling import POOLINGS, places, pooled
from sparknorm.plan import Instructions

# Inference takes about this many tokens at a time for each thread, which stay in its cache.
_TOKENS_PER_RUN = 256
# Up to here one product costs less than copying the weights into panels.
_FEW_TOKENS = 64
# MPNet's distances at which a new bucket begins. Keys after the query have buckets of their own.
_BUCKET_STARTS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)
BUCKETS = 2 * (len(_BUCKET_STARTS) + 1)


class TransformerEncoder(Module):
    """Takes a list of token ids in each row, of any length, and gives one vector for it.

    The vectors of each token, its position and its type are added and normalized, pass through
    the blocks, and are pooled. The tokens of a batch are packed, so nothing is padded.

    Args:
        tokens: A vector for each id.
        positions: A vector for each position. No row may be longer.
        layers: The blocks.
        types: A vector for each type of token, which is 0 unless `takes_types`.
        takes_types: Take two inputs, "input_ids" and "token_type_ids".
        pooling: Some of "mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean" and
            "lasttoken", whose results are joined.
        padding_id: As in RoBERTa and MPNet, positions count from just after this number, and a
            token with this id has that position and is not counted.
        relative_bias: MPNet's (32, heads) table of what attention adds to a score, by distance.
        dropout: In training, the rate for the input of the first block.
    """

    tokens: Embedding = child()
    positions: Embedding = child()
    layers: Converted[tuple[EncoderBlock, ...], Sequence[EncoderBlock]] = children()
    types: Embedding | None = child(default=None)
    takes_types: bool = config(checks.flag, default=False)
    pooling: Converted[tuple[str, ...], Sequence[str]] = config(
        checks.sequence(checks.one_of(*POOLINGS)), default=("mean",)
    )
    padding_id: int | None = config(checks.optional(checks.integer(0)), default=None)
    relative_bias: Array | None = parameter(default=None)
    dropout: float = config(checks.number(0, 1, below=True), default=0.0)
    norm: LayerNorm = child(init=False)

    def __post_init__(self) -> None:
        self.validate()
        self.norm = LayerNorm(self.tokens.dim, self.layers[0].eps)

    def validate(self) -> None:
        if not self.layers or not all(isinstance(block, EncoderBlock) for block in self.layers):
            raise ConfigError(f"{self.label}: its layers must be one EncoderBlock or more")
        if not all(isinstance(t, Embedding) and t.num_embeddings for t in self._tables):
            raise ConfigError(f"{self.label}: tokens, positions and types must be sized Embeddings")
        if len({t.dim for t in self._tables} | {block.width for block in self.layers}) > 1:
            raise ConfigError(f"{self.label}: its embeddings and blocks must have one width")
        if not self.pooling or (self.takes_types and self.types is None):
            raise ConfigError(f"{self.label} needs a pooling, and `types` if it takes types")
        members = [part for block in self.layers for part in block.modules().values()]
        # The gradients of two uses would be added on each worker, which shows in the bits.
        if len({id(part) for part in (*members, *self._tables)}) < len(members) + len(self._tables):
            raise ConfigError(f"{self.label}: its blocks and embeddings cannot share layers")
        bias = self.relative_bias
        if bias is not None and any(bias.shape != (BUCKETS, b.heads) for b in self.layers):
            raise ShapeError(f"{self.label}: relative_bias must be ({BUCKETS}, heads)")

    @property
    def _tables(self) -> list[Embedding]:
        return [self.tokens, self.positions, *([] if self.types is None else [self.types])]

    @property
    def takes_several(self) -> bool:
        return self.takes_types

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("input_ids", "token_type_ids") if self.takes_types else ("input_ids",)

    @property
    def input_type(self) -> tuple[TensorType, ...]:
        return (TensorType(INTEGER, (None,)),) * len(self.input_names)

    def output_type(self, x: Value) -> TensorType:
        lists = [part.kind in (INTEGER, FLOAT) and len(part.shape) == 1 for part in arrays_in(x)]
        if lists != [True] * len(self.input_names):
            raise ShapeError(f"{self.label} takes a list of {' and of '.join(self.input_names)}")
        return TensorType(FLOAT, (len(self.pooling) * self.tokens.dim,))

    def apply(self, x: Value, ctx: Context) -> tuple[Array, Pullback]:
        if not ctx.has_backward_pass or all(layer.frozen for layer in self.modules().values()):
            return self._infer(x, _Prepared()), lambda g: unread_gradient(x)
        y, pullback = self._encode(*self._packed(x), ctx)

        def to_the_ids(g: Array) -> Value:
            pullback(g)
            return unread_gradient(x)

        return y, to_the_ids

    def inference_instructions(self) -> Instructions:
        ctx = _Prepared()
        return [lambda x: self._infer(x, ctx)]

    def _infer(self, x: Value, ctx: Context) -> Array:
        ids, offsets = self._packed(x)
        runs = [
            self._encode(ids[:, offsets[a] : offsets[b]], offsets[a : b + 1] - offsets[a], ctx)[0]
            for a, b in _runs(offsets)
        ]
        return np.concatenate(runs)

    def _packed(self, x: Value) -> tuple[Array, Array]:
        """The ids of all tokens in each of `_tables`, and the offset at which each row begins."""
        parts = [x[name] for name in self.input_names] if isinstance(x, dict) else arrays_in(x)
        lengths = [len(row) for row in parts[0]]
        if any([len(row) for row in part] != lengths for part in parts[1:]):
            raise DataError(f"{self.label}: a row has more or fewer types than ids")
        if 0 in lengths:
            empty = [row for row, length in enumerate(lengths) if not length]
            raise InvalidRowsError("holds a text without any token", empty)
        offsets = np.cumsum([0, *lengths])
        ids = np.zeros((3, offsets[-1]), np.int64)
        for row, part in zip(ids[::2], parts if lengths else (), strict=False):
            row[:] = as_integers(np.concatenate(list(part)))
        ids[1] = places(offsets)
        if self.padding_id is not None:
            counts = ids[0] != self.padding_id
            before = np.cumsum([0, *counts])
            ids[1] = (before[1:] - np.repeat(before[offsets[:-1]], lengths)) * counts
            ids[1] += self.padding_id
        if ids[1].max(initial=0) >= self.positions.num_embeddings:
            raise DataError(f"{self.label} has too few positions for {max(lengths)} tokens")
        return ids[: len(self._tables)], offsets

    def _encode(self, ids: Array, offsets: Array, ctx: Context) -> tuple[Array, Pullback]:
        within, packing = ctx.over_tokens(offsets), Packing(offsets)
        if self.relative_bias is not None:
            buckets = _buckets(int(np.diff(offsets).max(initial=1)) - 1)
            packing.bias = self.relative_bias[buckets].T
        found = [within.call(table, row) for table, row in zip(self._tables, ids, strict=True)]
        x, through_norm = within.call(self.norm, sum((y for y, _ in found[1:]), found[0][0]))
        x, through_dropout = dropped(self, self.dropout, x, within)
        pullbacks = [through_norm, through_dropout]
        first_only = self.pooling == ("cls",) and not ctx.has_backward_pass
        for block in self.layers:
            packing.first_only = first_only and block is self.layers[-1]
            x, backward = block.on_tokens(x, packing, within)
            if ctx.has_backward_pass:
                pullbacks.append(backward)
        if first_only:
            return x, no_pullback
        y, through_pooling = pooled(x, offsets, self.pooling)

        def pullback(g: Array) -> None:
            if packing.bias is not None:
                packing.bias_gradient = np.zeros((len(y), *packing.bias.shape))
            for backward in reversed([*pullbacks, through_pooling]):
                g = backward(g)
            for _, through_table in found:
                through_table(g)
            if packing.bias_gradient is not None:
                by_bucket = np.zeros((BUCKETS, len(y), packing.bias_gradient.shape[1]))
                np.add.at(by_bucket, buckets, packing.bias_gradient.transpose(2, 0, 1))
                ctx.accumulate_sum(self, "relative_bias", by_bucket.swapaxes(0, 1))

        return y, pullback


def _buckets(reach: int) -> Array:
    """The bucket of each distance from a key to its query, from -reach to reach."""
    distances = np.arange(-reach, reach + 1)
    by_size = np.searchsorted(_BUCKET_STARTS, np.abs(distances), side="right")
    return np.asarray(by_size + (distances < 0) * (BUCKETS // 2))


def _runs(offsets: Array) -> Iterator[tuple[int, int]]:
    """The first row and the end of each run. An empty batch has one run too."""
    run_of_row = offsets[:-1] // (_TOKENS_PER_RUN * thread_count())
    return pairwise([0, *(np.flatnonzero(np.diff(run_of_row)) + 1).tolist(), len(run_of_row)])


class _Prepared(InferenceContext):
    """Keeps each layer's weights in panels, from its first large product or its second one."""

    def __init__(self) -> None:
        super().__init__()
        self._panels: dict[int, PackedWeights] = {}
        self._used: set[int] = set()

    def call(self, module: Runnable, x: Value) -> tuple[Value, Pullback]:
        if type(module) is not Linear or not len(x) or not is_fused(module, x, self):
            return super().call(module, x)
        assert module.bias is not None
        engine = kernels.active()
        if id(module) not in self._panels:
            if len(x) <= _FEW_TOKENS and id(module) not in self._used:
                self._used.add(id(module))
                # The transposed product has the same bits, and reads the weights where they lie.
                y = engine.linear(module.weight, engine.pack_weights(x)).T
                return np.add(y, module.bias, order="C"), no_pullback
            self._panels[id(module)] = engine.pack_weights(module.weight)
        return transformer.linear(x, self._panels[id(module)], module.bias), no_pullback
