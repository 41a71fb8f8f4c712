"""The plan step that does a run of constants, biases, batch norms, a ReLU and a Normalize."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sparknorm import kernels
from sparknorm.arrays import Array, Shape
from sparknorm.kernels.affine import Affine
from sparknorm.kernels.layout import ChannelLayout
from sparknorm.kernels.norms import Norm, channel_axis


class Stage(NamedTuple):
    """A map of the channels on `axis`, or of every value alike where `axis` is None."""

    line: Affine
    axis: int | None = None


class Pointwise:
    """Stages, then perhaps a norm. `checks` raise the layers' own errors for a wrong shape."""

    def __init__(
        self,
        stages: Sequence[Stage] = (),
        norm: Norm | None = None,
        checks: Sequence[Callable[[Shape], None]] = (),
    ) -> None:
        self.stages = tuple(stages)
        self.norm = norm
        self.checks = tuple(checks)
        self._prepared: tuple[object, list[tuple[Affine, int]]] = (None, [])

    def then(self, following: Pointwise) -> Pointwise | None:
        """One step that does both, if there is one."""
        if self.norm is not None:
            return None
        stages = self.stages + following.stages
        return Pointwise(stages, following.norm, self.checks + following.checks)

    def folded(self, shape: Shape) -> list[tuple[Affine, int]]:
        """The fewest float64 maps, each with its axis, that do the stages to such an input."""
        for check in self.checks:
            check(shape)
        merged: list[Stage] = []
        for line, axis in self.stages:
            axis = None if axis is None else axis % len(shape)
            if merged and not merged[-1].line.relu:
                last = merged[-1]
                if axis is None or last.axis in (None, axis):
                    merged[-1] = Stage(last.line.then(line), last.axis if axis is None else axis)
                    continue
            merged.append(Stage(line, axis))
        return [(line, channel_axis(len(shape)) if axis is None else axis) for line, axis in merged]

    def __call__(self, x: Array) -> Array:
        key = (x.ndim, x.shape[channel_axis(x.ndim) :], x.dtype)
        prepared_for, passes = self._prepared
        if prepared_for != key or any(len(line.scale) != x.shape[axis] for line, axis in passes):
            folded = self.folded(x.shape)
            passes = [(line.rounded(x.shape[axis], x.dtype), axis) for line, axis in folded]
            self._prepared = (key, passes)
        fused = None
        if self.norm is not None and passes and passes[-1][1] == channel_axis(x.ndim):
            passes, fused = passes[:-1], passes[-1][0]
        for line, axis in passes:
            layout = ChannelLayout.of(x, axis)
            x = layout.restore(kernels.active().affine(layout.view(x), line))
        return x if self.norm is None else self.norm.apply(x, fused)
