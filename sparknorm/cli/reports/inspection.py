"""`sparknorm inspect`: layers, output shapes, parameter counts and batch-norm health."""

from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Shape
from sparknorm.cli.io import catalog
from sparknorm.cli.job import terminal
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.layer import Layer
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import in_form_for, output_types
from sparknorm.models.model import Model
from sparknorm.nn.tables.codings import Coding
from sparknorm.nn.tables.encoder import encoder_of


def _output_shapes(net: nn.Module, input_shape: Shape | None) -> dict[int, list[Any]]:
    """The shapes of the rows that each layer gives, by its `id`, as far as they are known."""
    found = {}

    def note(layer: Layer, x: Value, y: Value) -> None:
        if all(kind.shape is not None for kind in arrays_in(y)):
            found[id(layer)] = [list(kind.shape) for kind in arrays_in(y)]

    if net.input_names or not net.takes_several:
        types = net.signature(None if net.takes_several else input_shape or None).inputs.values()
        inputs = in_form_for(net, types)
        output_types(trace(net, inputs), inputs, note)
    return found


def _health(layer: nn.BatchNorm) -> dict[str, list[int]]:
    """Channels that are non-finite, constant in the data, or dead: scaled to nothing."""
    weight = np.ones(layer.num_features) if layer.weight is None else layer.weight
    bias = np.zeros(layer.num_features) if layer.bias is None else layer.bias
    variance = layer.running_var
    broken = ~np.isfinite([weight, bias, layer.running_mean, variance]).all(axis=0) | (variance < 0)
    largest = np.abs(weight[~broken]).max(initial=0)
    kinds = {
        "non-finite": broken,
        "constant": ~broken & (variance <= 1e-6 * layer.eps),
        "dead": ~broken & (np.abs(weight) <= 1e-6 * largest),
    }
    return {name: np.flatnonzero(found).tolist() for name, found in kinds.items() if found.any()}


def summary(model: Model) -> dict[str, Any]:
    module, shape = model.module, model.inputs.shape
    if shape is None and not module.takes_several:
        (declared,) = module.signature().inputs.values()
        shape = None if declared.shape is None or declared.varies else declared.batch_shape[1:]
    shapes = _output_shapes(module, shape)
    layers = [
        {
            "path": path,
            "type": type(layer).__name__,
            "name": layer.name,
            "output_shapes": shapes.get(id(layer)),
            "parameters": _count(layer),
            "frozen": layer.frozen,
            **({"health": _health(layer)} if isinstance(layer, nn.BatchNorm) else {}),
        }
        for path, layer in module.modules().items()
        if isinstance(layer, nn.TableEncoder)
        or (len(layer.modules()) == 1 and not isinstance(layer, Coding))
    ]
    return {
        "input_shape": shape,
        "columns": encoder.columns
        if (encoder := encoder_of(module))
        else catalog.columns_of(model),
        "parameters": _count(module),
        "fingerprint": module.fingerprint(),
        "layers": layers,
    }


def _count(module: nn.Module) -> int:
    return sum(array.size for array in module.parameters().values())


def show(model: Model) -> None:
    found = summary(model)
    rows = [
        (
            layer["name"] or layer["path"],
            layer["type"] + " (frozen)" * layer["frozen"],
            ", ".join("x".join(map(str, shape)) for shape in layer["output_shapes"] or ["?"]),
            f"{layer['parameters']:,}" if layer["parameters"] else "",
            _health_text(layer["health"]) if "health" in layer else "",
        )
        for layer in found["layers"]
    ]
    terminal.show_table(["Layer", "Type", "Output", "Parameters", "Channels"], rows)
    hint = (
        ""
        if found["input_shape"] or encoder_of(model.module)
        else "; give --shape to see the output shapes"
    )
    terminal.say(f"{found['parameters']:,} parameters{hint}")


def _health_text(problems: dict[str, list[int]]) -> str:
    parts = [
        f"{len(found)} {kind} ({', '.join(map(str, found[:5]))}{', ...' * (len(found) > 5)})"
        for kind, found in problems.items()
    ]
    return "; ".join(parts) or "healthy"
