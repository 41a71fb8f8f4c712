"""Moving a net's output so that its predictions add up to the labels of the training rows.

Where a few rows hold most of the labels' sum, the steps leave the mean prediction far from the mean
label. That hardly shows in the loss, so the best epoch is no better in this than another.
"""

import numpy as np

from sparknorm import kernels, nn
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core.context import InferenceContext
from sparknorm.hashing import derive_keys
from sparknorm.nn.tables.label_statistics import LabelledContext
from sparknorm.optim.data.shard import Shard

# The name of a last `Scale` whose bias the fit is to set. It loses the name after that fit.
TO_LEVEL = "sparknorm_to_level"
_ROWS_AT_ONCE = 1024


class _AsIfUnseen(InferenceContext, LabelledContext):
    """Inference in which label statistics leave out the row's own label."""


def layer_to_level(net: nn.Module) -> nn.Module | None:
    return next((layer for layer in net.modules().values() if layer.name == TO_LEVEL), None)


def level(net: nn.Module, criterion: nn.Criterion, rows: Shard, collective: Collective) -> None:
    """Move the bias of the layer named `TO_LEVEL`, if the net has one."""
    layer, engine = layer_to_level(net), kernels.active()
    if layer is None:
        return
    if isinstance(criterion, nn.Quantiles):
        criterion = criterion.criterion
    width = len(layer.bias) if isinstance(criterion, nn.CrossEntropy) else 1
    # For each virtual shard: the sums of the labels, of the predictions, and of the weights.
    totals = np.zeros((len(rows.virtual_sizes), 2 * width + 1))
    for shard, (x, target, weights) in rows.scan(_ROWS_AT_ONCE):
        ctx = _AsIfUnseen(row_keys=derive_keys(np.arange(len(weights)), 0))
        ctx.target = target
        output = np.ascontiguousarray(ctx.call(net, x)[0][:, :width])
        terms = np.column_stack([*_compared(criterion, output, target), np.ones(len(weights))])
        totals[shard] += engine.sum_rows(terms * weights[:, None], None)
    collective.all_reduce(totals.reshape(-1))  # Only a shard's owner adds more than 0.
    labels, predictions, weight = np.split(engine.sum_rows(totals, None), [width, 2 * width])
    if isinstance(criterion, nn.MSE):
        layer.bias[:1] += (labels - predictions) / (weight[0] or 1)
    else:
        known = np.flatnonzero((labels > 0) & (predictions > 0))
        layer.bias[known] += engine.log(labels[known] / predictions[known])


def _compared(criterion: nn.Criterion, output: Array, target: Array) -> tuple[Array, Array]:
    """The labels and what is predicted of them. For classes, both have a column for each."""
    labels, probabilities = target.reshape(-1, 1), criterion.probabilities(output)
    if probabilities is None:
        return labels, criterion.estimates(output)
    return labels == np.arange(output.shape[1]), probabilities
