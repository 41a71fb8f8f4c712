"""Noticing features or targets so far from unit scale that a net will learn poorly from them."""

from collections.abc import Iterator, Sequence

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.core.context import arrays_in
from sparknorm.core.graph import numbers_in
from sparknorm.core.tracing import trace
from sparknorm.optim.data.shard import Shard

_LARGE, _SMALL = 100.0, 1e-3
_SAMPLE_ROWS, _SAMPLE_BYTES = 1024, 4 << 20
_MOST_NAMED = 5


def scale_warnings(
    net: nn.Module,
    criterion: nn.Criterion,
    shard: Shard,
    inputs: Sequence[Sequence[str]],
    label: str,
) -> list[str]:
    """What to tell the user of a sample of these rows. `inputs` has the columns of each input."""
    count = min(len(shard), _SAMPLE_ROWS, _SAMPLE_BYTES // shard.mean_row_bytes + 1)
    if not count:
        return []
    rows, graph, found = shard.take(np.arange(count)), trace(net, shard.types.inputs), []
    features = [
        described
        for value, x, names in zip(numbers_in(graph.inputs), arrays_in(rows.x), inputs, strict=True)
        if any(
            type(op.module) in (nn.Linear, nn.Convolution) for op in graph.readers.get(value, ())
        )
        for described in _far_from_one(x, names)
    ]
    if features:
        listed = ", ".join(features[:_MOST_NAMED]) + ", ..." * (len(features) > _MOST_NAMED)
        found.append(
            f"features are far from unit scale, which hampers learning: {listed}; scale them, or "
            "begin the net with nn.BatchNorm or nn.TableEncoder"
        )
    is_scaled_back = isinstance(graph.operations[-1].module, nn.Scale | nn.Power | nn.MulConstant)
    if isinstance(criterion, nn.MSE | nn.SmoothL1) and not is_scaled_back:
        found += [
            f"the target is far from unit scale, which hampers learning: {described}; scale it, "
            "or leave the module of NNRegressor unset"
            for described in _far_from_one(rows.target, [label])
        ]
    return found


def _far_from_one(values: Array, names: Sequence[str]) -> Iterator[str]:
    """Each column with its root mean square. Of an array, its largest element speaks for all."""
    if values.dtype.kind != "f" or not values.size:
        return
    with np.errstate(over="ignore"):
        sizes = np.sqrt(np.square(values.reshape(len(values), -1), dtype=np.float64).mean(axis=0))
    for name, size in zip(
        names, sizes if len(names) == len(sizes) else [sizes.max()], strict=False
    ):
        if size > _LARGE or 0 < size < _SMALL:
            yield f"{name!r} (about {size:.2g})"
