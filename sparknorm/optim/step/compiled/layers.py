"""The kernel calls that each layer of a chain comes down to.

Each value has one buffer. A layer's backward pass finds the gradient of its output in the output's
buffer, and overwrites its input with the input's gradient. That keeps a step's memory in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core.module import Module
from sparknorm.kernels.jit import batch_norm, batch_sums, draws, elementwise, normalization, slopes
from sparknorm.kernels.jit.compiler import read_only
from sparknorm.kernels.jit.native_calls import RowBuffer
from sparknorm.kernels.jit.product import product_bytes
from sparknorm.kernels.jit.program import Program
from sparknorm.kernels.layout import aligned
from sparknorm.kernels.threads import thread_share
from sparknorm.optim.step.buffers import FlatBuffers
from sparknorm.optim.step.compiled.products import MemberProducts, Products
from sparknorm.optim.step.compiled.workspace import Workspace
from sparknorm.optim.step.training_graph import BatchNormReLU

# A layer's output, and the function that appends its backward pass. That function is told whether
# anything reads the gradient of the input.
Appended: TypeAlias = tuple[RowBuffer, Callable[[bool], None]]

# A program has one thread. The plain path, which has several, is faster only once a product is this
# many times the size at which it would first use them.
_HEAD_START = 4


class UnsuitedError(Exception):
    """The layer should take the plain path for this input."""


@dataclass
class ChainBuilder:
    """The programs of a chain, for batches of about `rows`."""

    space: Workspace
    buffers: FlatBuffers
    collective: Collective
    rows: int
    forward: Program = field(default_factory=Program)
    backward: Program = field(default_factory=Program)
    move_statistics: Program = field(default_factory=Program)
    # Each BatchNorm, with the moments of its last batch, and their mean and variance.
    norms: list[tuple[nn.BatchNorm, Array, Array]] = field(default_factory=list)
    # Each of these must get fresh keys before a forward pass.
    row_keys: list[RowBuffer] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.products = Products(self.space.dtype)

    def gradient(self, layer: Module, name: str) -> Array:
        return self.buffers.gradients_by_use(layer, name)[0]

    def commit(self) -> None:
        """What `BatchNorm.record_batch` does, for each norm."""
        self.move_statistics.run(0)
        for layer, moments, batch in self.norms:
            if moments[0]:
                layer.batch_mean, layer.batch_var = batch[0].copy(), batch[1].copy()


@singledispatch
def append_layer(layer: Module, x: RowBuffer, build: ChainBuilder) -> Appended:
    """Append the layer's forward pass to `build.forward`."""
    raise UnsuitedError


@append_layer.register
def _linear(layer: nn.Linear, x: RowBuffer, build: ChainBuilder) -> Appended:
    y = build.space.by_row(layer.out_features)
    return _fully_connected(layer, build.products, x, y, x.width, build)


@append_layer.register
def _ensemble_linear(layer: nn.EnsembleLinear, x: RowBuffer, build: ChainBuilder) -> Appended:
    y, products = build.space.by_row(layer.width), MemberProducts(build.products, len(layer.own))
    return _fully_connected(layer, products, x, y, layer.own[0], build)


