"""Which layer feeds which. Caffe overwrites blobs in place; a Graph writes each value once."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sparknorm.core import checks
from sparknorm.errors import ConfigError
from sparknorm.formats.caffe.definition import Definition, Layer

# How many of a sink's bottoms are the net's results, where not one. The others are targets.
_RESULTS = {"ContrastiveLoss": 2, "MultiBoxLoss": 3, "Silence": 0}


class WiredLayer(NamedTuple):
    layer: Layer
    reads: list[str]
    writes: list[str]

    @property
    def results(self) -> list[str]:
        return self.reads[: _RESULTS.get(self.layer.type, 1)]


class UniqueNames:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 1
        return name


class Topology:
    """The wired layers. A blob's last version keeps its name, and earlier ones are "blob@layer"."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.nodes: list[WiredLayer] = []
        self.sinks: list[WiredLayer] = []
        last_writer = {top: layer for layer in definition.layers for top in layer.tops}
        self.names = UniqueNames([*definition.inputs, *last_writer])
        self._blobs = {name: name for name in definition.inputs}
        for layer in definition.layers:
            reads = [self._read(layer, bottom) for bottom in layer.bottoms]
            if len(set(layer.tops)) < len(layer.tops):
                raise layer.message.error(f"{layer.label} names a top twice", "top")
            writes = [
                top
                if last_writer[top] is layer and top not in definition.inputs
                else self.names.fresh(f"{top}@{layer.name}")
                for top in layer.tops
            ]
            self._blobs.update(zip(layer.tops, writes, strict=True))
            (self.sinks if layer.is_sink else self.nodes).append(WiredLayer(layer, reads, writes))

    def _read(self, layer: Layer, blob: str) -> str:
        if blob not in self._blobs:
            raise layer.message.error(
                f"{layer.label} reads {blob!r}, which no layer before it writes in phase "
                f"{self.definition.phase}; {checks.suggestion(blob[:80], self._blobs)}",
                "bottom",
            )
        return self._blobs[blob]

    def losses(self) -> list[WiredLayer]:
        return [node for node in self.sinks if node.layer.is_loss and node.layer.loss_weight]

    def default_outputs(self) -> list[str]:
        """The outputs: in training what the losses read, and otherwise what no layer reads."""
        if self.definition.phase == "TRAIN" and self.losses():
            return list(dict.fromkeys(value for node in self.losses() for value in node.results))
        used = {value for node in self.nodes for value in node.reads}
        used.update(value for node in self.sinks for value in node.reads[len(node.results) :])
        return [value for node in self.nodes for value in node.writes if value not in used]

    def find(self, name: str) -> str:
        """The last version of the blob of that name, or else the first top of that layer."""
        known = {node.layer.name: node.writes[0] for node in self.nodes if node.writes}
        known |= self._blobs
        if name not in known:
            raise ConfigError(
                f"{self.definition.root.source.name} has no blob or layer {name!r} in phase "
                f"{self.definition.phase}; {checks.suggestion(name, known)}"
            )
        return known[name]

    def needed_for(self, values: Sequence[str]) -> tuple[list[str], list[WiredLayer]]:
        """The inputs and the layers on which these values depend, in order."""
        wanted, nodes = set(values), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.writes):
                wanted.update(node.reads)
                nodes.append(node)
        for sink in self.sinks:
            if not wanted.isdisjoint(sink.writes):
                raise sink.layer.message.error(
                    f"{sink.layer.label} needs labels, so it cannot be part of the graph; "
                    "choose outputs before it"
                )
        return [name for name in self.definition.inputs if name in wanted], nodes[::-1]
