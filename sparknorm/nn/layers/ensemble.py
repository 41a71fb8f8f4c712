"""Layers for several nets, the members, that lie side by side in one matrix and run as one."""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from sparknorm import kernels
from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import Context, Pullback, Value, unread_gradient
from sparknorm.core.fields import Size, buffer, config, parameter, size
from sparknorm.core.initializers import Initializer, fan_in_uniform
from sparknorm.core.module import Module
from sparknorm.core.signature import TensorType
from sparknorm.errors import ConfigError, ShapeError
from sparknorm.internal import internal


class Blocks(NamedTuple):
    """Neighbouring members with equally many inputs, and the columns that they read and write."""

    members: int
    inputs: slice
    outputs: slice

    def of_columns(self, matrix: Array, columns: slice) -> Array:
        """A (members, rows, columns of one) view."""
        each = (columns.stop - columns.start) // self.members
        return matrix[:, columns].reshape(len(matrix), self.members, each).swapaxes(0, 1)

    def of_weight(self, weight: Array) -> Array:
        """A (members, inputs, outputs) view."""
        return weight[self.inputs].reshape(self.members, -1, weight.shape[1])


def _by_fan_in(layer: "EnsembleLinear") -> Initializer:
    return fan_in_uniform(max(layer.shared + sum(layer.own) // len(layer.own), 1))


class EnsembleLinear(Module):
    """A fully connected layer for each member. Their outputs are concatenated.

    The input has each member's own features in turn, and then any that all members read. `weight`
    has a row for each of the former, and `shared_weight` for each of the latter.

    Args:
        own: For each member, how many features it alone reads.
        out_features: How many outputs each member has.
        sparsity: For each member, the strength of a group lasso. After each step of Adam, the
            root mean square of its weights for each feature falls by this times the learning
            rate. So a feature whose gradients are mostly noise keeps no weight.
    """

    in_features: Size = size(-1)
    own: tuple[int, ...] = config(checks.sequence(checks.integer(0)))
    out_features: int = config(checks.integer(1))
    use_bias: bool = config(checks.flag, default=True, alias="bias")
    sparsity: tuple[float, ...] = config(
        checks.sequence(checks.number(0)), default=(), kw_only=True, omit_default=True
    )
    weight: Array = parameter(lambda m: (sum(m.own), m.out_features), initial=_by_fan_in)
    shared_weight: Array | None = parameter(
        lambda m: (m.shared, m.width) if m.shared else None, initial=_by_fan_in
    )
    bias: Array | None = parameter(lambda m: (m.width,) if m.use_bias else None, initial=0)

    def validate(self) -> None:
        if not self.own or len(self.sparsity) not in (0, len(self.own)):
            raise ConfigError(f"{self.label}: own and sparsity need a number for each member")

    @property
    @internal
    def shared(self) -> int:
        return max((self.in_features or 0) - sum(self.own), 0)

    @property
    @internal
    def width(self) -> int:
        return len(self.own) * self.out_features

    def output_type(self, x: TensorType) -> TensorType:
        self._check(x.batch_shape)
        return x.reshaped((x.batch_shape[0], self.width))

    def _check(self, shape: tuple[int, ...]) -> None:
        expected = sum(self.own) + self.shared
        if shape[1:] != (expected,):
            raise ShapeError(f"{self.label}: expected rows of {expected} features, got {shape}")

    @internal
    def blocks(self) -> Iterator[Blocks]:
        read = written = 0
        for inputs, run in groupby(self.own):
            members = len(list(run))
            reads, writes = members * inputs, members * self.out_features
            if reads:
                yield Blocks(members, slice(read, read + reads), slice(written, written + writes))
            read, written = read + reads, written + writes

    @internal
    def shrink(self, rate: float) -> None:
        """What `sparsity` does after a step at this learning rate."""
        cuts = np.array(self.sparsity) * (rate * math.sqrt(self.out_features))
        by_group = {
            "weight": np.repeat(cuts, self.own),
            "shared_weight": np.tile(cuts, self.shared),
        }
        for name, cut in by_group.items():
            if cut.any():
                groups = getattr(self, name).reshape(-1, self.out_features)
                norms = np.sqrt(kernels.active().sum_along(np.square(groups)[:, :, None])[:, 0])
                kept = np.maximum(norms - cut * self.multipliers.get(name, (1, 1))[0], 0)
                groups *= (kept / np.where(norms > 0, norms, 1)).astype(groups.dtype)[:, None]

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        self._check(x.shape)
        x, multiply, first_shared = np.ascontiguousarray(x), kernels.active().matmul, sum(self.own)
        weight = self.weight.astype(x.dtype, copy=False)
        shared, blocks = x[None, :, first_shared:], list(self.blocks())
        y = (np.empty if all(self.own) else np.zeros)((len(x), self.width), x.dtype)
        for b in blocks:
            multiply(b.of_columns(x, b.inputs), b.of_weight(weight), b.of_columns(y, b.outputs))
        if self.shared_weight is not None:
            shared_weight = self.shared_weight.astype(x.dtype, copy=False)[None]
            from_shared = np.empty_like(y)
            multiply(shared, shared_weight, from_shared[None])
            y += from_shared
        if self.bias is not None:
            y += self.bias

        def pullback(g: Array) -> Value:
            g, edges = np.ascontiguousarray(g, x.dtype), ctx.shard_edges(len(x))
            if not self.frozen:
                by_own = np.empty_like(weight)
                for b in blocks:
                    factors = b.of_columns(x, b.inputs).swapaxes(1, 2), b.of_columns(g, b.outputs)
                    multiply(*factors, b.of_weight(by_own), edges)
                ctx.accumulate(self, "weight", by_own)
            if self.shared and not self.frozen:
                by_shared = np.empty_like(shared_weight)
                multiply(shared.swapaxes(1, 2), g[None], by_shared, edges)
                ctx.accumulate(self, "shared_weight", by_shared[0])
            if self.use_bias:
                ctx.accumulate_sum(self, "bias", g)
            if not ctx.wants_gradient(x):
                return unread_gradient(x)
            dx = np.empty_like(x)
            for b in blocks:
                transposed = b.of_weight(weight).swapaxes(1, 2).copy()
                multiply(b.of_columns(g, b.outputs), transposed, b.of_columns(dx, b.inputs))
            if self.shared:
                transposed = shared_weight.swapaxes(1, 2).copy()
                multiply(g[None], transposed, dx[None, :, first_shared:])
            return dx

        return y, pullback


class EnsembleMean(Module):
    """The members' weighted mean, from (rows, members * outputs) to (rows, outputs).

    Where it ends a net, a fit trains each member on its own loss, and not on that of the mean.
    Members that learn apart make different errors, which the mean cancels. The `weights` begin
    equal. After each epoch, a fit with validation rows gives the better members more.
    """

    members: int = config(checks.integer(1))
    weights: Array = buffer(lambda m: (m.members,), initial=lambda m: 1 / m.members)

    def output_type(self, x: TensorType) -> TensorType:
        return x.reshaped((x.batch_shape[0], self.outputs(x.batch_shape)))

    @internal
    def outputs(self, shape: tuple[int, ...]) -> int:
        """How many outputs each member has in a batch of this shape."""
        if len(shape) != 2 or shape[1] % self.members:
            raise ShapeError(f"{self.label}: cannot split {shape} among {self.members} members")
        return shape[1] // self.members

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        outputs = self.outputs(x.shape)
        factors = np.repeat(self.weights.astype(x.dtype), outputs)
        by_member = (x * factors).reshape(len(x), self.members, outputs).swapaxes(0, 1)
        # NumPy's own sum would choose its order by the shape of the batch.
        total = sum(by_member[1:], start=by_member[0])
        return total, lambda g: np.tile(g, self.members) * factors
