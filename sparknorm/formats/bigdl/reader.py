"""From BigDL's containers and tables to one flat Sequential or Graph."""

from collections import defaultdict
from collections.abc import Iterator
from graphlib import TopologicalSorter
from typing import TypeAlias

from sparknorm import nn
from sparknorm.errors import FormatError
from sparknorm.files import PathLike
from sparknorm.formats import guards
from sparknorm.formats.bigdl.layers import JOINS, LAYERS, concat
from sparknorm.formats.bigdl.saved import SavedModule
from sparknorm.formats.bigdl.schema import module_message
from sparknorm.formats.bigdl.storage import Storages

# The name of a tensor, a table of these, or None for the output of a layer with a problem.
Activity: TypeAlias = "str | tuple[Activity, ...] | None"

_GRAPHS = ("Graph", "StaticGraph", "DynamicGraph")
_CONTAINERS = ("Sequential", "Concat", "ConcatTable", "ParallelTable", "SelectTable")
_PASS_THROUGH = ("Input", "Identity", "Contiguous")


def load(path: PathLike, weights: PathLike | None = None) -> nn.Module:
    """Read a file written by BigDL's `saveModel`, with the weights file if it was given one.

    A Sequential without tables stays a Sequential, and anything else becomes a Graph. Nested
    containers are flattened. Layers keep their names and their training or evaluation mode.

    Raises:
        FormatError: For a damaged or oversized file, or with a list of all that is unsupported.
    """
    budget = guards.Budget()
    storages = Storages(budget)
    if weights is not None:
        with guards.reading(weights, "a BigDL weights file"):
            storages.add_file(guards.read_file(weights))
    with guards.reading(path, "a BigDL model"):
        content = guards.read_file(path)
        if content.startswith(b"\xac\xed"):
            raise FormatError(
                "this is a serialized Java object; load it in BigDL, and save it with saveModel"
            )
        budget.earn(len(content))
        message = guards.parse(module_message(), content)
        if not message.type:
            raise ValueError("it names no module type")
        for entry in message.entries:
            if entry.key == "global_storage":
                for stored in entry.value.table.entries:
                    storages.add_embedded(stored.value.tensor)
        return _Reader(budget).read(SavedModule(message, storages))


def _input_names(saved: SavedModule) -> list[str]:
    """A name for each input. There are several only after a leading Graph or ParallelTable."""
    members = saved.members()
    if saved.kind == "Sequential" and members:
        return _input_names(members[0])
    if saved.kind in _GRAPHS:
        placeholders = {member.name for member in members if member.kind == "Input"}
        return [name if name in placeholders else "input" for name in saved["inputNames"]]
    return ["input"] * (len(members) if saved.kind == "ParallelTable" else 1)


def _tensors(x: Activity) -> Iterator[str]:
    """The members of a table of tensors."""
    for part in _table(x):
        if not isinstance(part, str):
            raise FormatError("it needs a table of tensors, not of tables")
        yield part


def _table(x: Activity) -> tuple[Activity, ...]:
    if not isinstance(x, tuple) or not x:
        raise FormatError(
            "it needs a table; a model that takes one must be a Graph or start with a ParallelTable"
        )
    return x


def _is_blocked(x: Activity) -> bool:
    return x is None or (isinstance(x, tuple) and None in x)


