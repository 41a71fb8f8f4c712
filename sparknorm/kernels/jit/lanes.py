"""A vector register as one value in Numba, for loops that LLVM cannot vectorize by itself."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

VECTOR_BYTES = 64 if binding.get_host_cpu_features().get("avx512f") else 32


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"lanes({dtype})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.count))


register_model(Lanes)(_Model)


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    vector = context.get_value_type(Lanes(kind.dtype))
    return builder.bitcast(builder.gep(data, [offset]), vector.as_pointer())


def _load(typing: Any, array: Any, offset: Any) -> Any:
    """From a contiguous array, at a flat offset. A negative offset gives zeros."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, at = arguments
        if not offset.signed:
            return builder.load(_address(context, builder, array, values, at), align=1)
        inside = builder.icmp_signed(">=", at, at.type(0))
        address = _address(context, builder, array, values, builder.select(inside, at, at.type(0)))
        loaded = builder.load(address, align=1)
        return builder.select(inside, loaded, ir.Constant(loaded.type, None))

    return Lanes(array.dtype)(array, types.intp), generate


def _store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    """To a contiguous array, at a flat offset. A negative offset stores nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, at, stored = arguments
        inside = builder.icmp_signed(">=", at, at.type(0)) if offset.signed else ir.IntType(1)(1)
        with builder.if_then(inside, likely=True):
            builder.store(stored, _address(context, builder, array, values, at), align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, Lanes(array.dtype)), generate


def _zeros(typing: Any, array: Any) -> Any:
    kind = Lanes(array.dtype)
    return kind(array), lambda context, *_: ir.Constant(context.get_value_type(kind), None)


def _lanes_of(typing: Any, array: Any) -> Any:
    count = Lanes(array.dtype).count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


def _prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Start fetching the cache line at a flat offset, which may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        address = builder.bitcast(_address(context, builder, array, *arguments), cgutils.voidptr_t)
        builder.call(function, [address, word(0), word(3), word(1)])  # to read, to keep, as data
        return context.get_dummy_value()

    return types.none(array, types.intp), generate


prefetch = intrinsic(_prefetch)
zeros = intrinsic(_zeros)
lanes_of = intrinsic(_lanes_of)
load = intrinsic(_load)
store = intrinsic(_store)


def _define(function: Callable[[Any, Any], Any], instruction: str) -> None:
    """Make an operator work on lanes, with lanes or a number on its left."""

    def typed(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first, second = arguments
            if not isinstance(left, Lanes):
                number, first = context.cast(builder, first, left, right.dtype), second
                for lane in range(right.count):
                    first = builder.insert_element(first, number, ir.IntType(32)(lane))
            return getattr(builder, instruction)(first, second, flags=("contract",))

        return right(left, right), generate

    compute = intrinsic(typed)

    def choose(left: Any, right: Any) -> Any:
        return (lambda left, right: compute(left, right)) if isinstance(right, Lanes) else None

    overload(function, strict=False)(choose)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
