"""Finds the layers that exporters spell out in several nodes, by looking back from the last."""

from typing import NamedTuple

import numpy as np

from sparknorm import kernels, nn
from sparknorm.arrays import Array, Shape
from sparknorm.core.context import Context
from sparknorm.formats.onnx.values import Tensor

ERF = "Erf"

_LONGEST_GELU = 16
# The two forms of GELU differ by 5e-4. Far points rule out a small extra term of a high power.
_POINTS = np.concatenate([np.linspace(-6, 6, 49), [-1e4, -100, -15, 15, 100, 1e4]])


def as_gelu(y: Tensor) -> tuple[nn.GELU, Tensor] | None:
    """A GELU that gives `y`, and its input.

    Libraries order and group its factors in many ways, so the nodes are judged by their values.
    """
    ancestors = [y]
    for member in ancestors:
        if len(ancestors) < _LONGEST_GELU and _is_smooth(member):
            ancestors.extend(x for x in dict.fromkeys(member.sources) if x not in ancestors)
    if not any(x.operator == ERF or isinstance(x.layer, nn.Tanh) for x in ancestors):
        return None
    for x in ancestors[1:]:
        values = _evaluated(y, {x: _POINTS}, ancestors)
        if values is None:
            continue
        for gelu in (nn.GELU("none"), nn.GELU("tanh")):
            if np.allclose(values, _applied(gelu, [_POINTS]), rtol=1e-6, atol=1e-6):
                return gelu, x
    return None


def _is_smooth(y: Tensor) -> bool:
    kinds = (nn.MulConstant, nn.Power, nn.Add, nn.Multiply, nn.Tanh)
    return y.operator == ERF or type(y.layer) in kinds


def _evaluated(y: Tensor, known: dict[Tensor, Array | None], within: list[Tensor]) -> Array | None:
    """`y` as a function of what is `known`, or None if it depends on anything else."""
    if y not in known:
        known[y] = None
        if y in within and _is_smooth(y):
            inputs = [_evaluated(x, known, within) for x in y.sources]
            found = [part for part in inputs if part is not None]
            if len(found) == len(inputs):
                known[y] = _applied(y.layer, found)
    return known[y]


def _applied(layer: nn.Module | None, inputs: list[Array]) -> Array:
    """The layer's output. None stands for Erf, which has no layer."""
    with kernels.engine("numpy"):  # A few points are not worth loading compiled kernels.
        if layer is None:
            return kernels.active().erf(inputs[0])
        x = tuple(inputs) if layer.takes_several else inputs[0]
        return np.asarray(layer.apply(x, Context())[0])


class RowNorm(NamedTuple):
    kind: type[nn.LayerNorm | nn.RMSNorm]
    source: Tensor
    axes: Shape
    eps: float


def as_row_norm(x: Tensor, factor: Tensor) -> RowNorm | None:
    """The norm that x * factor computes, if the factor is 1 / sqrt(mean(x²) + eps)."""
    exponent, eps = 1.0, 0.0
    while isinstance(factor.layer, nn.Power) and factor.layer.scale == 1 and not eps:
        exponent, eps = exponent * factor.layer.power, factor.layer.shift
        factor = factor.sources[0]
    if exponent != -0.5 or eps < 0 or factor.mean_of is None:
        return None
    squares, axes = factor.mean_of
    base, uncentered = _root_of_square(squares), _before_centering(x, axes)
    if base is not None and uncentered is not None and _before_centering(base, axes) is uncentered:
        return RowNorm(nn.LayerNorm, uncentered, axes, eps)
    return RowNorm(nn.RMSNorm, x, axes, eps) if base is x else None


def _root_of_square(y: Tensor) -> Tensor | None:
    layer = y.layer
    if isinstance(layer, nn.Power) and (layer.power, layer.scale, layer.shift) == (2, 1, 0):
        return y.sources[0]
    is_square = isinstance(layer, nn.Multiply) and y.sources == y.sources[:1] * 2
    return y.sources[0] if is_square else None


def _before_centering(y: Tensor, axes: Shape) -> Tensor | None:
    """The tensor x, if `y` is x - mean(x) over these axes."""
    if isinstance(y.layer, nn.Add) and y.layer.coefficients == (1, -1):
        x, mean = y.sources
        return x if mean.mean_of == (x, axes) else None
    return None


def as_group_norm(y: Tensor) -> tuple[nn.GroupNorm, Tensor] | None:
    """A GroupNorm and its input x, if reshaping `y` to the shape of x would give its output.

    PyTorch writes a Reshape into groups, an InstanceNormalization, and that Reshape back.
    """
    norm = y.layer
    if not isinstance(norm, nn.GroupNorm) or not isinstance(y.sources[0].layer, nn.Reshape):
        return None
    x = y.sources[0].sources[0]
    channels = x.row[0] if x.row else None
    scales = np.any(norm.weight != 1) or np.any(norm.bias != 0)
    if (norm.affine and scales) or not channels or channels % norm.groups:
        return None
    return nn.GroupNorm(norm.groups, channels, norm.eps, affine=False), x
