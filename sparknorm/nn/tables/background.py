"""Made-up rows of codes, in which each column is distributed as it was in the training.

A model stores no rows, but each coding has a histogram of its column. Each column is drawn at
evenly spaced quantiles, and is shuffled on its own, so the rows are a Latin hypercube.
"""

from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import ConfigError
from sparknorm.hashing import derive_keys, mix
from sparknorm.nn.tables.coder import Codes
from sparknorm.nn.tables.codings import Bag, Binned, Categories, Coded, Scaled, key_codes
from sparknorm.nn.tables.encoder import TableEncoder
from sparknorm.nn.tables.module_coding import ModuleCoding

_MOST_ENTRIES = 256


def shuffled(count: int, *seed: int) -> Array:
    """A permutation that is the same with every version of NumPy."""
    return np.argsort(derive_keys(np.arange(count), *seed))


def background(encoder: TableEncoder, rows: int) -> Codes:
    """So many rows, which follow from the encoder alone."""
    coded = list(_columns(encoder, rows))
    fixed = np.concatenate([each.codes for each in coded], axis=1, dtype=encoder.weight.dtype)
    bags = [(codes[:, 0].astype(np.int64), pairs) for codes, pairs in coded if pairs is not None]
    pairs = np.concatenate([np.empty((0, 2)), *(pairs for _, pairs in bags)], dtype=fixed.dtype)
    owners = [np.repeat(np.arange(rows), lengths) for lengths, _ in bags]
    return Codes(fixed, pairs[np.argsort(np.concatenate([np.empty(0), *owners]), kind="stable")])


def _columns(encoder: TableEncoder, rows: int) -> Iterator[Coded]:
    first_output = 0
    for place, coding in enumerate(encoder.codings):
        levels = _levels(rows, place)
        is_null = levels < coding.nulls / max(coding.rows, 1)
        if isinstance(coding, Binned):
            yield _binned(coding, levels, place)
        elif isinstance(coding, Categories):
            slots = _drawn(np.append(coding.counts, coding.nulls), levels)
            yield Coded(coding.codes_of_slots(slots))
        elif isinstance(coding, Bag):
            yield _bag(coding, is_null, place)
        elif isinstance(coding, Scaled):
            scores = _normal(is_null, len(coding.mean), place) * (coding.deviation > 0)
            yield Coded(np.column_stack([scores, *[is_null] * bool(coding.nulls)]))
        elif isinstance(coding, ModuleCoding) and encoder.norm is not None:
            own = slice(first_output, first_output + coding.width)
            first_output = own.stop
            spread = _normal(is_null, coding.width, place) * np.sqrt(encoder.norm.running_var[own])
            outputs = (encoder.norm.running_mean[own] + spread) * ~is_null[:, None]
            yield Coded(np.column_stack([outputs, is_null]))
        else:
            raise ConfigError(f"the model keeps no distribution of column {coding.column!r}")


def _levels(count: int, *seed: int) -> Array:
    """The middles of `count` equal parts of the range from 0 to 1, shuffled."""
    return (shuffled(count, count, *seed) + 0.5) / count


def _normal(is_null: Array, width: int, seed: int) -> Array:
    """Standard normal columns, for numbers of which only the mean and variance are known."""
    count, scores = int((~is_null).sum()), np.zeros((len(is_null), width))
    # Rounded, since the last bits of a logarithm vary with the system.
    sample = np.round([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)], 4)
    for part in range(width):
        scores[~is_null, part] = sample[shuffled(count, seed, part)]
    return scores


def _binned(coding: Binned, levels: Array, seed: int) -> Coded:
    values = np.full((len(levels), len(coding.edge_counts)), np.nan)
    cuts = np.cumsum(coding.edge_counts)[:-1]
    parts = zip(np.split(coding.edges, cuts), np.split(coding.counts, cuts), strict=True)
    for part, (edges, counts) in enumerate(parts):
        is_present = levels > 1 - counts.sum() / coding.rows
        if is_present.any():
            own = _levels(int(is_present.sum()), seed, part)
            values[is_present, part] = _quantiles(edges, counts, own, None if part else coding.mean)
    if coding.new_numbers:  # The last bin has counted these rows, which are the highest.
        highest_first = np.argsort(-values[:, 0], kind="stable")
        counts = np.rint(np.array(coding.new_counts) * len(levels) / coding.rows).astype(np.int64)
        numbers = np.repeat(coding.new_numbers, counts)[: len(levels)]
        values[highest_first[: len(numbers)], 0] = numbers
    return Coded(coding.codes_of_values(values))


def _quantiles(edges: Array, counts: Array, levels: Array, mean: float | None) -> Array:
    """Values from a histogram whose `counts` are of the rows up to each of the `edges`."""
    ends = np.cumsum(counts)
    ranks = levels * ends[-1]
    bins = np.searchsorted(ends, ranks)
    if len(edges) == 1:
        return np.asarray(edges[bins])
    widths = np.diff(edges, prepend=edges[0])
    # A column of few values has an edge for each, and then its edges give its mean.
    if mean is not None and np.cumsum((edges - mean) * counts)[-1] <= 1e-6 * widths[1:].min():
        return np.asarray(edges[bins])
    # Bins are cut to hold equally many rows. Any excess is of one frequent value, at the edge.
    spread = np.maximum(np.minimum(counts, np.median(counts[1:])), 1)
    within = np.minimum((ranks - (ends - counts)[bins]) / spread[bins], 1)
    if len(edges) > 3:
        # The outer bins reach to the extremes, and most of their rows lie near the inner edge.
        within = np.where(bins == 1, 1 - _tail(1 - within, widths[2] / widths[1]), within)
        within = np.where(bins == len(edges) - 1, _tail(within, widths[-2] / widths[-1]), within)
    values = edges[bins] - (1 - within) * widths[bins]
    return np.asarray(np.ceil(values) if (edges == np.rint(edges)).all() else values)


def _tail(levels: Array, slope: float) -> Array:
    """A curve from 0 to 1 that starts with this slope."""
    slope = min(max(slope, 1e-9), 1)
    return np.asarray(levels * slope / (1 - levels * (1 - slope)))


def _drawn(counts: Array, levels: Array) -> Array:
    ends = np.cumsum(counts)
    return np.asarray(np.searchsorted(ends, levels * ends[-1]))


def _bag(coding: Bag, is_null: Array, seed: int) -> Coded:
    """Bags of the usual length, with entries that are drawn by their frequency."""
    usual = min(coding.counts[1:].sum() / max(coding.rows - coding.nulls, 1), _MOST_ENTRIES)
    lengths = (usual + _levels(len(is_null), seed, 0)).astype(np.int64) * ~is_null
    slots = _drawn(np.append(coding.counts[1:], 0), _levels(int(lengths.sum()), seed, 1))
    pairs = np.column_stack([slots, 1 / np.sqrt(np.repeat(lengths, lengths))])
    unseen = key_codes(mix(np.arange(len(is_null), dtype=np.uint64)))
    keys = [unseen * ~is_null] if coding.distinct else []
    return Coded(np.column_stack([lengths, *[is_null] * bool(coding.nulls), *keys]), pairs)
