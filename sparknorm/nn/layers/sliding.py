"""The geometry that convolution and pooling share."""

from collections.abc import Sequence
from typing import TypeAlias

from sparknorm.arrays import Shape
from sparknorm.core import checks
from sparknorm.core.fields import Converted
from sparknorm.core.module import Module
from sparknorm.errors import ShapeError
from sparknorm.kernels.window import Window

Pair = tuple[int, int]


def as_padding(value: object) -> object:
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


# The annotations and checks of the fields, which each layer declares in its constructor's order.
Sizes: TypeAlias = Converted[Pair, int | Sequence[int]]
Padding: TypeAlias = Converted[tuple[int, int, int, int] | str, int | Sequence[int] | str]
as_sizes = checks.pair(checks.integer(1))


class Sliding(Module):
    """A layer whose window slides over (N, C, H, W) images. Its subclass declares the sizes."""

    def _check_images(self, shape: Shape, channels: int | None = None) -> None:
        if len(shape) != 4 or channels not in (None, shape[1]):
            raise ShapeError(
                f"{self.label}: expected images of shape (N, {channels or 'C'}, H, W), got {shape}"
            )

    def extent(self, axis: int) -> int:
        """How many pixels the dilated kernel spans on image axis 0 or 1."""
        return int((self.kernel_size[axis] - 1) * self.dilation[axis] + 1)

    def pads(self, axis: int, size: int) -> Pair:
        """The padding before and after. "same" puts an odd pixel after, as TensorFlow does."""
        if not isinstance(self.padding, str):
            return self.padding[axis], self.padding[axis + 2]
        stride = self.stride[axis]
        total = max((size - 1) // stride * stride + self.extent(axis) - size, 0)
        return total // 2, total - total // 2

    def _outputs(self, axis: int, size: int) -> int:
        room = size + sum(self.pads(axis, size)) - self.extent(axis)
        return int(room // self.stride[axis] + 1)

    def _window(self, height: int, width: int) -> Window:
        out_h, out_w = self._outputs(0, height), self._outputs(1, width)
        if min(out_h, out_w, height, width) < 1:
            raise ShapeError(
                f"{self.label}: a window of {self.extent(0)}x{self.extent(1)} does not fit "
                f"an image of {height}x{width}"
            )
        top, left = self.pads(0, height)[0], self.pads(1, width)[0]
        geometry = (*self.kernel_size, *self.stride, *self.dilation)
        return Window._make((*geometry, top, left, out_h, out_w))
