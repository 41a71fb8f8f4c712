"""Telling cheaply whether modules have changed since a plan was made from them."""

from collections.abc import Iterable
from operator import is_

from sparknorm.core.fields import ARRAYS, Kind, arrays_of, field_values
from sparknorm.core.tree import Node

# Up to here comparing the arrays costs less than building a plan, and little beside running it.
_MOST_BYTES = 256 << 10


class FieldSnapshot:
    """Notices an assignment to any field of some modules, but not a write into an array."""

    def __init__(self, modules: Iterable[Node], *further_kinds: Kind) -> None:
        self._fields = []
        for module in modules:
            kinds = (Kind.CONFIG, Kind.CHILD, Kind.CHILDREN, *ARRAYS, *further_kinds)
            values = field_values(module, *kinds)
            self._fields.append((vars(module), list(values), list(values.values())))

    def still_holds(self) -> bool:
        return all(
            all(map(is_, map(own.get, names), values)) for own, names, values in self._fields
        )


class Snapshot(FieldSnapshot):
    """Notices writes into the arrays too, for modules that are small."""

    def __init__(self, modules: Iterable[Node]) -> None:
        members = list(modules)
        super().__init__(members)
        self._arrays = [array for m in members for array in arrays_of(m, *ARRAYS).values()]
        self.is_small = sum(array.nbytes for array in self._arrays) <= _MOST_BYTES
        self._contents = self._read() if self.is_small else None

    def _read(self) -> list[bytes]:
        return [array.tobytes() for array in self._arrays]

    def still_holds(self) -> bool:
        return super().still_holds() and (not self.is_small or self._read() == self._contents)
