"""The inference of a `CodeEncoder` as compiled loops.

They follow it and its `LabelStatistics` operation for operation.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import ShapeError
from sparknorm.hashing import GOLDEN_GAMMA
from sparknorm.kernels.jit.compiler import kernel, read_only
from sparknorm.kernels.jit.draws import mix_word
from sparknorm.kernels.jit.ramps import ramps
from sparknorm.nn.tables.coder import Layout
from sparknorm.nn.tables.groups import Groups
from sparknorm.nn.tables.label_statistics import CODE_UNIT, LabelStatistics

_BLOCK_ROWS = 64


class Widening:
    """From codes without bags to the encoder's output. It follows any write to the weights."""

    def __init__(self, layout: Layout, table: Array, statistics: LabelStatistics | None) -> None:
        self._layout, self._table = layout, table
        self._width = layout.fixed_width + layout.vector_count * table.shape[1]
        self._statistics = None
        is_sound = len(table) == layout.table_rows
        if statistics is not None:
            crosses = [*statistics.crosses, range(layout.code_count)]
            members = np.concatenate(crosses).astype(np.uint64), np.cumsum(list(map(len, crosses)))
            groups = Groups(statistics.keys, statistics.totals)
            found = *groups.index, groups.totals, statistics.prior_rows
            self._statistics = *members, statistics.key_bits, found
            self._width += statistics.width
            is_sound &= members[0].max() < layout.code_count
            is_sound &= groups.totals.shape == (len(groups.keys), 1 + statistics.sums)
        if not is_sound:  # The loops check no index.
            raise ShapeError("the arrays of the TableEncoder do not fit its columns")

    def __call__(self, codes: Array) -> Array:
        layout, codes = self._layout, read_only(np.ascontiguousarray(codes, self._table.dtype))
        y = np.empty((len(codes), self._width), codes.dtype)
        ramps(codes, layout.ramps, layout.ramp_scales, layout.ramp_starts, y)
        one_hot = layout.one_hot, layout.one_hot_slots
        embedded = layout.embedded, layout.first_rows, self._table
        _widen(codes, len(layout.ramps), one_hot, layout.plain, embedded, y)
        if self._statistics is not None:
            _look_up(codes, *self._statistics, layout.fixed_width, y)
        return y


@kernel
def _widen(
    codes: Array,
    first: int,
    one_hot: tuple[Array, Array],
    plain: Array,
    embedded: tuple[Array, Array, Array],
    out: Array,
) -> None:
    """Write the one-hot and the plain values from column `first` on, and last the embeddings."""
    (hot, slots), (places, first_rows, table) = one_hot, embedded
    dim = table.shape[1]
    last = out.shape[1] - len(places) * dim
    for n in range(len(codes)):
        for i in range(len(hot)):
            out[n, first + i] = codes[n, hot[i]] == slots[i]
        for i in range(len(plain)):
            out[n, first + len(hot) + i] = codes[n, plain[i]]
        for i in range(len(places)):
            row = first_rows[i] + np.int64(codes[n, places[i]])
            for j in range(dim):
                out[n, last + i * dim + j] = table[row, j]


@kernel
def _look_up(
    codes: Array,
    members: Array,
    ends: Array,
    bits: int,
    groups: tuple[Array, Array, int, Array, Array],
    first: int,
    out: Array,
) -> None:
    """Write the statistics from column `first` on. A cross has the `members` up to its end.

    Each step is a loop over a block of rows, so that the processor overlaps their cache misses.
    """
    keys, starts, shift, totals, prior_rows = groups
    hashes, width = np.empty((codes.shape[1], _BLOCK_ROWS), np.uint64), totals.shape[1]
    sums, places = np.empty(_BLOCK_ROWS, np.uint64), np.empty(_BLOCK_ROWS, np.uint64)
    wanted, last = sums.view(np.int64), np.uint64(len(keys) - 1)
    for start in range(0, len(codes), _BLOCK_ROWS):
        rows = min(_BLOCK_ROWS, len(codes) - start)
        for code in range(len(hashes)):
            for n in range(rows):
                rounded = np.float32(min(max(codes[start + n, code], -(2.0**32)), 2.0**32))
                hashes[code, n] = np.int64(np.rint(rounded / CODE_UNIT))
            for n in range(rows):
                hashes[code, n] = mix_word(hashes[code, n] + np.uint64(code + 1) * GOLDEN_GAMMA)
        for cross in range(len(ends)):
            for n in range(rows):
                sums[n] = 0
            for member in range(ends[cross - 1] if cross else 0, ends[cross]):
                for n in range(rows):
                    sums[n] += hashes[members[member], n]
            for n in range(rows):
                wanted[n] = np.int64(sums[n] >> np.uint64(64 - bits)) | cross << bits
                places[n] = starts[min(wanted[n] >> shift, len(starts) - 1)]
            for n in range(rows):  # Without a branch, this step finds nearly every key.
                places[n] += np.uint64(keys[places[n]] < wanted[n])
            for n in range(rows):
                while keys[places[n]] < wanted[n]:
                    places[n] += np.uint64(1)
                places[n] = places[n] if keys[places[n]] == wanted[n] else last
            for n in range(rows):
                count, at = max(totals[places[n], 0], 0.0), first + cross * width
                out[start + n, at] = 2 / np.sqrt(count + 1)
                factor = 2 / (count + prior_rows[cross])
                for column in range(1, width):
                    out[start + n, at + column] = totals[places[n], column] * factor
