"""Values of an ONNX graph with Python's operators, so that long formulas stay readable."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from sparknorm.arrays import Array
from sparknorm.formats.onnx.builder import ML_DOMAIN, Builder

Operand: TypeAlias = "Term | ArrayLike"

_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Term:
    """A named value of the graph. An operand that is no `Term` becomes a constant of its type."""

    out: Builder
    name: str
    dtype: DTypeLike

    def node(
        self, operator: str, *others: Operand, gives: DTypeLike | None = None, **attributes: object
    ) -> "Term":
        """A node that reads this and the `others`. It `gives` this type, unless another is said."""
        names = [self._beside(other).name for other in others]
        made = self.out.node(operator, self.name, *names, **attributes)
        return Term(self.out, made, gives or self.dtype)

    def _beside(self, other: Operand) -> "Term":
        return other if isinstance(other, Term) else self.constant(other, self.dtype)

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> "Term":
        """A stored tensor in the same graph."""
        return Term(self.out, self.out.constant("constant", values, dtype), dtype)

    def __add__(self, other: Operand) -> "Term":
        return self.node("Add", other)

    def __sub__(self, other: Operand) -> "Term":
        return self.node("Sub", other)

    def __mul__(self, other: Operand) -> "Term":
        return self.node("Mul", other)

    def __truediv__(self, other: Operand) -> "Term":
        """Integers are divided towards zero."""
        return self.node("Div", other)

    def __rtruediv__(self, other: Operand) -> "Term":
        return self._beside(other) / self

    def __mod__(self, other: Operand) -> "Term":
        return self.node("Mod", other)

    def __xor__(self, other: Operand) -> "Term":
        return self.node("BitwiseXor", other)

    def __rshift__(self, bits: int) -> "Term":
        """Zeros come in at the top. Only this is done in uint64, which runtimes seldom multiply."""
        return self.cast(np.uint64).node("BitShift", bits, direction="RIGHT").cast(self.dtype)

    def test(self, operator: str, *others: Operand, **attributes: str) -> "Term":
        """A node that gives booleans."""
        return self.node(operator, *others, gives=np.bool_, **attributes)

    def replaced(self, where: "Term", other: Operand) -> "Term":
        """This, with the `other` value wherever the booleans are true."""
        return where.node("Where", self._beside(other), self, gives=self.dtype)

    def cast(self, dtype: DTypeLike) -> "Term":
        if np.dtype(dtype) == self.dtype:
            return self
        return self.node("Cast", gives=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clipped(self, low: Operand, high: Operand) -> "Term":
        return self.node("Max", low).node("Min", high)

    def along(self, operator: str, *numbers: ArrayLike, **attributes: int) -> "Term":
        """A node whose further inputs are axes, sizes or places."""
        constants = (self.constant(each, np.int64) for each in numbers)
        return self.node(operator, *constants, gives=self.dtype, **attributes)

    def rows_of(self, width: int) -> "Term":
        return self.along("Reshape", [-1, width])

    def rows(self, start: int, end: int = _END) -> "Term":
        return self.along("Slice", [start], [end], [0])

    def columns(self, places: ArrayLike) -> "Term":
        return self.along("Gather", places, axis=1)

    def among(self, table: Array) -> "Term":
        """The rows of `table` at these places."""
        return self.constant(table, table.dtype).node("Gather", self)

    def place_among(self, keys: Array) -> "Term":
        """Each value's place among the different `keys`, or their number if it is none of them."""
        return self.node(
            "LabelEncoder",
            gives=np.int64,
            domain=ML_DOMAIN,
            keys_tensor=numpy_helper.from_array(keys),
            values_tensor=numpy_helper.from_array(np.arange(len(keys), dtype=np.int64)),
            default_tensor=numpy_helper.from_array(np.array([len(keys)], np.int64)),
        )


def side_by_side(first: Term, *others: Term) -> Term:
    return first.node("Concat", *others, axis=1) if others else first
