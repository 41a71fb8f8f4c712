"""The steps of a default net for one row, where preparing a kernel's call costs more than it.

Each lays out its operands once. Whatever it does not expect goes to the step that it stands in for.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.core.context import Value
from sparknorm.core.signature import Meaning
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.normalization import affine_rows
from sparknorm.kernels.jit.product import multiply_arrays, thread_scratch
from sparknorm.kernels.shards import checked_edges
from sparknorm.models.serving import loops
from sparknorm.nn.criteria.predictions import Classes
from sparknorm.nn.layers.ensemble import Blocks, EnsembleLinear, EnsembleMean
from sparknorm.plan import Instructions, Pointwise


class _Product(NamedTuple):
    """The operands of `multiply_arrays`. `weight` is a view, so it follows any write."""

    inputs: slice
    weight: Array
    outputs: slice
    steps: Array
    sizes: tuple[int, int, int]
    edges: Array

    @classmethod
    def of(cls, weight: Array, blocks: Blocks) -> "_Product":
        depth, columns = len(weight) // blocks.members, weight.shape[1]
        steps = np.array([[depth, 0, 1], [depth * columns, columns, 1], [columns, columns, 1]])
        sizes, edges = (blocks.members, 1, columns), checked_edges(None, depth)
        return cls(
            blocks.inputs, read_only(weight.reshape(-1)), blocks.outputs, steps, sizes, edges
        )


class RowProducts:
    """Stands in for the layer in a plan, and calls the kernel that the layer calls."""

    def __init__(self, layer: EnsembleLinear) -> None:
        (self._general,) = layer.inference_instructions()
        self._layer, self._shape, self._width = layer, (1, layer.in_features), layer.width
        self._products = [_Product.of(layer.weight[b.inputs], b) for b in layer.blocks()]
        if layer.shared_weight is not None:  # Its product goes behind the others, to be added.
            whole = Blocks(1, slice(sum(layer.own), None), slice(layer.width, None))
            self._products.append(_Product.of(layer.shared_weight, whole))

    def inference_instructions(self) -> Instructions:
        return [self._run]

    def _run(self, x: Array) -> Array:
        layer, width = self._layer, self._width
        if x.shape != self._shape or x.dtype != layer.weight.dtype:
            return np.asarray(self._general(x))
        row, out, scratch = (
            read_only(x.ravel()),
            np.zeros(2 * width, x.dtype),
            thread_scratch(x.dtype),
        )
        for inputs, weight, outputs, steps, sizes, edges in self._products:
            multiply_arrays(row[inputs], weight, out[outputs], steps, sizes, edges, scratch)
        y = out[None, :width]
        if layer.shared_weight is not None:
            y += out[width:]
        if layer.bias is not None:
            y += layer.bias
        return y


class RowMean:
    """Stands in for an `EnsembleMean`. A running sum adds the members in the layer's order."""

    def __init__(self, layer: EnsembleMean) -> None:
        (self._general,) = layer.inference_instructions()
        self._weights = layer.weights[:, None]

    def inference_instructions(self) -> Instructions:
        return [self._run]

    def _run(self, x: Array) -> Array:
        if x.ndim != 2 or len(x) != 1 or x.size % len(self._weights):
            return np.asarray(self._general(x))
        by_member = x.reshape(len(self._weights), -1) * self._weights.astype(x.dtype)
        return np.add.accumulate(by_member)[-1:]


class RowPointwise:
    """Stands in for channel maps without a norm."""

    def __init__(self, general: Pointwise) -> None:
        self._general = general
        self._prepared: tuple[object, list[Affine]] = None, []

    def __call__(self, x: Array) -> Array:
        if x.ndim != 2 or len(x) != 1 or not x.flags.c_contiguous:
            return self._general(x)
        key, affines = self._prepared
        if key != (x.shape, x.dtype):
            folded = self._general.folded(x.shape)
            if any(axis != 1 for _, axis in folded):
                return self._general(x)
            affines = [affine.rounded(x.shape[1], x.dtype) for affine, _ in folded]
            self._prepared = (x.shape, x.dtype), affines
        for affine in affines:
            given, x = read_only(x), np.empty_like(x)
            affine_rows(given, *affine, x)
        return x


class RowClasses(Classes):
    """Stands in for the head of a classifier whose output is read by a softmax."""

    def __call__(self, output: Value) -> Sequence[Array]:
        is_default = self.criterion is None and self.meaning is Meaning.SCORES
        takes_softmax = is_default or type(self.criterion) is nn.CrossEntropy
        is_row = type(output) is np.ndarray and output.shape == (1, output.size) and output.size > 1
        if not (takes_softmax and is_row and self.binary_classes is None):
            return super().__call__(output)
        raw, probabilities = loops.classify(output.ravel())
        columns = raw, probabilities, self._chosen(probabilities)
        return [column for column, wanted in zip(columns, self.wanted, strict=True) if wanted]