def _fully_connected(
    layer: nn.Linear | nn.EnsembleLinear,
    products: Products | MemberProducts,
    x: RowBuffer,
    y: RowBuffer,
    depth: int,
    build: ChainBuilder,
) -> Appended:
    work = product_bytes(y.array[: build.rows], depth)
    if x.width != layer.in_features or thread_share(work // _HEAD_START) > 1:
        raise UnsuitedError
    products.forward(build.forward, x, layer.weight, y)
    if layer.bias is not None:
        build.forward.call(elementwise.add_bias, y, layer.bias)

    def backward(is_read: bool) -> None:
        program = build.backward
        if not layer.frozen:
            if layer.bias is not None:
                sums = build.space.column_sums(program, y)
                program.call(elementwise.copy, sums, build.gradient(layer, "bias"))
            by_weight = build.gradient(layer, "weight")
            products.weight_gradient(program, y, x, build.space.edges, by_weight)
        if is_read:
            products.input_gradient(program, y, layer.weight, x)

    return y, backward


@append_layer.register
def _batch_norm_relu(layer: BatchNormReLU, x: RowBuffer, build: ChainBuilder) -> Appended:
    return _normalized(layer.norm, True, x, build)


@append_layer.register
def _batch_norm(layer: nn.BatchNorm, x: RowBuffer, build: ChainBuilder) -> Appended:
    return _normalized(layer, layer.fuse_relu, x, build)


def _normalized(layer: nn.BatchNorm, relu: bool, x: RowBuffer, build: ChainBuilder) -> Appended:
    space, collective, channels = build.space, build.collective, x.width
    if channels != layer.num_features:
        raise UnsuitedError
    y, stack = space.by_row(channels), space.stack(1 + 3 * channels)
    moments, batch = stack[0], np.zeros((2, channels))
    exact, rounded = np.empty((3, channels)), aligned((5, channels), space.dtype)
    weight = np.ones(channels, space.dtype) if layer.weight is None else layer.weight
    bias = np.zeros(channels, space.dtype) if layer.bias is None else layer.bias

    def merge(left: Array, right: Array) -> Array:
        merged: Array = np.empty_like(moments)
        batch_norm.merge(read_only(left), read_only(right), merged)
        return merged

    build.forward.call(batch_sums.moments, x.given, space.edges, stack)
    if collective.size > 1:
        build.forward.pause_for(lambda: np.copyto(moments, collective.combined(moments, merge)))
    build.forward.call(batch_norm.prepare, moments, float(layer.eps), weight, bias, exact, rounded)
    build.forward.call(normalization.affine_rows, x.given, *rounded[:3], relu, y)
    running = layer.running_mean, layer.running_var
    build.move_statistics.call(batch_norm.record, moments, float(layer.momentum), batch, *running)
    build.norms.append((layer, moments, batch))

    def backward(is_read: bool) -> None:
        program, sums = build.backward, space.stack(2, channels)
        arguments = x.given, y.given, *rounded[:3], relu
        program.call(batch_sums.affine_sums, *arguments, space.edges, sums)
        if collective.size > 1:
            flat = sums[0].reshape(-1)
            program.pause_for(lambda: collective.all_reduce(flat))
        gradients = list(np.empty((2, channels), space.dtype))
        if layer.affine:
            gradients = [build.gradient(layer, name) for name in ("weight", "bias")]
        program.call(batch_norm.prepare_gradient, sums[0], moments, exact, rounded, *gradients)
        # Those span all shards already, and the trainer adds the ranks' gradients up.
        for gradient in gradients if collective.rank else ():
            program.call(elementwise.copy, np.zeros_like(gradient), gradient)
        if is_read:
            program.call(normalization.gradient_rows, *arguments, *rounded[3:], x)

    return y, backward


@append_layer.register
def _relu(layer: nn.ReLU, x: RowBuffer, build: ChainBuilder) -> Appended:
    y = build.space.by_row(x.width)
    build.forward.call(slopes.relu, x.flat, y.flat)
    arguments = x.flat.given, y.flat.given, x.flat
    return y, lambda _: build.backward.call(elementwise.relu_gradient, *arguments)


@append_layer.register
def _leaky_relu(layer: nn.LeakyReLU, x: RowBuffer, build: ChainBuilder) -> Appended:
    return _with_slopes(slopes.leaky_relu, x, build, build.space.dtype.type(layer.negative_slope))


@append_layer.register
def _gelu(layer: nn.GELU, x: RowBuffer, build: ChainBuilder) -> Appended:
    loop = slopes.approximate_gelu if layer.approximate == "tanh" else slopes.exact_gelu
    return _with_slopes(loop, x, build, dtype=np.float64)


@append_layer.register
def _tanh(layer: nn.Tanh, x: RowBuffer, build: ChainBuilder) -> Appended:
    return _with_slopes(slopes.tanh, x, build)


@append_layer.register
def _sigmoid(layer: nn.Sigmoid, x: RowBuffer, build: ChainBuilder) -> Appended:
    return _with_slopes(slopes.sigmoid, x, build, gradient=slopes.sigmoid_gradient)


def _with_slopes(
    loop: Callable[..., None],
    x: RowBuffer,
    build: ChainBuilder,
    *settings: Any,
    dtype: type | None = None,
    gradient: Callable[..., None] = slopes.times,
) -> Appended:
    y, kept = build.space.by_row(x.width), build.space.by_row(x.width, dtype)
    build.forward.call(loop, x.flat, *settings, y.flat, kept.flat)
    return y, lambda _: build.backward.call(gradient, y.flat, kept.flat, x.flat)


@append_layer.register
def _dropout(layer: nn.Dropout, x: RowBuffer, build: ChainBuilder) -> Appended:
    if layer.p == 0:
        return x, lambda _: None
    space = build.space
    y, mask, keys = space.by_row(x.width), space.by_row(x.width), space.by_row(1, np.uint64)
    build.row_keys.append(keys)
    threshold, kept = np.uint64(layer.p * 2**32), space.dtype.type(1 / (1 - layer.p))
    build.forward.call(draws.dropout_mask, keys.flat, threshold, kept, mask)
    build.forward.call(slopes.times, x.flat, mask.flat, y.flat)
    return y, lambda _: build.backward.call(slopes.times, y.flat, mask.flat, x.flat)
