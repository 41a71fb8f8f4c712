"""A Caffe net while it is being written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sparknorm.arrays import Array, Shape
from sparknorm.core.layer import Layer
from sparknorm.formats.caffe.layer_reader import UnsupportedError
from sparknorm.formats.caffe.topology import UniqueNames


@dataclass(frozen=True)
class Blob:
    name: str
    shape: Shape | None  # with the batch axis


@dataclass
class Draft:
    """The layers so far as prototxt blocks, their weights by layer, and the names in use."""

    blob_names: UniqueNames
    layer_names: UniqueNames
    layers: list[dict[str, Any]] = field(default_factory=list)
    arrays: dict[str, Sequence[Array]] = field(default_factory=dict)


class LayerWriter:
    """Writes the layers of one module, each reading the result of the last unless told otherwise.

    `shared` is the stem of its blobs' names if the module is used more than once.
    """

    def __init__(
        self, draft: Draft, module: Layer, bottoms: Sequence[Blob], shared: str | None
    ) -> None:
        self._draft = draft
        self._module = module
        self._shared = shared
        self.bottoms = list(bottoms)
        self.tops = [blob.name for blob in bottoms]

    def shape(self, bottom: int = 0) -> Shape:
        if (shape := self.bottoms[bottom].shape) is None:
            raise UnsupportedError("it can be written only with input_shape")
        return shape

    def axis(self, axis: int) -> int:
        """Counted from the front where possible, which every reader understands."""
        shape = self.bottoms[0].shape
        return axis % len(shape) if shape else axis

    def write(
        self,
        kind: str,
        part: str = "",
        *,
        bottoms: Sequence[str] | None = None,
        tops: int = 1,
        arrays: Sequence[Array] = (),
        learned: Sequence[str] = (),
        **fields: Any,
    ) -> str:
        """Add a layer and return its first top.

        The main layer has the module's name, and the others add their `part` to it. `learned`
        names the parameter behind each of the `arrays`, and any beyond those never change.
        """
        stem = self._module.name or type(self._module).__name__.lower()
        name = self._draft.layer_names.fresh(f"{stem}_{part}" if part else stem)
        reads = list(self.tops if bottoms is None else bottoms)
        self.tops = [self._draft.blob_names.fresh(name) for _ in range(tops)]
        specs = [self._spec(key) for key in [*learned, *[None] * (len(arrays) - len(learned))]]
        for index, spec in enumerate(specs if self._shared else ()):
            spec["name"] = f"{self._shared}_{kind}_{index}"
        block = {"name": name, "type": kind, "bottom": reads, "top": self.tops}
        self._draft.layers.append({**block, "param": specs if any(specs) else None, **fields})
        self._draft.arrays[name] = arrays
        return self.tops[0]

    def learn(self, kind: str, part: str = "", **fields: Any) -> None:
        """Add a layer whose blobs are the module's parameters."""
        own = self._module.parameters()
        self.write(kind, part, arrays=list(own.values()), learned=list(own), **fields)

    def _spec(self, parameter: str | None) -> dict[str, Any]:
        if parameter is None or self._module.frozen:
            return {"lr_mult": 0, "decay_mult": 0}
        pair = zip(
            ("lr_mult", "decay_mult"), self._module.multipliers.get(parameter, ()), strict=False
        )
        return {key: value for key, value in pair if value != 1}
