"""The operation that the graph records for `a + b` in the `apply` of a user's layer."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.context import Context, Pullback, no_pullback
from sparknorm.core.layer import Layer
from sparknorm.core.signature import TensorType
from sparknorm.errors import ShapeError


class Plus(Layer):
    """NumPy's addition. Only graphs for inference hold it, so it needs no gradient."""

    @property
    def takes_several(self) -> bool:
        return True

    def apply(self, x: tuple[Array, Array], ctx: Context) -> tuple[Array, Pullback]:
        return x[0] + x[1], no_pullback

    def output_type(self, x: tuple[TensorType, TensorType]) -> TensorType:
        shapes = [part.batch_shape for part in x]
        try:
            return x[0].reshaped(np.broadcast_shapes(*shapes))
        except ValueError:
            raise ShapeError(f"the shapes {shapes} cannot be added") from None
