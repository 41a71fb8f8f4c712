"""The graph that a training step runs."""

import dataclasses
from collections import Counter

from sparknorm.arrays import Array
from sparknorm.core.context import Context, Pullback, Value
from sparknorm.core.fields import child
from sparknorm.core.graph import Operation, OperationGraph
from sparknorm.core.module import Module
from sparknorm.core.tracing import trace
from sparknorm.nn import BatchNorm, ReLU


class BatchNormReLU(Module):
    """The operation that stands for a BatchNorm and the ReLU after it: one pass over memory."""

    norm: BatchNorm = child()

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return self.norm.normalize(x, ctx, relu=True)


def training_graph(net: Module, like: Value) -> OperationGraph:
    """The net's graph, with each BatchNorm that feeds only a ReLU fused with it."""
    graph, operations, fused = trace(net, like, training=True), [], set()
    for op in graph.operations:
        reader = graph.only_reader(op) if type(op.module).apply is BatchNorm.apply else None
        if reader is not None and type(reader.module).apply is ReLU.apply:
            assert isinstance(op.module, BatchNorm)
            operations.append(Operation(BatchNormReLU(op.module), op.inputs, reader.outputs))
            fused.add(id(reader))
        elif id(op) not in fused:
            operations.append(op)
    return dataclasses.replace(graph, operations=operations)


def layer_uses(graph: OperationGraph) -> Counter[int]:
    """How many operations hold each layer, by its `id`."""
    return Counter(id(layer) for op in graph.operations for layer in op.module.modules().values())
