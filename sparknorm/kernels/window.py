"""Where a sliding window lies on an image."""

from typing import NamedTuple


class Window(NamedTuple):
    """Output (i, j) reads the rows i * stride_h - top + k * dilation_h for k < kernel_h.

    Its columns follow likewise from j and `left`. Positions outside the image are padding. Flat
    integers let Numba take it as an argument.
    """

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    dilation_h: int
    dilation_w: int
    top: int
    left: int
    out_h: int
    out_w: int
