"""`sparknorm inspect`: layers, output shapes, parameter counts and batch-norm health."""

from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.cli import terminal
from sparknorm.core.context import InferenceContext, Pullback, Value, arrays_in
from sparknorm.formats.catalog import Model


class _Shapes(InferenceContext):
    def __init__(self) -> None:
        super().__init__()
        self.found: dict[int, list[list[int]]] = {}

    def call(self, module: nn.Module, x: Value) -> tuple[Value, Pullback]:
        y, pullback = super().call(module, x)
        self.found[id(module)] = [list(array.shape[1:]) for array in arrays_in(y)]
        return y, pullback


def health(layer: nn.BatchNorm) -> dict[str, list[int]]:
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
    module, shapes = model.module, _Shapes()
    shape = model.input_shape
    first = next(
        (
            layer
            for layer in module.modules().values()
            if layer.parameters() and len(layer.modules()) == 1
        ),
        None,
    )
    if (
        shape is None
        and isinstance(first, nn.Linear)
        and not any(isinstance(m, nn.Flatten | nn.Reshape) for m in module.modules().values())
    ):
        shape = (first.in_features,)
    if shape is not None and not module.takes_several:
        shapes.call(module, np.empty((0, *shape), np.float32))
    layers = [
        {
            "path": path,
            "type": type(layer).__name__,
            "name": layer.name,
            "output_shapes": shapes.found.get(id(layer)),
            "parameters": _count(layer),
            "frozen": layer.frozen,
            **({"health": health(layer)} if isinstance(layer, nn.BatchNorm) else {}),
        }
        for path, layer in module.modules().items()
        if len(layer.modules()) == 1
    ]
    return {
        "input_shape": shape,
        "columns": model.job.get("columns"),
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
    hint = "" if found["input_shape"] else "; give --shape to see the output shapes"
    terminal.say(f"{found['parameters']:,} parameters{hint}")


def _health_text(problems: dict[str, list[int]]) -> str:
    parts = [
        f"{len(found)} {kind} ({', '.join(map(str, found[:5]))}{', ...' * (len(found) > 5)})"
        for kind, found in problems.items()
    ]
    return "; ".join(parts) or "healthy"
