"""Which rows make up each batch: a function of the data, the seed and the epoch alone.

Rows are numbered in the order of a hash of their content, and an epoch visits the numbers in a
keyed permutation. The top bits of the hash name a virtual shard, which lives on one worker, so
the sizes of the shards are all that workers need to tell each other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.errors import TrainingError
from sparknorm.hashing import derive_keys
from sparknorm.optim.data.virtual_shards import owned_shards

_POSITIONS_AT_ONCE = 1 << 14
_SHUFFLE, _DROPOUT = 0, 1


def permuted(positions: Array, count: int, key: Array) -> Array:
    """A keyed bijection of range(count) that needs no table: a Feistel network, cycle-walked."""
    bits, engine = max((count - 1).bit_length(), 6), kernels.active()
    round_keys = np.array([[engine.derive_keys(key, i, j)[0] for j in (0, 1)] for i in range(3)])
    values = engine.feistel(positions.astype(np.uint64), bits, round_keys)
    outside = np.flatnonzero(values >= count)
    while len(outside):
        values[outside] = walked = engine.feistel(values[outside], bits, round_keys)
        outside = outside[walked >= count]
    return values.astype(np.int64)


def batch_count(rows: int, batch_size: int, short_rest: bool) -> int:
    """The batches of an epoch.

    A rest of at most half a batch joins the batch before it, because a few rows would give batch
    norm wild statistics and take a full step. With `short_rest` it stays a batch of its own.
    """
    full, rest = divmod(rows, batch_size)
    return full + (rest > (0 if short_rest or not full else batch_size // 2))


class Batch(NamedTuple):
    """One worker's part of a batch, virtual shard after virtual shard.

    `rows` are places in its store, `keys` seed their dropout masks, and `edges` has the index at
    which each of its shards begins, and then the number of rows.
    """

    rows: Array
    keys: Array
    edges: Array


class RowOrder:
    """One worker's view of the global numbering. Its own rows are stored in hash order."""

    def __init__(
        self, shard_sizes: Array, collective: Collective, batch_size: int, short_rest: bool = False
    ) -> None:
        owned = owned_shards(collective.rank, collective.size, len(shard_sizes))
        by_shard = shard_sizes.copy()
        if by_shard[owned.start : owned.stop].sum() != by_shard.sum():
            raise TrainingError("a worker was given rows that belong to another")
        collective.all_reduce(by_shard)
        self.rows = int(by_shard.sum())
        # The number of the first row of each shard that this worker owns, and of the next.
        self._firsts = np.cumsum([0, *by_shard])[owned.start : owned.stop + 1]
        self._batch_size = batch_size
        self.batch_count = batch_count(self.rows, batch_size, short_rest)

    def rows_before(self, batch: int) -> int:
        """How many rows an epoch has visited once so many batches are done."""
        return batch * self._batch_size if batch < self.batch_count else self.rows

    def batches(self, seed: int, epoch: int, skip: int = 0) -> Iterator[Batch]:
        """This worker's part of each global batch after the first `skip`."""
        key, shards = derive_keys(np.zeros(1), _SHUFFLE, seed, epoch), len(self._firsts) - 1
        at_once = max(_POSITIONS_AT_ONCE // self._batch_size, 1)
        for first in range(skip, self.batch_count, at_once):
            count = min(at_once, self.batch_count - first)
            positions = np.arange(self.rows_before(first), self.rows_before(first + count))
            numbers = permuted(positions, self.rows, key)
            mine = np.flatnonzero((numbers >= self._firsts[0]) & (numbers < self._firsts[-1]))
            numbers = numbers[mine]
            groups = np.minimum(mine // self._batch_size, count - 1) * shards
            groups += np.searchsorted(self._firsts, numbers, side="right") - 1
            # NumPy sorts short integers in linear time.
            small = groups.astype(np.min_scalar_type(count * shards))
            numbers = numbers[np.argsort(small, kind="stable")]
            rows = numbers - self._firsts[0]
            keys = kernels.active().derive_keys(numbers, _DROPOUT, seed, epoch)
            starts = np.concatenate([[0], np.cumsum(np.bincount(groups, minlength=count * shards))])
            for batch in range(count):
                edges = starts[batch * shards : (batch + 1) * shards + 1]
                part = slice(edges[0], edges[-1])
                yield Batch(rows[part], keys[part], edges - edges[0])
