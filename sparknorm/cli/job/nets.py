"""Building a net from the `layers` of a job file."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.cli.job import config
from sparknorm.core import checks
from sparknorm.errors import ConfigError, SparknormError

_LAYERS: dict[str, type[nn.Module]] = {
    name: kind
    for name in nn.__all__
    if inspect.isclass(kind := getattr(nn, name))
    and issubclass(kind, nn.Module)
    and kind not in (nn.Module, nn.Sequential, nn.Graph)
}


def build_net(section: config.Model, row_shape: Shape | None) -> nn.Module:
    """The net of the job's layers. Without a `row_shape`, it takes a raw table."""
    if row_shape is not None:
        return _tensor_net(section.layers or (), row_shape)
    return _table_net(section.layers or [{"type": "TableEncoder"}], section.treatments)


def _tensor_net(layers: Sequence[Mapping[str, Any]], row_shape: Shape) -> nn.Module:
    """Each table has a `type` and that layer's arguments. Input sizes may be left out.

    A layer reads the one before it, or the values named in `inputs`; "input" is the row itself.
    A value has its layer's name, and `outputs` names the parts of a layer that gives several.
    """
    graph = nn.Graph("input")
    values = {"input": nn.TensorType("float", row_shape)}
    for position, table in enumerate(layers, 1):
        try:
            _add(graph, values, dict(table))
        except SparknormError as error:
            raise ConfigError(f"[model] layer {position}: {error}") from None
    branches = any(len(writes) > 1 for _, writes in graph.wiring)
    wired = branches or any("inputs" in table for table in layers)
    return graph if wired else nn.Sequential(*graph)


def begins_with_encoder(layers: Sequence[Mapping[str, Any]]) -> bool:
    return str(layers[0].get("type")).lower() == "tableencoder"


def _table_net(
    layers: Sequence[Mapping[str, Any]], treatments: Mapping[str, str] | None
) -> nn.Module:
    """A TableEncoder and the layers after it, whose input sizes the fit will tell."""
    built = []
    for position, table in enumerate(layers, 1):
        try:
            built.append(_layer(dict(table), (None, None)))
        except SparknormError as error:
            raise ConfigError(f"[model] layer {position}: {error}") from None
    built[0].treatments = {**built[0].treatments, **(treatments or {})}
    return nn.Sequential(*built) if built[1:] else built[0]


def _add(graph: nn.Graph, values: dict[str, nn.TensorType], options: dict[str, Any]) -> None:
    """Append the layer to `graph`, and the types of its outputs to `values`."""
    newest = graph.wiring[-1][1] if graph.wiring else graph.inputs
    reads, writes = _names(options, "inputs") or newest, _names(options, "outputs")
    for name in set(reads) - set(values):
        raise ConfigError(f"no earlier layer is named {name!r}; {checks.suggestion(name, values)}")
    given = tuple(values[name] for name in reads)
    layer = _layer(options, given[0].batch_shape)
    if len(reads) > 1 and not layer.takes_several:
        raise ConfigError(
            f"{layer.label} takes one input, but would get {', '.join(reads)}; "
            "name one of them in its inputs"
        )
    result = layer.output_type(given if layer.takes_several else given[0])
    parts = result if isinstance(result, tuple) else (result,)
    if writes is None and len(parts) > 1:
        stem = layer.name or f"{type(layer).__name__}_{len(graph)}"
        writes = tuple(f"{stem}_{index}" for index in range(len(parts)))
    if writes is not None and len(writes) != len(parts):
        raise ConfigError(f"{layer.label} gives {len(parts)} outputs, but {len(writes)} are named")
    graph.add(layer, reads, writes)
    values.update(zip(graph.wiring[-1][1], parts, strict=True))


def _names(options: dict[str, Any], key: str) -> tuple[str, ...] | None:
    names: tuple[str, ...] | None = checks.checked(
        str(options.get("type")), key, config.one_or_more_names, options.pop(key, None)
    )
    return names


def _layer(options: dict[str, Any], shape: Sequence[int | None]) -> nn.Module:
    name = str(options.pop("type", ""))
    kind = {known.lower(): kind for known, kind in _LAYERS.items()}.get(name.lower())
    if kind is None:
        raise ConfigError(f"unknown type {name!r}; {checks.suggestion(name, _LAYERS)}")
    axis = options.get("channel_axis", options.get("axis", 1))
    channels = (
        shape[axis] if isinstance(axis, int) and -len(shape) <= axis < len(shape) else shape[1]
    )
    sizes = {"num_features": channels, "in_channels": channels, "in_features": shape[-1]}
    for key, parameter in inspect.signature(kind).parameters.items():
        if key in sizes and parameter.default is parameter.empty:
            options.setdefault(key, sizes[key])
    return checks.call_with_options(kind, options, kind.__name__)
