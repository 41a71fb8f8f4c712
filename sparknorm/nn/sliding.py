"""The geometry that convolution and pooling share."""

from typing import Any

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.fields import config
from sparknorm.core.module import Module
from sparknorm.errors import ShapeError
from sparknorm.kernels.window import Window

Pair = tuple[int, int]


def _padding(value: object) -> object:
    size = checks.integer(0)
    try:
        if isinstance(value, str):
            return checks.one_of("same")(value)
        if isinstance(value, list | tuple) and len(value) == 4:
            return checks.sequence(size)(value)
        return checks.pair(size)(value) * 2
    except checks.ExpectedError:
        raise checks.ExpectedError(
            'a size from 0, (height, width), (top, left, bottom, right) or "same"'
        ) from None


class Sliding(Module):
    """A window that slides over (N, C, H, W) images."""

    kernel_size: Pair = config(checks.pair(checks.integer(1)))
    stride: Pair = config(checks.pair(checks.integer(1)), (1, 1))
    padding: tuple[int, int, int, int] | str = config(_padding, (0, 0, 0, 0))
    dilation: Pair = config(checks.pair(checks.integer(1)), (1, 1))

    def _set_geometry(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> None:
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation

    def _check_images(self, shape: Shape, channels: int | None = None) -> None:
        if len(shape) != 4 or channels not in (None, shape[1]):
            raise ShapeError(
                f"{self.label}: expected images of shape (N, {channels or 'C'}, H, W), got {shape}"
            )

    def _extent(self, axis: int) -> int:
        return (self.kernel_size[axis] - 1) * self.dilation[axis] + 1

    def _pads(self, axis: int, size: int) -> Pair:
        """The padding before and after. "same" puts an odd pixel after, as TensorFlow does."""
        if not isinstance(self.padding, str):
            return self.padding[axis], self.padding[axis + 2]
        stride = self.stride[axis]
        total = max((size - 1) // stride * stride + self._extent(axis) - size, 0)
        return total // 2, total - total // 2

    def _outputs(self, axis: int, size: int) -> int:
        return (size + sum(self._pads(axis, size)) - self._extent(axis)) // self.stride[axis] + 1

    def _window(self, height: int, width: int) -> Window:
        out_h, out_w = self._outputs(0, height), self._outputs(1, width)
        if min(out_h, out_w, height, width) < 1:
            raise ShapeError(
                f"{self.label}: a window of {self._extent(0)}x{self._extent(1)} does not fit "
                f"an image of {height}x{width}"
            )
        top, left = self._pads(0, height)[0], self._pads(1, width)[0]
        return Window(*self.kernel_size, *self.stride, *self.dilation, top, left, out_h, out_w)
