"""An `Epilogue` within compiled loops, which run it on outputs that are still in the cache."""

from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.affine import Epilogue
from sparknorm.kernels.jit.compiler import inlined, read_only
from sparknorm.kernels.jit.normalization import mapped
from sparknorm.kernels.jit.vector import (
    GROUP,
    address,
    load_group,
    prefetch,
    rectified,
    store_group,
)
from sparknorm.kernels.operands import checked

# The rows of the map (3, channels), its ReLU, the addend (rows, values), and the last ReLU. An
# array without values stands for a step that is left out.
Operands = tuple[Array, bool, Array, bool]
# Some outputs: the offset of the first, their rows, the step between those, and the values in each.
Block = tuple[int, int, int, int]


def operands_of(epilogue: Epilogue | None, y: Array, rows: slice) -> Operands:
    """For some of the first axis of `y`, whose last axis has the channels."""
    maps = addend = np.empty((0, 0), y.dtype)
    if epilogue is None:
        return maps, False, read_only(addend), False
    maps = checked("the map", np.stack(epilogue.affine[:3]), (3, y.shape[-1]), y.dtype)
    if epilogue.addend is not None:
        addend = checked("the addend", epilogue.addend, y.shape, y.dtype)
        addend = addend.reshape(len(y), y[:1].size)[rows]
    return maps, epilogue.affine.relu, read_only(addend), epilogue.relu


@inlined
def located(operands: Operands, channel: int) -> Any:
    """The operands as pointers, for outputs that begin at this channel."""
    maps, relu, addend, last_relu = operands
    first = address(maps, channel), maps.shape[1], relu
    return first, (address(addend, channel), addend.size > 0, last_relu)


@inlined
def fetch(epilogue: Any, y: Any, block: Block) -> None:
    """Start fetching what `finish` will touch, so that it arrives while the product runs."""
    (addend, has_addend, _), (first, rows, step, count) = epilogue[1], block
    for j in range(0, count, GROUP):
        for i in range(rows):
            prefetch(y, first + i * step + j)
            if has_addend:
                prefetch(addend, first + i * step + j)


@inlined
def finish(epilogue: Any, y: Any, block: Block, channel: int) -> None:
    """Rewrite a block of `y` that begins at this channel, with the roundings of separate passes."""
    (maps, channels, relu), (addend, has_addend, last_relu) = epilogue
    first, rows, step, count = block
    for j in range(0, count if channels else 0, GROUP):
        c, left = channel + j, count - j
        center, scale = load_group(maps, c, left), load_group(maps, channels + c, left)
        shift = load_group(maps, 2 * channels + c, left)
        for i in range(rows):
            at = first + i * step + j
            values = mapped(load_group(y, at, left), (center, scale, shift), relu)
            if has_addend:
                values += load_group(addend, at, left)
            if last_relu:
                values = rectified(values + 0)  # A ReLU is a map too, and so gives no -0.
            store_group(y, at, left, values)
