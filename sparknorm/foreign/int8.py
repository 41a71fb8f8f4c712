"""Fully connected layers in 8-bit integers, for a pretrained encoder."""

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context
from sparknorm.core.fields import Converted, config, content, transient
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, FormatError
from sparknorm.foreign.base import Wrapped
from sparknorm.kernels import int8


class Int8Linear(Wrapped):
    """A `Linear` for a matrix of tokens, as `kernels.int8` computes it.

    Args:
        weights: Each output's float32 scale, then each one's bias, then the int8 matrix.
    """

    in_features: int = config(checks.integer(1))
    out_features: int = config(checks.integer(1))
    weights: Converted[Array, bytes | Array] = content()
    _product: tuple[Array, int8.Int8Product] | None = transient()

    @classmethod
    def of(cls, layer: nn.Module) -> "Int8Linear":
        assert isinstance(layer, nn.Linear)
        assert layer.bias is not None
        if not np.isfinite(layer.weight).all():
            raise FormatError("its weights are not all finite, so int8 cannot hold them")
        matrix, scales = int8.quantized_weights(layer.weight)
        weights = np.array([scales, layer.bias], "<f4").tobytes() + matrix.tobytes()
        return cls(layer.in_features, layer.out_features, weights)

    def validate(self) -> None:
        if len(self.weights) != self.out_features * (8 + int8.padded(self.in_features)):
            raise ConfigError(f"{self.label}: its weights do not have the size of its features")

    def output_type(self, x: TensorType) -> TensorType:
        return x.reshaped((x.first_axis, self.out_features))

    def infer(self, x: Array, ctx: Context) -> Array:
        if self._product is None or self._product[0] is not self.weights:
            floats, matrix = np.split(self.weights, [8 * self.out_features])
            matrix = matrix.view(np.int8).reshape(self.out_features, -1)
            self._product = (
                self.weights,
                int8.Int8Product(matrix, *floats.view("<f4").reshape(2, -1)),
            )
        return self._product[1](x.astype(np.float32, copy=False)).astype(x.dtype, copy=False)


def quantize(block: nn.EncoderBlock) -> None:
    """Replace the block's four products."""
    attention = block.attention
    attention.qkv, attention.projection = map(Int8Linear.of, (attention.qkv, attention.projection))
    block.expand, block.contract = map(Int8Linear.of, (block.expand, block.contract))
