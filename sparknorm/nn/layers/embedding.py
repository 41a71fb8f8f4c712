"""Looking up a learned vector for each id."""

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import InitialValues, Size, config, id_count, initializer, parameter
from sparknorm.core.initializers import Gaussian
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT, INTEGER, TensorType, as_integers
from sparknorm.errors import DataError, ShapeError


class Embedding(Module):
    """y = weight[id], for ids from 0 to `num_embeddings` - 1. Any other id is an error.

    The output has the shape of the ids and a last axis of `dim`, in the weights' float type.
    A training step exchanges and updates only the rows that its batch used.

    Args:
        num_embeddings: With None, a fit makes room for the largest id in its data.
        pooling: "sum" or "mean" takes a list of ids in each row, of any length, and gives one
            vector for it. An empty list gives zeros.
    """

    row_parameters = ("weight",)

    num_embeddings: Size = id_count()
    dim: int = config(checks.integer(1))
    pooling: str | None = config(checks.optional(checks.one_of("sum", "mean")), default=None)
    weight_init: InitialValues = initializer(default=None)
    weight: Array = parameter(lambda m: (m.num_embeddings, m.dim), initial=Gaussian())

    @property
    def input_type(self) -> TensorType:
        return TensorType(INTEGER, (None,) if self.pooling else None)

    def output_type(self, x: TensorType) -> TensorType:
        if x.kind not in (INTEGER, FLOAT):
            raise ShapeError(f"{self.label} takes integer ids, but its input holds {x.kind}")
        shape = x.batch_shape
        if self.pooling and len(shape) > 2:
            raise ShapeError(f"{self.label}: pooling takes one list of ids a row, got {x}")
        return TensorType().reshaped((*(shape[:1] if self.pooling else shape), self.dim))

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        ids, offsets = self._listed(x)
        mean = self.pooling == "mean"
        y = kernels.active().embed(self.weight, ids, offsets, mean)

        def pullback(g: Array) -> Value:
            g = np.ascontiguousarray(g, y.dtype).reshape(y.shape)
            if not self.frozen:
                found = row_gradients(g, ids, offsets, mean, ctx.shard_edges(len(g)))
                ctx.accumulate_rows(self, "weight", *found)
            return unread_gradient(x)

        return y if self.pooling else y.reshape(*x.shape, self.dim), pullback

    def _listed(self, x: Array) -> tuple[Array, Array | None]:
        """All ids in one vector, and with pooling the place in it where each row begins."""
        offsets = None
        if self.pooling and x.dtype == object:
            offsets = np.cumsum([0, *map(np.size, x)])
            x = np.concatenate([np.empty(0, np.int64), *x], axis=None)
        elif self.pooling:
            self.output_type(TensorType.of(x))
            offsets = np.arange(len(x) + 1) * x[:1].size
        ids = np.ascontiguousarray(as_integers(x)).reshape(-1)
        wrong = (ids < 0) | (ids >= self.num_embeddings)
        if wrong.any():
            raise DataError(
                f"{self.label}: id {ids[wrong][0]} is out of range: it has vectors for the ids "
                f"0 to {self.num_embeddings - 1}"
            )
        return ids, offsets


def row_gradients(
    g: Array, ids: Array, offsets: Array | None, mean: bool, edges: Array | None
) -> tuple[Array, Array]:
    """The different ids in order, and for each the gradient of its row of the table."""
    used, places = np.unique(ids, return_inverse=True)
    gradients = np.empty((len(used), g.shape[1]), g.dtype)
    if len(used):
        kernels.active().embed_gradient(g, places, offsets, mean, edges, gradients)
    return used, gradients
