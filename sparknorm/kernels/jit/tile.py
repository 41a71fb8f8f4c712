"""The innermost steps of the matrix product, written as LLVM code to keep them in registers."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from sparknorm.kernels.jit.compiler import instruction
from sparknorm.kernels.jit.vector import (
    REGISTER_BYTES,
    Vector,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_store,
)

TILE_ROWS = 6
# AVX-512 has 32 registers, and AVX2 has 16. The sums take three quarters of them.
TILE_REGISTERS = 4 if REGISTER_BYTES == 64 else 2
# A loop that reads its offsets from a table has too many instructions besides the products, unless
# it is unrolled. One with a constant step would then run out of registers.
_UNROLLED = 4


def _emit_offset(builder: Any, kind: Any, spacing: Any, index: Any) -> Any:
    """Where an index lies, given a constant step or a pointer to a table of offsets."""
    if isinstance(kind, types.CPointer):
        return builder.load(builder.gep(spacing, [index]))
    return builder.mul(spacing, index)


def _tile(height: int, registers: int) -> Callable[..., Any]:
    """The instruction for a tile of `height` rows and `registers` registers of columns.

    Its arguments are tuples:
        left: (pointer, spacing of rows, spacing along the depth), as for `product.multiply`.
        span: (first row, last row, first depth, end of the depth). Rows beyond the last repeat it.
        panel: a pointer to the right factor's values for that depth, one tile row after another.
        stack: (pointer, step, count) of earlier tiles to add to the result, in that order.
        target: (pointer, step between rows).
    """

    def typer(typing: Any, left: Any, span: Any, panel: Any, stack: Any, target: Any) -> Any:
        kind = Vector(panel.dtype)
        width = registers * kind.lanes
        cells = [(row, at) for row in range(height) for at in range(0, width, kind.lanes)]

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values, row_spacing, depth_spacing = cgutils.unpack_tuple(builder, arguments[0])
            first_row, last_row, start, stop = cgutils.unpack_tuple(builder, arguments[1])
            earlier, earlier_step, earlier_count = cgutils.unpack_tuple(builder, arguments[3])
            out, out_step = cgutils.unpack_tuple(builder, arguments[4])
            integer, zeros = start.type, context.get_value_type(kind)(None)

            def load(pointer: Any, offset: int) -> Any:
                return emit_load(builder, builder.gep(pointer, [integer(offset)]), kind.lanes)

            rows = []
            for row in range(height):
                index = builder.add(first_row, integer(row))
                index = builder.select(builder.icmp_signed("<", index, last_row), index, last_row)
                offset = _emit_offset(builder, left[1], row_spacing, index)
                rows.append(builder.gep(values, [offset]))
            sums = {cell: cgutils.alloca_once_value(builder, zeros) for cell in cells}

            def step(index: Any) -> None:
                along = _emit_offset(builder, left[2], depth_spacing, builder.add(start, index))
                panel_row = builder.gep(arguments[2], [builder.mul(index, integer(width))])
                right = {at: load(panel_row, at) for at in range(0, width, kind.lanes)}
                for row, pointer in enumerate(rows):
                    number = builder.load(builder.gep(pointer, [along]))
                    factor = emit_broadcast(builder, number, kind.lanes)
                    for at, vector in right.items():
                        total = emit_fma(builder, factor, vector, builder.load(sums[row, at]))
                        builder.store(total, sums[row, at])

            depth, unrolled = builder.sub(stop, start), integer(0)
            if isinstance(left[2], types.CPointer):
                unrolled = builder.and_(depth, integer(-_UNROLLED))
                rounds = integer(0), unrolled, integer(_UNROLLED)
                with cgutils.for_range_slice(builder, *rounds) as (k, _):
                    for offset in range(_UNROLLED):
                        step(builder.add(k, integer(offset)))
            with cgutils.for_range_slice(builder, unrolled, depth, integer(1)) as (k, _):
                step(k)

            with cgutils.for_range(builder, earlier_count) as loop:
                tile = builder.gep(earlier, [builder.mul(loop.index, earlier_step)])
                for row, at in cells:
                    total = builder.fadd(load(tile, row * width + at), builder.load(sums[row, at]))
                    builder.store(total, sums[row, at])

            for row, at in cells:
                offset = builder.add(builder.mul(out_step, integer(row)), integer(at))
                emit_store(builder, builder.gep(out, [offset]), builder.load(sums[row, at]))
            return context.get_dummy_value()

        return types.none(left, span, panel, stack, target), generate

    return instruction(typer)


full_tile = _tile(TILE_ROWS, TILE_REGISTERS)
half_tile = _tile(TILE_ROWS, TILE_REGISTERS // 2)
narrow_tile = _tile(TILE_ROWS, 1)
one_row_tile = _tile(1, TILE_REGISTERS)


@instruction
def transpose_square(
    typing: Any, source: Any, source_step: Any, target: Any, target_step: Any
) -> Any:
    """Transpose a square of values, one register wide, between pointers with those row steps."""
    lanes = Vector(source.dtype).lanes
    # Shuffles are quick only within 128 bits. So the loads put each such part in its place, and
    # the shuffles transpose the small squares that the parts form.
    part = 128 // source.dtype.bitwidth
    half = part // 2
    interleavings = [
        [
            first + lane + side
            for first in range(0, lanes, part)
            for lane in range(start, start + half)
            for side in (0, lanes)
        ]
        for start in (0, half)
    ]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def place(matrix: Any, row: int, column: int) -> Any:
            pointer, step = matrix
            offset = builder.add(builder.mul(step, step.type(row)), step.type(column))
            return builder.gep(pointer, [offset])

        def gathered(rows: range, column: int) -> Any:
            parts = [emit_load(builder, place(arguments[:2], row, column), part) for row in rows]
            while len(parts) > 1:
                both = list(range(2 * parts[0].type.count))
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [emit_shuffle(builder, low, high, both) for low, high in pairs]
            return parts[0]

        for column in range(0, lanes, part):
            rows = [gathered(range(row, lanes, part), column) for row in range(part)]
            # Each perfect shuffle moves one bit of a value's row number into its column number.
            for _ in range(half.bit_length()):
                rows = [
                    emit_shuffle(builder, rows[i], rows[i + half], order)
                    for i in range(half)
                    for order in interleavings
                ]
            for i, row in enumerate(rows):
                emit_store(builder, place(arguments[2:], column + i, 0), row)
        return context.get_dummy_value()

    return types.none(source, types.intp, target, types.intp), generate
