"""Calling a kernel that is already compiled, with arguments that wait in a table of int64 words.

A call is laid out as the address of its *adapter*, the address of its kernel, and the words of its
arguments. The adapter is a few machine instructions that load those words and call the kernel. It
depends only on the types of the arguments, and takes milliseconds to make.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import instruction, kernel, read_only

_WORD = ir.IntType(64)
# It takes the call's words and the number of rows, and returns 0 unless the kernel raised.
_ADAPTER = ir.FunctionType(_WORD, [_WORD.as_pointer(), _WORD])
_adapter_numbers = count()


class Count(NamedTuple):
    """An integer argument that is `fixed + per_row * rows`, for the rows of each run."""

    fixed: int = 0
    per_row: int = 0


ROWS = Count(per_row=1)


@dataclass(frozen=True)
class RowBuffer:
    """Room for the most rows that a run may have. A kernel sees only the rows of its run."""

    array: Array
    entries_in_row: int = 1

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    @property
    def flat(self) -> "RowBuffer":
        """The same memory as a vector."""
        return RowBuffer(self.array.reshape(-1), self.width)

    @property
    def given(self) -> "RowBuffer":
        """The same memory, typed as the engine types its inputs, so that both share a kernel."""
        return RowBuffer(read_only(self.array), self.entries_in_row)


def words_of_call(function: Any, arguments: Sequence[Any]) -> list[int]:
    """Compile a kernel for these arguments, or load it. The caller must keep the arrays alive."""
    kinds = tuple(map(_type_of, arguments))
    words = [word for argument in arguments for word in _words_of(argument)]
    return [*_addresses(function, kinds), *words]


def _type_of(argument: Any) -> Any:
    if isinstance(argument, Count):
        return types.int64
    if isinstance(argument, tuple):
        return types.UniTuple(types.int64, len(argument))
    return numba.typeof(argument.array if isinstance(argument, RowBuffer) else argument)


def _words_of(argument: Any) -> Iterator[int]:
    """What `_emit_argument` reads back."""
    if isinstance(argument, Count):
        yield from argument
    elif isinstance(argument, tuple):
        for member in argument:
            yield from _words_of(member)
    elif isinstance(argument, RowBuffer):
        shape = Count(per_row=argument.entries_in_row), *argument.array.shape[1:]
        yield from (argument.array.ctypes.data, *_words_of((*shape, *argument.array.strides)))
    elif isinstance(argument, np.ndarray):
        yield from (argument.ctypes.data, *_words_of((*argument.shape, *argument.strides)))
    elif numba.typeof(argument) == types.int64:
        yield from Count(int(argument))
    else:
        yield int(np.frombuffer(np.array(argument).tobytes().ljust(8, b"\0"), np.int64)[0])


def _emit_argument(context: Any, builder: Any, kind: Any, take: Callable[[], Any]) -> Any:
    """`take` gives a pointer to the next word."""

    def integers(length: int) -> list[Any]:
        return [_emit_argument(context, builder, types.int64, take) for _ in range(length)]

    if kind == types.int64:
        fixed, per_row = builder.load(take()), builder.load(take())
        return builder.add(fixed, builder.mul(per_row, builder.function.args[1]))
    if isinstance(kind, types.UniTuple):
        return context.make_tuple(builder, kind, integers(kind.count))
    if isinstance(kind, types.Array):
        array, item = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
        data = builder.inttoptr(builder.load(take()), item.as_pointer())
        shape, strides = integers(kind.ndim), integers(kind.ndim)
        size = context.get_abi_sizeof(item)
        context.populate_array(
            array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None
        )
        return array._getvalue()
    pointer = builder.bitcast(take(), context.get_data_type(kind).as_pointer())
    return context.unpack_value(builder, kind, pointer)


@cache
def _addresses(function: Any, kinds: tuple[Any, ...]) -> tuple[int, int]:
    with global_compiler_lock:
        function.compile(kinds)
        compiled = function.overloads[kinds]
        assert compiled.signature.return_type == types.none
        target = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return _adapter(kinds), target


@cache
def _adapter(kinds: tuple[Any, ...]) -> int:
    context, name = cpu_target.target_context, f"sparknorm_adapter_{next(_adapter_numbers)}"
    library = context.codegen().create_library(name)
    module = library.create_ir_module(name)
    function = ir.Function(module, _ADAPTER, name)
    builder, places = ir.IRBuilder(function.append_basic_block()), count(1)

    def take() -> Any:
        return builder.gep(function.args[0], [_WORD(next(places))])

    signature = context.call_conv.get_function_type(types.none, kinds)
    target = builder.inttoptr(builder.load(take()), signature.as_pointer())
    # Numba's calling convention looks for the type of the result on a declared function.
    target.args = ir.Function(module, signature, f"{name}_kernel").args
    arguments = [_emit_argument(context, builder, kind, take) for kind in kinds]
    status, _ = context.call_conv.call_function(builder, target, types.none, kinds, arguments)
    builder.ret(builder.zext(status.is_error, _WORD))
    library.add_ir_module(module)
    return int(library.get_pointer_to_function(name))


@instruction
def _call_adapter(typing: Any, words: Any, start: Any, rows: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = context.make_array(words)(context, builder, arguments[0]).data
        call = builder.gep(table, [arguments[1]])
        adapter = builder.inttoptr(builder.load(call), _ADAPTER.as_pointer())
        return builder.call(adapter, [call, arguments[2]])

    return types.int64(words, types.int64, types.int64), generate


@kernel
def run_calls(words: Array, rows: int) -> bool:
    """Make each call in `words`, where its length precedes it. False if a kernel raised."""
    start = 0
    while start < len(words):
        if _call_adapter(words, start + 1, rows):
            return False
        start += 1 + words[start]
    return True
