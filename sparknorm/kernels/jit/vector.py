"""SIMD vectors as values in Numba, for loops whose order of operations must be ours.

There are two widths. A *register* is as wide as the processor's, and suits work in which lanes
never meet. A *group* is 16 values on every processor, so sums over its lanes have the same bits
everywhere. `+`, `-`, `*` and `/` work on vectors and numbers, and each rounds once.

`memory` is a contiguous array or a pointer from `address`. Offsets count values from its start,
and nothing checks them.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import lower_builtin, models, register_model, type_callable

from sparknorm.kernels.jit.compiler import instruction
from sparknorm.kernels.layout import CACHE_LINE


def _target_has_avx512() -> bool:
    """Whether Numba compiles for it. NUMBA_CPU_FEATURES replaces the features of the host."""
    features = config.CPU_FEATURES
    return "+avx512f" in (codegen.get_host_cpu_features() if features is None else features)


REGISTER_BYTES = 64 if _target_has_avx512() else 32
GROUP = 16
LOCAL_VALUES = 2048
_INT32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """Numba's type for `lanes` floats, by default as many as fill a register."""

    def __init__(self, dtype: Any, lanes: int | None = None) -> None:
        self.dtype = dtype
        self.lanes = lanes or REGISTER_BYTES * 8 // dtype.bitwidth
        super().__init__(f"vector({dtype}, {self.lanes})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Vector) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


register_model(Vector)(_Model)


# Pieces of LLVM code, from which instructions are built.


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """The given lanes of `first` and `second` laid end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def emit_broadcast(builder: Any, number: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(number.type, lanes)(None), number, _INT32(0))
    return emit_shuffle(builder, single, single, [0] * lanes)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, f"llvm.fma.{_suffix(a.type)}", a.type, a, b, c)


def emit_load(builder: Any, pointer: Any, lanes: int) -> Any:
    kind = ir.VectorType(pointer.type.pointee, lanes)
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _pointer(context: Any, builder: Any, kind: Any, memory: Any, offset: Any) -> Any:
    if isinstance(kind, types.Array):
        memory = context.make_array(kind)(context, builder, memory).data
    return builder.gep(memory, [offset])


def _converted(context: Any, builder: Any, value: Any, kind: Any, wanted: Any) -> Any:
    """A number or a vector as the type `wanted`."""
    if not isinstance(wanted, Vector):
        return context.cast(builder, value, kind, wanted)
    if not isinstance(kind, Vector):
        number = context.cast(builder, value, kind, wanted.dtype)
        return emit_broadcast(builder, number, wanted.lanes)
    if kind == wanted:
        return value
    convert = builder.fpext if wanted.dtype == types.float64 else builder.fptrunc
    return convert(value, context.get_value_type(wanted))


def _common_type(*kinds: Any) -> Any:
    """The widest of the vectors, if there is one: numbers adapt to it. Else the widest float."""
    if vectors := [kind for kind in kinds if isinstance(kind, Vector)]:
        return max(vectors, key=lambda kind: kind.dtype.bitwidth)
    return types.float64 if types.float64 in kinds else types.float32


def _operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        _converted(context, builder, value, kind, signature.return_type)
        for value, kind in zip(arguments, signature.args, strict=True)
    ]


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    """A mask of the lanes below `count`."""
    limit = count.type(lanes)
    count = builder.select(builder.icmp_signed("<", count, limit), count, limit)
    indexes = ir.VectorType(_INT32, lanes)(list(range(lanes)))
    return builder.icmp_signed(
        "<", indexes, emit_broadcast(builder, builder.trunc(count, _INT32), lanes)
    )


# Memory.


@instruction
def address(typing: Any, memory: Any, offset: Any) -> Any:
    """A pointer to a value. It spares reference counts, and one compilation serves any array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _pointer(context, builder, memory, *arguments)

    return types.CPointer(memory.dtype)(memory, types.intp), generate


@instruction
def local_memory(typing: Any, like: Any) -> Any:
    """A pointer to `LOCAL_VALUES` unset values on the call stack, typed as for `zero_group`."""
    dtype = getattr(like, "dtype", like)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(context.get_value_type(dtype), LOCAL_VALUES)
        memory.align = CACHE_LINE
        return memory

    return types.CPointer(dtype)(like), generate


@instruction
def register_lanes(typing: Any, memory: Any) -> Any:
    """How many values of `memory` fill a register."""
    lanes = Vector(memory.dtype).lanes
    return types.intp(memory), lambda context, *_: context.get_constant(types.intp, lanes)


@instruction
def load(typing: Any, memory: Any, offset: Any) -> Any:
    """A register of values."""
    kind = Vector(memory.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_load(builder, _pointer(context, builder, memory, *arguments), kind.lanes)

    return kind(memory, types.intp), generate


@instruction
def load_or_zeros(typing: Any, memory: Any, offset: Any) -> Any:
    """A register of values, or of zeros if the offset is negative. `memory` must fill one."""
    kind = Vector(memory.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, at = arguments
        inside = builder.icmp_signed(">=", at, at.type(0))
        pointer = _pointer(context, builder, memory, values, builder.select(inside, at, at.type(0)))
        loaded = emit_load(builder, pointer, kind.lanes)
        return builder.select(inside, loaded, loaded.type(None))

    return kind(memory, types.intp), generate


@instruction
def store(typing: Any, memory: Any, offset: Any, value: Any) -> Any:
    """Write a register of values."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit_store(builder, _pointer(context, builder, memory, *arguments[:2]), arguments[2])
        return context.get_dummy_value()

    return types.none(memory, types.intp, Vector(memory.dtype)), generate


@instruction
def load_group(typing: Any, memory: Any, offset: Any, count: Any) -> Any:
    """A group of values. Only the first `count` are read, and the others are 0."""
    kind = Vector(memory.dtype, GROUP)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, count = _pointer(context, builder, memory, *arguments[:2]), arguments[2]
        vector = context.get_value_type(kind)
        result = cgutils.alloca_once(builder, vector)
        # Some processors have no masked loads, so only a tail takes one.
        is_whole = builder.icmp_signed(">=", count, count.type(GROUP))
        with builder.if_else(is_whole, likely=True) as (whole, tail):
            with whole:
                builder.store(emit_load(builder, pointer, GROUP), result)
            with tail:
                source = builder.bitcast(pointer, vector.as_pointer())
                operands = source, _INT32(1), _first_lanes(builder, count, GROUP), vector(None)
                name = f"llvm.masked.load.{_suffix(vector)}.p0"
                builder.store(_call(builder, name, vector, *operands), result)
        return builder.load(result)

    return kind(memory, types.intp, types.intp), generate


@instruction
def store_group(typing: Any, memory: Any, offset: Any, count: Any, value: Any) -> Any:
    """Write the first `count` values of a group, rounded to the type of `memory`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, count = _pointer(context, builder, memory, *arguments[:2]), arguments[2]
        stored = _converted(context, builder, arguments[3], value, Vector(memory.dtype, GROUP))
        is_whole = builder.icmp_signed(">=", count, count.type(GROUP))
        with builder.if_else(is_whole, likely=True) as (whole, tail):
            with whole:
                emit_store(builder, pointer, stored)
            with tail:
                target = builder.bitcast(pointer, stored.type.as_pointer())
                operands = stored, target, _INT32(1), _first_lanes(builder, count, GROUP)
                name = f"llvm.masked.store.{_suffix(stored.type)}.p0"
                _call(builder, name, ir.VoidType(), *operands)
        return context.get_dummy_value()

    return types.none(memory, types.intp, types.intp, value), generate


@instruction
def prefetch(typing: Any, memory: Any, offset: Any) -> Any:
    """Start fetching a cache line, which may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(_pointer(context, builder, memory, *arguments), cgutils.voidptr_t)
        to_read, to_keep, as_data = _INT32(0), _INT32(3), _INT32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, to_read, to_keep, as_data)
        return context.get_dummy_value()

    return types.none(memory, types.intp), generate


# Arithmetic.


@instruction
def zero_group(typing: Any, like: Any) -> Any:
    """A group of zeros, of the type of a number or of the values of some memory."""
    kind = Vector(getattr(like, "dtype", like), GROUP)
    return kind(like), lambda context, *_: context.get_value_type(kind)(None)


@instruction
def widened(typing: Any, vector: Any) -> Any:
    """The same values in float64."""
    return Vector(types.float64, vector.lanes)(vector), lambda *call: _operands(*call)[0]


@instruction
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding, for numbers or vectors."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_fma(builder, *_operands(context, builder, signature, arguments))

    return _common_type(a, b, c)(a, b, c), generate


@instruction
def polynomial(typing: Any, x: Any, coefficients: Any) -> Any:
    """The sum of coefficients[n] * x^n, by Horner's rule with `fma`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *lower, total = cgutils.unpack_tuple(builder, arguments[1])
        for coefficient in reversed(lower):
            total = emit_fma(builder, total, arguments[0], coefficient)
        return total

    return types.float64(types.float64, coefficients), generate


@instruction
def choose(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two float64 numbers, without a branch."""
    signature = types.float64(types.boolean, types.float64, types.float64)
    return signature, lambda context, builder, _, arguments: builder.select(*arguments)


def _emit_bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@instruction
def bits_of(typing: Any, number: Any) -> Any:
    """The bits of a float64 as an int64."""
    return types.int64(types.float64), _emit_bitcast


@instruction
def from_bits(typing: Any, bits: Any) -> Any:
    """The float64 with the bits of an int64."""
    return types.float64(types.int64), _emit_bitcast


@instruction
def keep_first(typing: Any, vector: Any, count: Any) -> Any:
    """The first `count` values, followed by zeros."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, count = arguments
        return builder.select(_first_lanes(builder, count, vector.lanes), values, values.type(None))

    return vector(vector, types.intp), generate


@instruction
def where_positive(typing: Any, tested: Any, vector: Any) -> Any:
    """`vector` where `tested` is above 0, and 0 elsewhere."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zeros = arguments[1].type(None)
        return builder.select(builder.fcmp_ordered(">", arguments[0], zeros), arguments[1], zeros)

    return vector(vector, vector), generate


@instruction
def rectified(typing: Any, vector: Any) -> Any:
    """0 in place of the negative values. NaN stays."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zeros = arguments[0].type(None)
        return builder.select(builder.fcmp_ordered("<", arguments[0], zeros), zeros, arguments[0])

    return vector(vector), generate


@instruction
def lane_sum(typing: Any, vector: Any) -> Any:
    """Add the upper half of the lanes to the lower half, until one lane is left."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (values,) = arguments
        while half := values.type.count // 2:
            lower = emit_shuffle(builder, values, values, list(range(half)))
            upper = emit_shuffle(builder, values, values, list(range(half, 2 * half)))
            values = builder.fadd(lower, upper)
        return builder.extract_element(values, _INT32(0))

    return vector.dtype(vector), generate


def _define_operator(opcode: str, *functions: Callable[[Any, Any], Any]) -> None:
    def result_type(left: Any, right: Any) -> Any:
        has_vector = isinstance(left, Vector) or isinstance(right, Vector)
        return _common_type(left, right) if has_vector else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, opcode)(*_operands(context, builder, signature, arguments))

    for function in functions:
        type_callable(function)(lambda context: result_type)
        for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *kinds)(generate)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub, operator.isub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