class _Reader:
    def __init__(self, budget: guards.Budget) -> None:
        self.budget = budget
        self.steps: list[tuple[nn.Module, tuple[str, ...], str]] = []
        self.names: set[str] = set()
        self.problems: dict[str, list[str]] = defaultdict(list)
        self.visited = 0

    def read(self, root: SavedModule) -> nn.Module:
        inputs = tuple(map(self._new_name, _input_names(root)))
        y = self._emit(root, inputs[0] if len(inputs) == 1 else inputs)
        guards.refuse(self.problems)
        outputs = [y] if isinstance(y, str) else list(_tensors(y))
        seen: set[str] = set()
        for index, name in enumerate(outputs):
            if name in seen:
                outputs[index] = self._add(root, nn.Identity(), (name,))
            seen.add(name)
        chain = [*inputs, *(output for _, _, output in self.steps)]
        is_chain = [reads for _, reads, _ in self.steps] == [(name,) for name in chain[:-1]]
        net: nn.Module
        if root.kind not in _GRAPHS and is_chain and outputs == chain[-1:]:
            net = nn.Sequential(*(layer for layer, _, _ in self.steps))
        else:
            net = nn.Graph(inputs, outputs).extend(self.steps)
        net.name = root.message.name if root.message.members and root.message.name else None
        net.is_training = root.message.is_training
        return net

    def _new_name(self, name: str) -> str:
        while name in self.names:
            name = f"{name}_{len(self.names)}"
        self.names.add(name)
        return name

    def _add(self, saved: SavedModule, layer: nn.Module, reads: tuple[str, ...]) -> str:
        self.budget.spend(len(reads))
        if not saved.message.is_training:
            layer.evaluate()
        self.steps.append((layer, reads, self._new_name(saved.name)))
        return self.steps[-1][2]

    def _emit(self, saved: SavedModule, x: Activity) -> Activity:
        self.visited += 1
        if self.visited > guards.MAX_LAYERS:
            raise guards.FatalError(f"it has more than {guards.MAX_LAYERS:,} layers")
        if saved.kind not in (*LAYERS, *JOINS, *_GRAPHS, *_PASS_THROUGH, *_CONTAINERS):
            self.problems[f"the layer {saved.kind}"].append(saved.name)
            return None
        try:
            if saved.kind in LAYERS or saved.kind in JOINS:
                return self._layer(saved, x)
            return self._container(saved, x)
        except guards.FatalError:
            raise
        except guards.DAMAGE as error:
            self.problems[f"{saved.kind}: {error}"].append(saved.name)
            return None

    def _layer(self, saved: SavedModule, x: Activity) -> Activity:
        if saved.kind in JOINS:
            if _is_blocked(x):
                return None
            reads = tuple(_tensors(x))
            layer = JOINS[saved.kind](saved, len(reads))
        else:
            layer = LAYERS[saved.kind](saved)
            if x is None:
                return None
            if not isinstance(x, str):
                raise FormatError("it needs a tensor, not a table")
            reads = (x,)
        layer.name = saved.message.name or None
        return self._add(saved, layer, reads)

    def _container(self, saved: SavedModule, x: Activity) -> Activity:
        members = saved.members()
        match saved.kind:
            case "Sequential":
                for member in members:
                    x = self._emit(member, x)
                return x
            case "ConcatTable":
                return tuple(self._emit(member, x) for member in members)
            case "ParallelTable":
                return tuple(map(self._emit, members, _spread(x, len(members))))
            case "Concat":
                parts = tuple(self._emit(member, x) for member in members)
                join = concat(saved["dimension"])
                join.name = saved.message.name or None
                return None if _is_blocked(parts) else self._add(saved, join, (*_tensors(parts),))
            case "SelectTable":
                return _selected(x, saved["index"])
        return self._graph(saved, x) if saved.kind in _GRAPHS else x

    def _graph(self, saved: SavedModule, x: Activity) -> Activity:
        members = {member.name: member for member in saved.members()}
        if len(members) != len(saved.message.members):
            raise FormatError("two of its layers have the same name")
        names = saved["inputNames"]
        inputs = dict(zip(names, (x,) if len(names) == 1 else _spread(x, len(names)), strict=True))
        values: dict[str, Activity] = {}
        sources: dict[str, list[str]] = {
            name: node.message.sources for name, node in members.items()
        }
        for name in TopologicalSorter(sources).static_order():
            # An edge carries a whole output (-1), or one member of a table.
            edges = saved[f"{name}_edges"]
            incoming = tuple(
                values[source] if edges[source] == -1 else _selected(values[source], edges[source])
                for source in sources[name]
            )
            values[name] = self._emit(
                members[name], inputs[name] if name in inputs else _packed(incoming)
            )
        return _packed(tuple(values[name] for name in saved["outputNames"]))


def _packed(parts: tuple[Activity, ...]) -> Activity:
    return parts[0] if len(parts) == 1 else parts


def _spread(x: Activity, count: int) -> tuple[Activity, ...]:
    if x is not None and len(_table(x)) != count:
        raise FormatError(f"it takes a table of {count}, but gets one of {len(_table(x))}")
    return (None,) * count if x is None else _table(x)


def _selected(x: Activity, index: int) -> Activity:
    if x is None:
        return None
    # BigDL adds a negative index to the length, so -1 is the last member but one.
    position = index + len(_table(x)) if index < 0 else index
    if not 1 <= position <= len(_table(x)):
        raise FormatError(f"a table of {len(_table(x))} has no member {index}")
    return _table(x)[position - 1]
