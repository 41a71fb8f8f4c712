"""Running a net of tokens on texts."""

import math
import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import (
    Context,
    InferenceContext,
    Pullback,
    Value,
    arrays_in,
    unread_gradient,
)
from sparknorm.core.fields import Converted, child, config, content, transient
from sparknorm.core.inference import plan_of
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TEXT, Meaning, TensorType, object_array
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for, meanings, output_types
from sparknorm.errors import ConfigError, DataError, FormatError, InvalidRowsError, ShapeError
from sparknorm.foreign.base import InferenceOnly, chunks, imported, joined
from sparknorm.foreign.int8 import Int8Linear
from sparknorm.nn import Sequential, TransformerEncoder
from sparknorm.nn.transformers.pooling import POOLINGS
from sparknorm.plan import Instructions

# The field of a tokenizer's encoding that feeds each input of a net.
TOKEN_INPUTS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
}

# Texts are tokenized and grouped this many at a time, and run this many tokens at a time.
_WINDOW = 4096
_TOKENS_PER_RUN = 512
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Tokenized(Module):
    """Takes a text in each row, or a pair of texts, and runs `net` on its tokens.

    Nothing is padded, so no text affects another. A net that begins with a `TransformerEncoder`
    takes texts of any lengths at once, and can learn. Any other only infers, on groups of texts
    with equally many tokens.

    Args:
        net: It takes ids, or several inputs named input_ids, token_type_ids or attention_mask.
        tokenizer: The content of a tokenizer.json, which also says where to truncate.
        pairs: Take two inputs, "text" and "text_pair".
        prefix: Goes before each first text.
    """

    net: Module = child()
    tokenizer: Converted[Array, bytes | Array] = content()
    pairs: bool = config(checks.flag, default=False)
    prefix: str = config(lambda value: value if value == "" else checks.text(value), default="")
    _parsed: tuple[Array, Any] | None = transient()

    def validate(self) -> None:
        if unknown := set(self.net.input_names or ()) - set(TOKEN_INPUTS):
            raise ConfigError(f"{self.label}: a tokenizer gives no input {min(unknown)!r}")
        if not self._packs:
            for _, layer, _ in self.parameter_slots():
                layer.frozen = True

    @property
    def _packs(self) -> bool:
        first = self.net
        while isinstance(first, Sequential) and len(first):
            first = first[0]
        return isinstance(first, TransformerEncoder)

    @property
    def never_learns(self) -> bool:  # type: ignore[override]
        return not self._packs or all(layer.frozen for _, layer, _ in self.parameter_slots())

    def unfreeze(self) -> Self:
        if any(isinstance(layer, Int8Linear) for layer in self.modules().values()):
            raise ConfigError("an int8 model cannot be trained; load it with precision='float32'")
        return super().unfreeze()

    @property
    def takes_several(self) -> bool:
        return self.pairs

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("text", "text_pair") if self.pairs else ("text",)

    @property
    def input_type(self) -> tuple[TensorType, ...]:
        return (TensorType(TEXT),) * len(self.input_names)

    def output_type(self, x: Value) -> TensorType:
        if [part.kind for part in arrays_in(x)] != [TEXT] * len(self.input_names):
            raise ShapeError(f"{self.label} takes {' and '.join(self.input_names)} as text")
        ids = in_form_for(self.net, (TensorType(INTEGER, (None,)) for _ in self._token_inputs))
        found: TensorType = output_types(trace(self.net, ids), ids)
        return found

    def output_meaning(self, given: Meaning) -> Meaning:
        graph = trace(self.net)
        return meanings(graph)[arrays_in(graph.outputs)[0]]

    @property
    def _token_inputs(self) -> list[str]:
        return [TOKEN_INPUTS[name] for name in self.net.input_names or ["input_ids"]]

    def apply(self, x: Value, ctx: Context) -> tuple[Array, Pullback]:
        if self.never_learns or not ctx.has_backward_pass:
            return self.inference_instructions()[0](x), lambda g: unread_gradient(x)
        y, pullback = ctx.call(self.net, self._lists(self._tokenized(self._texts(x), 0)))

        def to_the_texts(g: Array) -> Value:
            pullback(g)
            return unread_gradient(x)

        return y, to_the_texts

    def inference_instructions(self) -> Instructions:
        plan = plan_of(trace(self.net)) if self._packs else None

        def infer(x: Value) -> Array:
            texts = self._texts(x)
            windows = (self._tokenized(texts[w], w.start) for w in chunks(len(texts), _WINDOW))
            if plan is not None and texts:
                return np.concatenate([plan(self._lists(tokens)) for tokens in windows])
            kind = self.output_type(self.input_type)
            return joined([self._by_length(tokens, kind) for tokens in windows], kind)

        return [infer]

    def _by_length(self, tokens: list[Array], kind: TensorType) -> Array:
        places, results, lengths = [], [], np.array([row.shape[1] for row in tokens])
        for length in np.unique(lengths):
            group = np.flatnonzero(lengths == length)
            for part in chunks(len(group), _TOKENS_PER_RUN // length):
                inputs = in_form_for(self.net, np.stack([tokens[i] for i in group[part]], axis=1))
                results.append(InferenceContext().call(self.net, inputs)[0])
                places += group[part].tolist()
        return joined(results, kind)[np.argsort(places)]

    def _lists(self, tokens: list[Array]) -> Value:
        inputs = range(len(self._token_inputs))
        return in_form_for(self.net, (object_array([row[i] for row in tokens]) for i in inputs))

    def _texts(self, x: Value) -> list[tuple[str, ...]]:
        """The text or the pair of each row."""
        if isinstance(x, dict) and x.keys() == set(self.input_names):
            x = tuple(x[name] for name in self.input_names)
        texts = [TensorType(TEXT).batch(part) for part in arrays_in(x)]
        if len(texts) != len(self.input_names):
            raise ShapeError(f"{self.label} takes {' and '.join(self.input_names)} as text")
        if len(texts[0]) != len(texts[-1]):
            raise DataError(f"the inputs have {len(texts[0])} and {len(texts[-1])} rows")
        return list(zip(*texts, strict=True))

    def _tokenized(self, texts: list[tuple[str, ...]], first_row: int) -> list[Array]:
        """For each text, a row of integers for each input of the net."""
        if self._parsed is None or self._parsed[0] is not self.tokenizer:
            self._parsed = self.tokenizer, parsed_tokenizer(self.tokenizer.tobytes())
        tokenizer, fields = self._parsed[1], self._token_inputs
        broken = [i for i, row in enumerate(texts, first_row) if any(map(_SURROGATE.search, row))]
        if broken:
            raise InvalidRowsError("holds a text with a surrogate, which is not Unicode", broken)
        # One at a time, since `encode_batch` would start a thread for every core in each worker.
        encodings = (tokenizer.encode(self.prefix + text, *second) for text, *second in texts)
        tokens = [np.array([getattr(e, field) for field in fields], np.int64) for e in encodings]
        if empty := [row for row, ids in enumerate(tokens, first_row) if not ids.size]:
            raise InvalidRowsError("holds a text without any token", empty)
        return tokens


def parsed_tokenizer(definition: bytes) -> Any:
    """The `tokenizers.Tokenizer` of a tokenizer.json."""
    tokenizers = imported("tokenizers", "pretrained", "a model of text")
    try:
        return tokenizers.Tokenizer.from_buffer(definition)
    except ValueError as error:
        raise FormatError(f"the tokenizer cannot be read: {error}") from None


class PoolTokens(InferenceOnly):
    """Gives one vector for each row of (tokens, width): that of each of `modes`, end to end.

    The modes are those of sentence-transformers. "weightedmean" weighs token i by i + 1.
    """

    modes: Converted[tuple[str, ...], Sequence[str]] = config(
        checks.sequence(checks.one_of(*POOLINGS))
    )

    def output_type(self, x: TensorType) -> TensorType:
        if len(shape := x.batch_shape) != 3:
            raise ShapeError(f"{self.label} takes rows of shape (tokens, width), not {shape[1:]}")
        return TensorType(FLOAT, (len(self.modes) * shape[2],))

    def infer(self, x: Array, ctx: Context) -> Array:
        return np.concatenate([_pooled(x, mode) for mode in self.modes], axis=1, dtype=x.dtype)


def _pooled(x: Array, mode: str) -> Array:
    if mode in ("cls", "lasttoken"):
        return x[:, 0 if mode == "cls" else -1]
    if mode == "max":
        return np.asarray(x.max(axis=1))
    count = x.shape[1]
    if mode == "weightedmean":
        x = x * (np.arange(1, count + 1) * 2 / (count + 1))[:, None]
    # NumPy adds along an axis that is not the last in its plain order, whatever the batch.
    total = np.ascontiguousarray(x).sum(axis=1, dtype=np.float64)
    return np.asarray(total / (math.sqrt(count) if mode == "mean_sqrt_len_tokens" else count))
