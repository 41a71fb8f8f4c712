"""A module, such as a pretrained embedder, as the treatment of one column."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks, tree
from sparknorm.core.fields import child, config
from sparknorm.core.module import Module
from sparknorm.core.signature import BYTES, FLOAT, INTEGER, TABLE, TEXT, TensorType
from sparknorm.core.type_inference import unsized_layers
from sparknorm.errors import ConfigError, DataError, InvalidRowsError
from sparknorm.nn.tables.codings import Coded, Coding, Use

if TYPE_CHECKING:
    from sparknorm.nn.tables.profile import Profile
    from sparknorm.nn.tables.raw import RawColumn

# What `TableEncoder.treatments` says of a column that has a module.
MODULE = "module"
# A wide embedding is scaled down until it weighs as much as this many standardized numbers.
_MOST_WEIGHT = 32


class ModuleCoding(Coding):
    """A column as the `width` numbers that a module gives for it. A null gives zeros and a flag.

    The copy that a fit trains has no `module`, as the rows are coded before the training.
    """

    width: int = config(checks.integer(1))
    module: Module | None = child(default=None)

    @classmethod
    def of(cls, column: str, module: Module) -> ModuleCoding:
        """The coding of a column that no fit has seen yet, with its own copy of `module`."""
        owner = f"TableEncoder: the module for column {column!r}"
        if module.takes_several or unsized_layers(module):
            raise ConfigError(f"{owner} must take one input, and have all its sizes")
        if not all(layer.frozen for _, layer, _ in module.parameter_slots()):
            raise ConfigError(f"{owner} would not be trained; call freeze() on it to use it as is")
        inputs, outputs = module.signature()
        (taken,), (output, *others) = inputs.values(), outputs.values()
        is_fixed = output.kind == FLOAT and output.shape is not None and not output.varies
        if taken.kind == TABLE or others or not is_fixed:
            raise ConfigError(f"{owner} must give one vector of a fixed size for each value")
        return cls(column, 0, 0, math.prod(output.batch_shape[1:]), module.clone())

    @property
    def scale(self) -> float:
        """The deviation that each of the module's outputs has in the encoder's."""
        return math.sqrt(min(_MOST_WEIGHT / self.width, 1))

    def counted(self, profile: Profile) -> ModuleCoding:
        """This coding with the numbers of rows and nulls that a fit found."""
        copy = tree.recast(self, ModuleCoding)
        copy.rows, copy.nulls = profile["rows"].value, profile["nulls"].value
        return copy

    def without_module(self) -> ModuleCoding:
        copy = tree.recast(self, ModuleCoding)
        copy.module = None
        return copy

    def uses(self) -> Iterator[tuple[Use, int]]:
        return iter([(Use.PLAIN, 1)] * (self.width + 1))

    def _code(self, column: RawColumn) -> Coded:
        assert self.module is not None
        is_null = column.is_null()
        present = np.flatnonzero(~is_null)
        codes = np.zeros((len(column), self.width + 1), np.float32)
        codes[:, -1] = is_null
        if len(present):
            (taken,) = self.module.signature().inputs.values()
            try:
                outputs = self.module.predict(_values(column.where(~is_null), taken))
            except InvalidRowsError as error:
                raise InvalidRowsError(error.cause, present[error.rows].tolist()) from None
            codes[present, :-1] = outputs.reshape(len(present), self.width)
        return Coded(codes)

    def account(self) -> str:
        return f"{self.width:,} numbers from a module"


def _values(column: RawColumn, taken: TensorType) -> Array | list[object]:
    """The values of a column without nulls, in the form that a module takes."""
    if taken.kind in (TEXT, BYTES, INTEGER):
        return list(column.array.to_pylist())
    if column.holds != "arrays":
        return column.numbers()[:, None].astype(np.float32)
    entries = column.entries()
    values = entries.dense(int(entries.lengths.max())).astype(np.float32)
    if not np.isfinite(values).all():
        raise DataError(f"column {column.name!r} has rows of different lengths, or with gaps")
    return values
