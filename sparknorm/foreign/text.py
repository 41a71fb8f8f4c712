"""Running a net of tokens on texts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Value, arrays_in
from sparknorm.core.fields import Converted, child, config, content, transient
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TEXT, Meaning, TensorType
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for, meanings, output_types
from sparknorm.errors import ConfigError, DataError, FormatError, InvalidRowsError, ShapeError
from sparknorm.foreign.base import InferenceOnly, Wrapped, chunks, imported, joined

# The field of a tokenizer's encoding that feeds each input of a net.
TOKEN_INPUTS = {
    "input_ids": "ids",
    "token_type_ids": "type_ids",
    "attention_mask": "attention_mask",
}
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

# Texts are tokenized and grouped this many at a time, and run this many tokens at a time.
_WINDOW = 4096
_TOKENS_PER_RUN = 512


class Tokenized(Wrapped):
    """Takes a text in each row, or a pair of texts, and runs `net` on its tokens.

    Texts with equally many tokens run together, so nothing is padded and no text affects another.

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

    def infer(self, x: Value, ctx: Context) -> Array:
        if isinstance(x, dict) and x.keys() == set(self.input_names):
            x = tuple(x[name] for name in self.input_names)
        texts = [TensorType(TEXT).batch(part) for part in arrays_in(x)]
        kind = self.output_type(tuple(TensorType(TEXT) for _ in texts))
        if len(texts[0]) != len(texts[-1]):
            raise DataError(f"the inputs have {len(texts[0])} and {len(texts[-1])} rows")
        places, results = [], []
        for window in chunks(len(texts[0]), _WINDOW):
            tokens = [self._tokens(*row) for row in zip(*(t[window] for t in texts), strict=True)]
            lengths = np.array([row.shape[1] for row in tokens])
            if not lengths.all():
                empty = window.start + np.flatnonzero(lengths == 0)
                raise InvalidRowsError("holds a text without any token", empty.tolist())
            for length in np.unique(lengths):
                group = np.flatnonzero(lengths == length)
                for part in chunks(len(group), _TOKENS_PER_RUN // length):
                    inputs = np.stack([tokens[row] for row in group[part]], axis=1)
                    results.append(ctx.call(self.net, in_form_for(self.net, inputs))[0])
                    places += (window.start + group[part]).tolist()
        return joined(results, kind)[np.argsort(np.array(places, np.int64))]

    def _tokens(self, text: str, *second: str) -> Array:
        """A row of integers for each input of the net."""
        if self._parsed is None or self._parsed[0] is not self.tokenizer:
            self._parsed = self.tokenizer, parsed_tokenizer(self.tokenizer.tobytes())
        # One at a time, since `encode_batch` would start a thread for every core in each worker.
        encoding = self._parsed[1].encode(self.prefix + text, *second)
        return np.array([getattr(encoding, field) for field in self._token_inputs], np.int64)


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
