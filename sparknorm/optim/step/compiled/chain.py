"""Finding the runs of layers that compile, and standing in for each as one operation."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from sparknorm import kernels, nn
from sparknorm.core.context import Context, Pullback, Value
from sparknorm.core.fields import transient
from sparknorm.core.graph import Operation, OperationGraph
from sparknorm.core.layer import Layer
from sparknorm.optim.step.buffers import FlatBuffers
from sparknorm.optim.step.training_graph import BatchNormReLU, layer_uses

if TYPE_CHECKING:
    from sparknorm.optim.step.compiled.passes import Passes

# Subclasses are left out, as they may have other maths.
_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.Dropout)


class Chain(nn.Sequential):
    """Runs its layers from fixed buffers where the input is a matrix, and else one by one."""

    buffers: FlatBuffers = transient()
    _passes: "Passes | None" = transient()

    def apply(self, x: Value, ctx: Context) -> tuple[Value, Pullback]:
        passes = self.passes_for(x, ctx)
        return super().apply(x, ctx) if passes is None else passes.apply(x, ctx)

    def passes_for(self, x: Value, ctx: Context) -> "Passes | None":
        """The compiled passes for this batch, or None where the plain path must run."""
        is_matrix = isinstance(x, np.ndarray) and x.ndim == 2
        if (
            not is_matrix
            or x.dtype != self.buffers.weights.dtype
            or kernels.active().name != "numba"
        ):
            return None
        if self._passes is None or not self._passes.accept(x, ctx):
            from sparknorm.optim.step.compiled.passes import Passes

            self._passes = Passes(self.layers, self.buffers, x, ctx)
        return self._passes if self._passes.are_compiled else None


def with_chains(graph: OperationGraph, buffers: FlatBuffers) -> OperationGraph:
    """The graph with a `Chain` for each run of layers in which one feeds only the next."""
    uses = layer_uses(graph)

    def compiles(op: Operation) -> bool:
        layer = op.module.norm if isinstance(op.module, BatchNormReLU) else op.module
        if not (isinstance(op.inputs, int) and isinstance(op.outputs, int)):
            return False
        return type(layer) in _ACTIVATIONS or (uses[id(layer)] == 1 and _has_usual_form(layer))

    runs: list[list[Operation]] = []
    for op in graph.operations:
        last = runs[-1][-1] if runs else None
        if last and graph.only_reader(last) is op and compiles(last) and compiles(op):
            runs[-1].append(op)
        else:
            runs.append([op])
    operations = []
    for run in runs:
        # For activations alone, the copies into and out of the buffers would cost too much.
        if compiles(run[0]) and any(type(op.module) not in _ACTIVATIONS for op in run):
            chain = Chain(*(op.module for op in run))
            chain.buffers = buffers
            run = [Operation(chain, run[0].inputs, run[-1].outputs)]
        operations += run
    return dataclasses.replace(graph, operations=operations)


def only_chain(graph: OperationGraph) -> Chain | None:
    """The chain that is the whole graph, if there is one."""
    match graph.operations:
        case [(Chain() as chain, graph.inputs, graph.outputs)]:
            return chain
    return None


def _has_usual_form(layer: Layer) -> bool:
    if type(layer) is nn.BatchNorm:
        uses_batch = not (layer.frozen or layer.use_global_stats)
        return uses_batch and layer.channel_axis in (1, -1) and not layer.bias_corrected
    if type(layer) is nn.EnsembleLinear:
        return not layer.shared and len(set(layer.own)) == 1
    return type(layer) is nn.Linear
