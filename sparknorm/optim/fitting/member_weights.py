"""Weighing the members of an ensemble by their losses on the validation rows."""

import math

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core.context import InferenceContext
from sparknorm.core.module import Module
from sparknorm.nn import Criterion
from sparknorm.optim.data.shard import Shard
from sparknorm.optim.step.training_graph import ending_ensemble, training_graph

# A bad member differs more than the others, and some of that cancels their errors. So the weights
# move only so far from equal ones towards the best.
_TRUST = 0.5


def weigh_members(
    net: Module, criterion: Criterion, validation: Shard, batch_size: int, collective: Collective
) -> None:
    """Set the weights of the ensemble that ends the net, if there is one."""
    graph = training_graph(net, validation.types.inputs)
    ensemble = ending_ensemble(graph)
    if ensemble is None or ensemble.frozen:
        return
    members, engine = ensemble.members, kernels.active()
    # For each virtual shard: the loss of each member, that of their plain mean, and the variance
    # of the members' losses within a row.
    totals = np.zeros((len(validation.virtual_sizes), members + 2))
    for shard, (x, target, weights) in validation.scan(batch_size):
        output = graph.apply(x, InferenceContext())[0]
        outputs = [output[member::members] for member in range(members)]
        outputs.append(sum(outputs[1:], start=outputs[0]) / members)
        losses = [criterion.apply(each, target)[0] * weights for each in outputs]
        usual = sum(losses[:members]) / members
        variance = sum(np.square(loss - usual) for loss in losses[:members]) / members
        totals[shard] += engine.sum_rows(np.column_stack([*losses, variance]), None)
    collective.all_reduce(totals.reshape(-1))  # Only a shard's owner adds more than 0.
    *of_members, of_mean, chance = engine.sum_rows(totals, None).tolist()
    ensemble.weights[:] = best_weights(np.array(of_members), of_mean, chance)


def best_weights(losses: Array, loss_of_mean: float, chance: float) -> Array:
    """Weights from 0 that sum to 1, for members with these losses.

    If all members differ from each other alike, a weighted mean has the loss
    sum(w * losses) - gain * (1 - sum(w * w)), and the loss of the plain mean tells the gain.
    `chance` is the variance that the losses would have if no member were better than another.
    """
    count = len(losses)
    usual = math.fsum(losses) / count
    gain = (usual - loss_of_mean) * count / max(count - 1, 1)
    variance = math.fsum(np.square(losses - usual)) / count
    if not (1e-9 * abs(loss_of_mean) < gain < math.inf and chance < variance < math.inf):
        return np.full(count, 1 / count)
    scores = (losses.min() - losses) * _TRUST * (1 - chance / variance) / (2 * gain)
    level = ((np.cumsum(np.sort(scores)[::-1]) - 1) / np.arange(1, count + 1)).max()
    return np.asarray(np.maximum(scores - level, 0))
