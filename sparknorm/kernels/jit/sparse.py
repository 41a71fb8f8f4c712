"""The product of sparse rows and a matrix, with the bits that `product` gives the dense rows."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import kernel
from sparknorm.kernels.jit.product import PIECE_DEPTH
from sparknorm.kernels.jit.vector import fma


@kernel
def sparse_linear(offsets: Array, places: Array, values: Array, weight: Array, out: Array) -> None:
    """out[r] = weight @ row r, whose entries are those from offsets[r] to offsets[r + 1].

    A zero adds nothing to a chain, nor a piece of zeros to the tree of pieces, so both are skipped.
    """
    stack, piece_of_entry = np.empty(64, weight.dtype), np.empty(64, np.int64)
    for row in range(len(out)):
        stop = offsets[row + 1]
        for output in range(len(weight)):
            stack[0], height, at = 0, 0, offsets[row]
            while at < stop:
                piece_of_entry[height] = piece = places[at] // PIECE_DEPTH
                stack[height] = 0
                while at < stop and places[at] // PIECE_DEPTH == piece:
                    stack[height] = fma(values[at], weight[output, places[at]], stack[height])
                    at += 1
                # The smaller the XOR of two pieces' numbers, the lower in the tree they meet.
                while height and (
                    at == stop
                    or piece_of_entry[height - 1] ^ piece < places[at] // PIECE_DEPTH ^ piece
                ):
                    height -= 1
                    stack[height] += stack[height + 1]
                height += 1
            out[row, output] = stack[0]
