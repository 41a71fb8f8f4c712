"""Maximum and average over windows, or over whole images."""

import math
from collections.abc import Sequence

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback
from sparknorm.core.fields import Converted, config
from sparknorm.core.module import Module
from sparknorm.core.signature import Meaning, TensorType
from sparknorm.errors import ShapeError
from sparknorm.kernels.layout import to_channels_first, to_channels_last
from sparknorm.kernels.window import Window
from sparknorm.nn.layers.sliding import Padding, Pair, Sizes, Sliding, as_padding, as_sizes
from sparknorm.nn.layers.sums import sums_by_channel


class _Pool(Sliding):
    kernel_size: Sizes = config(as_sizes)
    stride: Converted[Pair, int | Sequence[int] | None] = config(
        checks.optional(as_sizes), default=None
    )
    padding: Padding = config(as_padding, default=0)
    dilation: Sizes = config(as_sizes, default=1)
    rounding: str = config(checks.one_of("floor", "ceil", "caffe"), default="floor", kw_only=True)

    def __post_init__(self) -> None:
        self.stride = self.stride or self.kernel_size

    def output_type(self, x: TensorType) -> TensorType:
        shape = x.batch_shape
        self._check_images(shape)
        window = self._window(*shape[2:])
        return x.reshaped((*shape[:2], window.out_h, window.out_w))

    def output_meaning(self, given: Meaning) -> Meaning:
        return given

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self._check_images(x.shape)
        window = self._window(*x.shape[2:])
        if x.size == 0:
            return np.empty((*x.shape[:2], window.out_h, window.out_w), x.dtype), lambda g: x
        y, pullback = self._pool(to_channels_last(x), window)
        return to_channels_first(y), lambda g: to_channels_first(pullback(to_channels_last(g)))

    def _pool(self, x: Array, window: Window) -> tuple[Array, Pullback]:
        raise NotImplementedError

    def _outputs(self, axis: int, size: int) -> int:
        if self.rounding == "floor":
            return super()._outputs(axis, size)
        (before, after), stride = self.pads(axis, size), self.stride[axis]
        outputs = -((self.extent(axis) - size - before - after) // stride) + 1
        starts_outside = (outputs - 1) * stride >= size + before
        return outputs - (starts_outside and (self.rounding == "ceil" or any(self.padding)))

    def _counts(self, x: Array, with_padding: bool) -> Array:
        """(out_h, out_w): how many positions of each window lie on the image, or its padding."""
        per_axis = []
        for axis, size in enumerate(x.shape[1:3]):
            before, after = self.pads(axis, size)
            low, high = (-before, size + after) if with_padding else (0, size)
            starts = np.arange(self._outputs(axis, size)) * self.stride[axis] - before
            taps = starts[:, None] + np.arange(self.kernel_size[axis]) * self.dilation[axis]
            per_axis.append(((taps >= low) & (taps < high)).sum(axis=1))
        return np.outer(per_axis[0], per_axis[1])


class MaxPool(_Pool):
    """The maximum of each window of (N, C, H, W) images. The first maximum gets the gradient.

    `stride` defaults to the kernel size. `rounding` of the output size is "floor", "ceil"
    (PyTorch's and ONNX's `ceil_mode`) or "caffe", which without padding also keeps a last window
    that starts outside the image. A window with no pixel in it gives 0.
    """

    def _pool(self, x: Array, window: Window) -> tuple[Array, Pullback]:
        engine = kernels.active()
        y = engine.max_pool(x, window)
        y[:, self._counts(x, with_padding=False) == 0] = 0
        return y, lambda g: engine.max_pool_gradient(x, y, g, window)


class AvgPool(_Pool):
    """The average of each window, with the geometry of `MaxPool`.

    With `count_include_pad` the divisor is the window clipped to the padded image, as in Caffe
    and PyTorch; without, to the image itself, as in ONNX.
    """

    count_include_pad: bool = config(checks.flag, default=True, kw_only=True)

    def _pool(self, x: Array, window: Window) -> tuple[Array, Pullback]:
        engine = kernels.active()
        ones = np.ones((*self.kernel_size, x.shape[3]), x.dtype)
        divisor = np.maximum(self._counts(x, self.count_include_pad), 1).astype(x.dtype)[..., None]
        y = engine.depthwise(x, ones, window) / divisor
        return y, lambda g: engine.depthwise_transposed(g / divisor, ones, window, x.shape)


class _GlobalPool(Module):
    keepdims: bool = config(checks.flag, default=True)

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        shape = self._output_shape(x.shape)
        y, pullback = self._pool(x.reshape(*x.shape[:2], math.prod(x.shape[2:])))
        return y.reshape(shape), lambda g: pullback(g.reshape(*y.shape, 1)).reshape(x.shape)

    def output_type(self, x: TensorType) -> TensorType:
        return x.reshaped(self._output_shape(x.batch_shape))

    def output_meaning(self, given: Meaning) -> Meaning:
        return given

    def _output_shape(self, shape: Shape) -> Shape:
        if len(shape) < 3 or 0 in shape[2:]:
            raise ShapeError(f"{self.label}: expected (N, C) and some pixels, got shape {shape}")
        return shape[:2] + (1,) * (len(shape) - 2) * self.keepdims

    def _pool(self, x: Array) -> tuple[Array, Pullback]:
        raise NotImplementedError


class GlobalAvgPool(_GlobalPool):
    """The mean of each channel: (N, C, 1, 1), or (N, C) without `keepdims`."""

    def _pool(self, x: Array) -> tuple[Array, Pullback]:
        y = (sums_by_channel(x, 1) / x.shape[2]).astype(x.dtype)
        return y, lambda g: np.divide(g, x.shape[2], out=np.empty_like(x))


class GlobalMaxPool(_GlobalPool):
    """The maximum of each channel: (N, C, 1, 1), or (N, C) without `keepdims`."""

    def _pool(self, x: Array) -> tuple[Array, Pullback]:
        def pullback(g: Array) -> Array:
            dx = np.zeros_like(x)
            np.put_along_axis(dx, x.argmax(axis=2, keepdims=True), g, axis=2)
            return dx

        return x.max(axis=2), pullback
