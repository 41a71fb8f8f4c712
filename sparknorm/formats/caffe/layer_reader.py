"""Reading one layer: its fields, the shapes of its inputs, and its weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.errors import ConfigError, FormatError
from sparknorm.formats.caffe.caffemodel import Weights
from sparknorm.formats.caffe.definition import Layer
from sparknorm.formats.caffe.fillers import FillerParameter
from sparknorm.formats.caffe.message import Message, flag

MAX_FILLED_VALUES = 1 << 28

# What a converter gives. Several modules run one after another; exactly one has the layer's name.
Modules = nn.Module | list[nn.Module]


class UnsupportedError(Exception):
    """A layer that cannot be converted, with the reason. All are gathered into one error."""


class UnknownShapeError(ConfigError):
    """A layer's settings depend on the shape of its input, which nobody has given."""


@dataclass
class WeightBudget:
    """How many more weights a net may create beyond its caffemodel's, and the layers seen."""

    values: int = MAX_FILLED_VALUES
    used_layers: set[str] = field(default_factory=set)


class LayerReader:
    """What a converter reads. `shapes` has each bottom's, with the batch axis, or None."""

    def __init__(
        self,
        layer: Layer,
        shapes: Sequence[Shape | None],
        weights: Weights | None,
        budget: WeightBudget,
    ) -> None:
        self.layer = layer
        self.name = layer.name
        self.shapes = shapes
        self.weights = weights
        self.blobs = weights.layers.get(layer.name) if weights else None
        self.specs = layer.param_specs()
        self._frozen = layer.message.get("freeze_learning", flag, False)
        self._budget = budget
        self._taken = 0
        # Layers of one name each get a copy of the same blobs.
        if self.blobs and layer.name in budget.used_layers:
            self.reserve(sum(blob.size for blob in self.blobs))
        budget.used_layers.add(layer.name)

    def param(self, name: str) -> Message:
        block = self.layer.message.child(name)
        block.ignore("engine")
        return block

    def shape(self, bottom: int = 0) -> Shape:
        if (shape := self.shapes[bottom]) is None:
            raise UnknownShapeError(
                f"{self.layer.message.place()}: {self.layer.label} needs the shape of its input, "
                "which the prototxt does not declare: give input_shape, such as (3, 224, 224)"
            )
        return shape

    def axis(self, axis: int) -> int:
        """An axis, counted from the front if the shape is known. It must lie within a row."""
        if shape := self.shapes[0]:
            if not -len(shape) <= axis < len(shape):
                raise ConfigError(f"shape {shape} has no axis {axis}")
            axis %= len(shape)
        if axis == 0:
            raise UnsupportedError("it works along the batch axis, which would mix rows")
        return axis

    def width(self, axes: slice, weights_each: int = 1, groups: int = 1) -> int:
        """The size of some axes of the input. Without its shape, the first blob tells."""
        if self.shapes[0] is None and self.blobs:
            return max(self.blobs[0].size // weights_each, 1) * groups
        return math.prod(self.shape()[axes])

    def channels(self) -> int:
        return self.width(slice(1, 2))

    def take(self, shape: Shape, filler: FillerParameter) -> Array:
        """The layer's next blob: from the caffemodel, or else from the filler."""
        self._taken += 1
        if self.blobs is None:
            self.reserve(math.prod(shape))
            return self._fill(shape, filler)
        index = self._taken - 1
        if index >= len(self.blobs):
            raise self.mismatch(f"needs shape {shape} for blob {index}, but it is missing")
        if _squeezed(self.blobs[index].shape) != _squeezed(shape):
            raise self.mismatch(
                f"needs shape {shape} for blob {index}, but it has shape {self.blobs[index].shape}"
            )
        return self.blobs[index].reshape(shape)

    def _fill(self, shape: Shape, filler: FillerParameter) -> Array:
        return filler.fill(shape)

    def take_all(self) -> list[Array]:
        self._taken = len(self.blobs or ())
        return self.blobs or []

    def reserve(self, values: int) -> None:
        self._budget.values -= values
        if self._budget.values < 0:
            raise ConfigError(
                f"a net may have at most {MAX_FILLED_VALUES:,} weights beyond its caffemodel's"
            )

    def check_all_taken(self) -> None:
        if self.blobs and len(self.blobs) > self._taken:
            shapes = [blob.shape for blob in self.blobs]
            raise self.mismatch(f"needs {self._taken} blobs, but has {len(shapes)}: {shapes}")

    def mismatch(self, problem: str) -> FormatError:
        where = self.weights.path if self.weights else ""
        return FormatError(f"{where}: {self.layer.label} of {self.layer.message.place()} {problem}")

    def with_multipliers(self, module: nn.Module, first: int = 0) -> nn.Module:
        """Give the module's parameters the multipliers of the `param` blocks from `first` on."""
        for index, name in enumerate(module.parameters(), first):
            lr_mult, decay_mult = self.specs[index][:2] if index < len(self.specs) else (1.0, 1.0)
            module.set_multipliers(
                name, lr_mult=0.0 if self._frozen else lr_mult, decay_mult=decay_mult
            )
        return module


def _squeezed(shape: Shape) -> Shape:
    """The shape without outer axes of size 1, which old files and some forks add."""
    inner = np.flatnonzero(np.not_equal(shape, 1))
    return shape[inner[0] : inner[-1] + 1] if len(inner) else ()
