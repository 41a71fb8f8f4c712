"""One vector for each row of packed tokens."""

from collections.abc import Sequence

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core.context import Pullback

# Those of sentence-transformers. "weightedmean" weighs token i by i + 1.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def pooled(x: Array, offsets: Array, modes: Sequence[str]) -> tuple[Array, Pullback]:
    """The vectors of `modes` end to end. Every row must have a token."""
    results = [_largest(x, offsets) if m == "max" else _weighted(x, offsets, m) for m in modes]

    def pullback(g: Array) -> Array:
        parts = np.split(np.repeat(g, np.diff(offsets), axis=0), len(modes), axis=1)
        return np.asarray(sum(back(part) for (_, back), part in zip(results, parts, strict=True)))

    return np.concatenate([y for y, _ in results], axis=1), pullback


def places(offsets: Array) -> Array:
    """The place of each token in its row."""
    return np.asarray(np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets)))


def _weighted(x: Array, offsets: Array, mode: str) -> tuple[Array, Pullback]:
    place, count = places(offsets), np.repeat(np.diff(offsets), np.diff(offsets))
    weights = {
        "cls": place == 0,
        "lasttoken": place == count - 1,
        "mean": 1 / count,
        "mean_sqrt_len_tokens": 1 / np.sqrt(count),
        "weightedmean": 2 * (place + 1) / (count * (count + 1)),
    }[mode].astype(x.dtype)[:, None]
    return kernels.active().embed(x * weights, np.arange(len(x)), offsets), lambda g: g * weights


def _largest(x: Array, offsets: Array) -> tuple[Array, Pullback]:
    y = np.maximum.reduceat(x, offsets[:-1])

    def pullback(g: Array) -> Array:
        is_largest = x == np.repeat(y, np.diff(offsets), axis=0)
        ties = np.add.reduceat(is_largest, offsets[:-1], dtype=g.dtype)
        return np.asarray(g * is_largest / np.repeat(ties, np.diff(offsets), axis=0))

    return y, pullback
