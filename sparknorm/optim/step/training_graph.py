"""The graph that a training step runs."""

import dataclasses
from collections import Counter

from sparknorm.arrays import Array
from sparknorm.core.context import Context, Pullback, Value
from sparknorm.core.fields import child
from sparknorm.core.graph import Operation, OperationGraph
from sparknorm.core.module import Module
from sparknorm.core.tracing import trace
from sparknorm.nn import BatchNorm, EnsembleMean, ReLU, Scale


class BatchNormReLU(Module):
    """The operation that stands for a BatchNorm and the ReLU after it: one pass over memory."""

    norm: BatchNorm = child()

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return self.norm.normalize(x, ctx, relu=True)


class EachMember(Module):
    """The operation that stands for an EnsembleMean: each member's output becomes a row."""

    mean: EnsembleMean = child()

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        rows = x.reshape(len(x) * self.mean.members, self.mean.outputs(x.shape))
        return rows, lambda g: g.reshape(x.shape)


def training_graph(net: Module, like: Value) -> OperationGraph:
    """The net's graph, with each BatchNorm that feeds only a ReLU fused with it.

    An ensemble that ends the net gives the loss each member's output, in place of their mean.
    """
    graph, operations, fused = trace(net, like, training=True), [], set()
    for op in graph.operations:
        reader = graph.only_reader(op) if type(op.module).apply is BatchNorm.apply else None
        if reader is not None and type(reader.module).apply is ReLU.apply:
            assert isinstance(op.module, BatchNorm)
            operations.append(Operation(BatchNormReLU(op.module), op.inputs, reader.outputs))
            fused.add(id(reader))
        elif type(op.module) is EnsembleMean and _ends(graph, op):
            operations.append(Operation(EachMember(op.module), op.inputs, op.outputs))
        elif id(op) not in fused:
            operations.append(op)
    return dataclasses.replace(graph, operations=operations)


def _ends(graph: OperationGraph, op: Operation) -> bool:
    """Whether the operation gives the net's only output, perhaps in other units."""
    if op.outputs == graph.outputs:
        return True
    reader = graph.only_reader(op)
    is_scaled = reader is not None and type(reader.module) is Scale
    return reader is not None and is_scaled and _ends(graph, reader)


def ending_ensemble(graph: OperationGraph) -> EnsembleMean | None:
    """The ensemble for each of whose members a training graph gives a row."""
    modules = (op.module for op in graph.operations)
    return next((each.mean for each in modules if isinstance(each, EachMember)), None)


def layer_uses(graph: OperationGraph) -> Counter[int]:
    """How many operations hold each layer, by its `id`."""
    return Counter(id(layer) for op in graph.operations for layer in op.module.modules().values())
