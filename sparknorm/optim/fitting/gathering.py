"""Fetching the rows of the coming batches from a worker's shard."""

from collections.abc import Iterable, Iterator

import numpy as np

from sparknorm.optim.data.order import Batch
from sparknorm.optim.data.shard import Shard
from sparknorm.optim.step.graph_step import StepInput

# Fetching a small batch costs more in calls than in bytes, so several are fetched at once.
_BYTES_AT_ONCE = 1 << 19
_MOST_BATCHES = 64


def gathered(batches: Iterable[Batch], shard: Shard) -> Iterator[StepInput]:
    waiting: list[Batch] = []
    rows, enough = 0, _BYTES_AT_ONCE // shard.mean_row_bytes
    for batch in batches:
        waiting.append(batch)
        rows += len(batch.rows)
        if rows >= enough or len(waiting) == _MOST_BATCHES:
            yield from _together(waiting, shard)
            waiting, rows = [], 0
    if waiting:
        yield from _together(waiting, shard)


def _together(batches: list[Batch], shard: Shard) -> list[StepInput]:
    rows, inputs, end = shard.take(np.concatenate([batch.rows for batch in batches])), [], 0
    for batch in batches:
        part = rows.select(slice(end, end := end + len(batch.rows)))
        inputs.append(StepInput(*part, batch.keys, batch.edges))
    return inputs
