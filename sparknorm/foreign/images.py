"""Decoding image files within a net."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.context import Context
from sparknorm.core.fields import config
from sparknorm.core.signature import BYTES, FLOAT, TensorType
from sparknorm.errors import InvalidRowsError, ShapeError
from sparknorm.foreign.base import InferenceOnly
from sparknorm.foreign.image_options import ImageOptions


class DecodeImage(InferenceOnly):
    """Takes the bytes of an image file in each row, and gives its tensor as `options` say."""

    options: ImageOptions = config(ImageOptions.parse)

    @property
    def input_type(self) -> TensorType:
        return TensorType(BYTES)

    def output_type(self, x: TensorType) -> TensorType:
        if x.kind != BYTES:
            raise ShapeError(f"{self.label} takes the bytes of image files, not {x.kind} values")
        return TensorType(FLOAT, self.options.shape)

    def infer(self, x: Array, ctx: Context) -> Array:
        tensors = [self.options.read(content) for content in TensorType(BYTES).batch(x)]
        if unreadable := [row for row, tensor in enumerate(tensors) if tensor is None]:
            raise InvalidRowsError("holds a file that is not a readable image", unreadable)
        # Stacking keeps the channels last in memory, which is how convolutions want them.
        readable = [tensor for tensor in tensors if tensor is not None]
        return np.stack(readable) if readable else np.empty((0, *self.options.shape), np.float32)
