"""Moving predicted quantiles so that each holds its share of the validation rows."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.nn.tables.tally import Tally
from sparknorm.optim.data.shard import Shard

_BUCKETS = 1 << 14


def calibrated(
    criterion: nn.Quantiles, net: nn.Module, rows: Shard, batch_size: int, collective: Collective
) -> nn.Quantiles:
    """`criterion` with the offsets of split conformal prediction. Rows count alike."""
    predict = net.compile()
    mine = [Tally.of_numbers(np.empty(0), _BUCKETS) for _ in criterion.levels]
    for _, (x, target, weights) in rows.scan(batch_size):
        residuals = target.reshape(-1, 1) - criterion.uncalibrated(predict(x))
        found = (Tally.of_numbers(column, _BUCKETS) for column in residuals[weights > 0].T)
        mine = list(map(Tally.merge, mine, found))
    offsets = []
    for level, tally in zip(criterion.levels, mine, strict=True):
        parts = collective.all_gather(np.frombuffer(tally.pack(), np.uint8))
        offsets.append(_quantile(reduce(Tally.merge, map(_unpacked, parts)), level))
    return replace(criterion, offsets=offsets)


def _unpacked(packed: Array) -> Tally:
    return Tally.unpack(packed.tobytes())


def _quantile(histogram: Tally, level: float) -> float:
    if not histogram.total:
        return 0.0
    # Rounded away from the median, so that a range from few rows errs on the wide side.
    place = round(level * (histogram.total + 1), 6)
    rank = min(max(math.floor(place) if level < 0.5 else math.ceil(place), 1), histogram.total)
    return float(histogram.highest[np.searchsorted(np.cumsum(histogram.counts), rank)])
