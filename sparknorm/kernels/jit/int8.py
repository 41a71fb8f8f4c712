"""The compiled form of `kernels.int8`, on whichever integer product the processor has.

Each product adds four pairs of bytes to every 32-bit lane. The weights lie in panels: strips of
outputs as wide as a tile, in which each output has four weights after one another.
"""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils, codegen

from sparknorm.arrays import Array
from sparknorm.kernels.int8 import BLOCK, LARGEST, LEAST_PEAK
from sparknorm.kernels.jit.compiler import instruction, kernel, read_only
from sparknorm.kernels.jit.vector import (
    address,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_store,
)
from sparknorm.kernels.layout import CACHE_LINE, aligned
from sparknorm.kernels.threads import over_rows

_INT8, _INT16, _INT32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)

# For each feature, best first: its product, the lanes of a register, and a tile's rows and
# registers. The last needs no feature.
_TARGETS = {
    "+avx512vnni": ("llvm.x86.avx512.vpdpbusd.512", 16, 6, 4),
    "+avxvnni": ("llvm.x86.avx512.vpdpbusd.256", 8, 6, 2),
    "+avx512bw": ("llvm.x86.avx512.pmaddubs.w.512", 16, 5, 4),
    "+avx2": ("llvm.x86.avx2.pmadd.ub.sw", 8, 4, 2),
    "+dotprod": ("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, 6, 4),
    "": ("plain", 4, 4, 2),
}
# LLVM may not list the dot product among the features of an ARM host, but knows these to have it.
_WITH_DOT_PRODUCT = ("neoverse", "apple-m", "ampere1", "cortex-a76", "cortex-x")


def _features() -> str:
    """Those that Numba compiles for. Its variables replace the name and features of the host."""
    name = config.CPU_NAME or binding.get_host_cpu_name()
    listed = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    implied = name.startswith(_WITH_DOT_PRODUCT) and "-dotprod" not in listed
    return str(listed + ",+dotprod" * implied)


PRODUCT, _LANES, _ROWS, _REGISTERS = next(v for k, v in _TARGETS.items() if k in _features())
_COLUMNS = _LANES * _REGISTERS
# x86 multiplies unsigned bytes by signed ones. The sums begin at minus what this offset adds.
_OFFSET = 128 if "x86" in PRODUCT else 0
# Rows that stay in the cache while every panel passes over them.
_BLOCK_ROWS = 360
_LINE = CACHE_LINE // 4
_READ_INTO_L2 = (0, 2, 1)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _emit_product(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Add to each lane of `sums` the products of the four bytes in that lane of both factors."""
    if "vpdpbusd" in PRODUCT:
        return _call(builder, PRODUCT, sums.type, sums, inputs, weights)
    factors = [builder.bitcast(x, ir.VectorType(_INT8, 4 * _LANES)) for x in (inputs, weights)]
    if "sdot" in PRODUCT:
        return _call(builder, PRODUCT, sums.type, sums, *factors)
    if "pmadd" in PRODUCT:
        pairs = _call(builder, PRODUCT, ir.VectorType(_INT16, 2 * _LANES), *factors)
        add = "llvm.x86.avx512.pmaddw.d.512" if _LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, _call(builder, add, sums.type, pairs, pairs.type(1)))
    products = builder.mul(*(builder.sext(x, ir.VectorType(_INT16, 4 * _LANES)) for x in factors))
    for byte in range(4):
        part = emit_shuffle(builder, products, products, list(range(byte, 4 * _LANES, 4)))
        sums = builder.add(sums, builder.sext(part, sums.type))
    return sums


@instruction
def _tile(typing: Any, rows: Any, panel: Any, target: Any, ahead: Any) -> Any:
    """One tile of the product. Bytes are read four at a time, as int32.

    Its arguments are tuples:
        rows: (pointer, step between rows, which is also the depth, pointer to their scales).
        panel: pointers to its weights, and to its outputs' first sums, scales and biases.
        target: (pointer, step between rows).
        ahead: A pointer to `depth` cache lines that later tiles will read.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        inputs, depth, row_scales = cgutils.unpack_tuple(builder, arguments[0])
        weights, first_sums, scales, biases = cgutils.unpack_tuple(builder, arguments[1])
        out, out_step = cgutils.unpack_tuple(builder, arguments[2])
        integer, places = depth.type, range(0, _COLUMNS, _LANES)

        def moved(pointer: Any, step: Any, count: int) -> Any:
            return builder.gep(pointer, [builder.mul(step, integer(count))])

        def load(pointer: Any, at: int) -> Any:
            return emit_load(builder, builder.gep(pointer, [integer(at)]), _LANES)

        def repeated(pointer: Any, at: Any) -> Any:
            return emit_broadcast(builder, builder.load(builder.gep(pointer, [at])), _LANES)

        cells = [(row, at) for row in range(_ROWS) for at in places]
        sums = {
            cell: cgutils.alloca_once_value(builder, load(first_sums, cell[1])) for cell in cells
        }
        with cgutils.for_range(builder, depth) as loop:
            line = builder.bitcast(moved(arguments[3], loop.index, _LINE), cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *map(_INT32, _READ_INTO_L2))
            right = {at: load(moved(weights, loop.index, _COLUMNS), at) for at in places}
            for row in range(_ROWS):
                left = repeated(moved(inputs, depth, row), loop.index)
                for at in places:
                    total = _emit_product(builder, builder.load(sums[row, at]), left, right[at])
                    builder.store(total, sums[row, at])
        for row, at in cells:
            scale = repeated(row_scales, integer(row))
            y = builder.fmul(builder.sitofp(builder.load(sums[row, at]), scale.type), scale)
            y = builder.fadd(builder.fmul(y, load(scales, at)), load(biases, at))
            emit_store(builder, builder.gep(moved(out, out_step, row), [integer(at)]), y)
        return context.get_dummy_value()

    return types.none(rows, panel, target, ahead), generate


@instruction
def _quantize(typing: Any, source: Any, blocks: Any, spare: Any, target: Any) -> Any:
    """Write the bytes of one row, and return its scale. `spare` has room for its floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, count, rotated, out = arguments
        floats, integers = ir.VectorType(ir.FloatType(), BLOCK), ir.VectorType(_INT32, BLOCK)

        def block(pointer: Any, index: Any) -> Any:
            return builder.gep(pointer, [builder.mul(index, index.type(BLOCK))])

        def folded(values: Any, lanes: int) -> Any:
            """The larger of both halves, until so many lanes are left."""
            while (half := values.type.count // 2) >= lanes:
                ends = (list(range(start, start + half)) for start in (0, half))
                values = larger(*(emit_shuffle(builder, values, values, end) for end in ends))
            return values

        def larger(first: Any, second: Any) -> Any:
            return builder.select(builder.icmp_signed(">", first, second), first, second)

        # Magnitudes are compared by their bits, so a NaN becomes the peak and reaches the output.
        least = ir.VectorType(_INT32, _LANES)(int(LEAST_PEAK.view(np.int32)))
        peaks = cgutils.alloca_once_value(builder, least)
        with cgutils.for_range(builder, count) as loop:
            values = emit_load(builder, block(row, loop.index), BLOCK)
            for bit in (1 << stage for stage in range(BLOCK.bit_length() - 1)):
                partners = emit_shuffle(builder, values, values, [i ^ bit for i in range(BLOCK)])
                signs = floats([-1.0 if i & bit else 1.0 for i in range(BLOCK)])
                values = emit_fma(builder, values, signs, partners)
            emit_store(builder, block(rotated, loop.index), values)
            magnitudes = builder.and_(builder.bitcast(values, integers), integers(2**31 - 1))
            builder.store(larger(builder.load(peaks), folded(magnitudes, _LANES)), peaks)
        peak = builder.bitcast(folded(builder.load(peaks), 1), floats.element)
        largest = floats.element(float(LARGEST))
        factor = emit_broadcast(builder, builder.fdiv(largest, peak), BLOCK)
        with cgutils.for_range(builder, count) as loop:
            values = builder.fmul(emit_load(builder, block(rotated, loop.index), BLOCK), factor)
            # The sum is rounded to an integer, which is then in its last byte.
            shifted = builder.bitcast(builder.fadd(values, floats(1.5 * 2**23 + _OFFSET)), integers)
            in_bytes = block(builder.bitcast(out, _INT8.as_pointer()), loop.index)
            emit_store(builder, in_bytes, builder.trunc(shifted, ir.VectorType(_INT8, BLOCK)))
        return builder.fdiv(peak, largest)

    return types.float32(source, types.intp, spare, target), generate


@kernel
def _multiply(
    x: Array, panels: tuple[Array, Array, Array, Array], inputs: Array, spare: Array, out: Array
) -> None:
    """`out` has whole tiles. `inputs` is for the bytes of a block of rows."""
    (rows, width), depth, columns = x.shape, inputs.shape[1], out.shape[1]
    weights, first_sums, scales, biases = panels
    for first in range(0, rows, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, rows - first)
        for row in range(count):
            source, in_bytes = address(x, (first + row) * width), address(inputs, row * depth)
            spare[width + row] = _quantize(source, width // BLOCK, address(spare, 0), in_bytes)
        for at in range(0, columns, _COLUMNS):
            of_outputs = address(first_sums, at), address(scales, at), address(biases, at)
            panel = (address(weights, at * depth), *of_outputs)
            for row in range(0, count, _ROWS):
                left = address(inputs, row * depth), depth, address(spare, width + row)
                # The first tiles share the fetching of the next panel.
                ahead = (at + _COLUMNS + min(row // _ROWS * _LINE, _COLUMNS - _LINE)) * depth
                target = address(out, (first + row) * columns + at), columns
                _tile(left, panel, target, address(weights, ahead))


def packed(weight: Array, scales: Array, bias: Array) -> tuple[Array, Array, Array, Array]:
    """The panels of (out, in) int8 weights, and each output's first sum, scale and bias."""
    extra = (0, -len(weight) % _COLUMNS)
    weight = np.pad(weight, [extra, (0, 0)])
    strips = weight.view(np.int32).reshape(len(weight) // _COLUMNS, _COLUMNS, -1).swapaxes(1, 2)
    panels = aligned(strips.shape, strips.dtype)
    panels[:] = strips
    first_sums = -_OFFSET * weight.sum(axis=1, dtype=np.int32)
    return panels, first_sums, np.pad(scales, extra), np.pad(bias, extra)


def product(x: Array, panels: tuple[Array, Array, Array, Array], outputs: int) -> Array:
    """The first `outputs` columns of the product. Threads share its rows, in whole tiles."""
    tiles, x = -(-len(x) // _ROWS), read_only(x)
    out = aligned((tiles * _ROWS, len(panels[1])), x.dtype)

    def fill(part: slice) -> None:
        rows = slice(part.start * _ROWS, part.stop * _ROWS)
        inputs = np.empty((min(tiles * _ROWS, _BLOCK_ROWS), x.shape[1] // 4), np.int32)
        spare = np.empty(x.shape[1] + _BLOCK_ROWS, x.dtype)
        _multiply(x[rows], panels, inputs, spare, out[rows])

    over_rows(tiles, out.nbytes * x.shape[1] // 64, fill)
    return np.ascontiguousarray(out[: len(x), :outputs])
