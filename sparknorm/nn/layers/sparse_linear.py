"""A net's first Linear layer, fed with only the entries that sparse rows store."""

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import tree
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.graph import numbers_in
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, TensorType
from sparknorm.core.tracing import trace
from sparknorm.nn.layers.linear import Linear

# Each row has one (place, value) for each entry, in rising order of the places.
_ENTRIES = TensorType(FLOAT, (None, 2))
# Where more of a batch is filled than this, the dense product is the faster one.
_DENSE_SHARE = 1 / 16
# Narrower Vectors cost little when dense. Changing this changes the order of a fit's rows.
WIDEST_DENSE = 16_384


class SparseLinear(Linear):
    """Stands in for a Linear on Spark, and gives the bits that it would for the dense rows."""

    @property
    def input_type(self) -> TensorType:
        return _ENTRIES

    def output_type(self, x: TensorType) -> TensorType:
        return TensorType(FLOAT, (self.out_features,))

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        counts, engine = np.fromiter(map(len, x), np.int64, len(x)), kernels.active()
        entries = np.concatenate([np.empty((0, 2), self.weight.dtype), *x])
        places, values = entries[:, 0].astype(np.int64), np.ascontiguousarray(entries[:, 1])
        weight = self.weight.astype(values.dtype, copy=False)

        def dense(columns: Array, width: int) -> Array:
            rows = np.zeros((len(x), width), values.dtype)
            rows[np.repeat(np.arange(len(x)), counts), columns] = values
            return rows

        if len(places) > _DENSE_SHARE * len(x) * self.in_features:
            y = engine.linear(dense(places, self.in_features), engine.pack_weights(weight))
        else:
            y = engine.sparse_linear(
                np.concatenate([[0], np.cumsum(counts)]), places, values, weight
            )
        if self.bias is not None:
            y += self.bias

        def pullback(g: Array) -> Value:
            # The columns that no row uses have no gradient, and the others ignore them.
            g, (used, columns) = np.ascontiguousarray(g), np.unique(places, return_inverse=True)

            def write(out: Array) -> None:
                if len(used):
                    rows, edges = dense(columns, len(used)), ctx.shard_edges(len(x))
                    out[:, used] = engine.linear_weight_gradient(g, rows, edges)

            ctx.accumulate_in_place(self, "weight", write)
            if self.use_bias:
                ctx.accumulate_sum(self, "bias", g)
            return unread_gradient(x)

        return y, pullback


def first_linear(net: Module) -> Linear | None:
    """The Linear layer that alone reads the net's only input, if it runs nowhere else."""
    if net.takes_several or not any(type(layer) is Linear for layer in net.modules().values()):
        return None
    graph = trace(net, training=True)
    readers = graph.readers.get(numbers_in(graph.inputs)[0], [])
    if len(readers) != 1 or graph.inputs in numbers_in(graph.outputs) or graph.declared:
        return None
    layer = readers[0].module
    uses = sum(layer is each for op in graph.operations for each in op.module.modules().values())
    return layer if type(layer) is Linear and uses == 1 else None


def taking_entries(net: Module) -> Module:
    """A copy of `net` whose `first_linear` takes each row's (place, value) entries."""
    layer = first_linear(net)
    assert layer is not None
    return tree.substituted(net, layer, tree.recast(layer, SparseLinear))


def taking_rows(net: Module) -> Module:
    """The net that `taking_entries` was given, with the weights that `net` has now."""
    for layer in net.modules().values():
        if isinstance(layer, SparseLinear):
            return tree.substituted(net, layer, tree.recast(layer, Linear))
    return net
