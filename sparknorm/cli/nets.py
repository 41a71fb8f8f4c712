"""Building a net from the `layers` of a job file."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.core import checks
from sparknorm.errors import ConfigError, SparknormError

_LAYERS: dict[str, type[nn.Module]] = {
    name: kind
    for name in nn.__all__
    if inspect.isclass(kind := getattr(nn, name))
    and issubclass(kind, nn.Module)
    and kind not in (nn.Module, nn.Sequential, nn.Graph)
}


def build_net(layers: Sequence[Mapping[str, Any]], row_shape: Shape) -> nn.Module:
    """Each table has a `type` and that layer's arguments. Input sizes may be left out.

    A layer reads the one before it, or the layers named in `inputs`; "input" is the row itself.
    """
    graph = nn.Graph("input")
    values: dict[str, Array] = {"input": np.empty((0, *row_shape), np.float32)}
    for position, table in enumerate(layers, 1):
        options = dict(table)
        reads = options.pop("inputs", None) or list(values)[-1]
        reads = [reads] if isinstance(reads, str) else reads
        try:
            for name in set(reads) - set(values):
                raise ConfigError(
                    f"no earlier layer is named {name!r}; {checks.suggestion(name, values)}"
                )
            given = tuple(values[name] for name in reads)
            layer = _layer(options, given[0].shape)
            graph.add(layer, reads)
            values[graph.wiring[-1][1][0]] = layer.predict(
                given if layer.takes_several else given[0]
            )
        except SparknormError as error:
            raise ConfigError(f"[model] layer {position}: {error}") from None
    return graph if any("inputs" in table for table in layers) else nn.Sequential(*graph)


def _layer(options: dict[str, Any], shape: Shape) -> nn.Module:
    name = str(options.pop("type", ""))
    kind = {known.lower(): kind for known, kind in _LAYERS.items()}.get(name.lower())
    if kind is None:
        raise ConfigError(f"unknown type {name!r}; {checks.suggestion(name, _LAYERS)}")
    axis = options.get("channel_axis", options.get("axis", 1))
    channels = shape[axis] if axis in range(-len(shape), len(shape)) else shape[1]
    sizes = {"num_features": channels, "in_channels": channels, "in_features": shape[-1]}
    for key, parameter in inspect.signature(kind).parameters.items():
        if key in sizes and parameter.default is parameter.empty:
            options.setdefault(key, sizes[key])
    return checks.call_with_options(kind, options, kind.__name__)
