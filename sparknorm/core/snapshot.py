"""Telling cheaply whether a small module has changed, although its arrays are writable."""

from collections.abc import Iterable
from operator import is_

from sparknorm.arrays import Array
from sparknorm.core.fields import Kind
from sparknorm.core.tree import Node

# Up to here comparing the arrays costs less than building a plan, and little beside running it.
_MOST_BYTES = 256 << 10
_ARRAYS = (Kind.PARAMETER, Kind.BUFFER)


class Snapshot:
    """The field values and array contents of some modules at one moment."""

    def __init__(self, modules: Iterable[Node]) -> None:
        self._fields = []
        self._arrays: list[Array] = []
        for module in modules:
            values = module._values(Kind.CONFIG, Kind.CHILD, Kind.CHILDREN, *_ARRAYS)
            self._fields.append((vars(module), list(values), list(values.values())))
            self._arrays += module._arrays(*_ARRAYS).values()
        self.is_small = sum(array.nbytes for array in self._arrays) <= _MOST_BYTES
        self._contents = self._read() if self.is_small else None

    def _read(self) -> list[bytes]:
        return [array.tobytes() for array in self._arrays]

    def still_holds(self) -> bool:
        same_objects = (
            all(map(is_, map(own.get, names), values)) for own, names, values in self._fields
        )
        return all(same_objects) and self._read() == self._contents
