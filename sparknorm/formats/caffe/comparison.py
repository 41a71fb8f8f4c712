"""A module's settings in Caffe's terms, so that two ways to say one thing compare equal."""

import math
from typing import Any

from sparknorm import nn
from sparknorm.core.fields import Kind, arrays_of, config_of

_POOLS = {nn.MaxPool: "MAX", nn.GlobalMaxPool: "MAX", nn.AvgPool: "AVE", nn.GlobalAvgPool: "AVE"}
_TYPE_NAMES: dict[type, str] = {
    nn.Add: "Eltwise",
    nn.LeakyReLU: "ReLU",
    nn.Linear: "InnerProduct",
    nn.Maximum: "Eltwise",
    nn.MulConstant: "Power",
    nn.Multiply: "Eltwise",
    nn.Tanh: "TanH",
    **dict.fromkeys(_POOLS, "Pooling"),
}
_FIELD_NAMES = {
    "groups": "group",
    "out_channels": "num_output",
    "out_features": "num_output",
    "padding": "pad",
    "use_bias": "bias_term",
}
# What follows from the input, or has no counterpart in a prototxt.
_UNCOMPARED = [
    "name",
    "multipliers",
    "in_channels",
    "in_features",
    "num_features",
    "weight_init",
    "bias_init",
    "inplace",
    "constant",
    "affine",
    "fuse_relu",
    "bias_corrected",
    "keepdims",
    "channel_axis",
]


def type_name(module: nn.Module) -> str:
    """Caffe's name for the kind of layer. A subclass counts as the layer that it extends."""
    ours = next(c for c in type(module).__mro__ if c.__module__.startswith("sparknorm."))
    if ours is nn.Module:
        return type(module).__name__
    return _TYPE_NAMES.get(ours, ours.__name__)


def settings(module: nn.Module) -> dict[str, Any]:
    fields = {
        _FIELD_NAMES.get(name, name): value
        for name, value in config_of(module).items()
        if name not in _UNCOMPARED
    }
    if "pad" in fields:
        fields["pad"] = _pad(module)
    for pool, method in _POOLS.items():
        if isinstance(module, pool):
            fields |= {"pool": method, "global_pooling": "pad" not in fields}
    match module:
        case nn.MaxPool() | nn.AvgPool():
            # Only a stride leaves a remainder to round, and only padding can be counted.
            if module.stride == (1, 1) or module.rounding == "ceil":
                fields["rounding"] = "caffe"
            if fields["pad"] == (0, 0):
                fields.pop("count_include_pad", None)
        case nn.BatchNorm(frozen=True, use_global_stats=None):
            fields["use_global_stats"] = True
        case nn.MulConstant():
            fields |= {"power": 1.0, "scale": module.constant, "shift": 0.0}
        case nn.ReLU():
            fields["negative_slope"] = 0.0
        case nn.Normalize() | nn.PReLU():
            fields["channel_shared"] = module.weight is None or module.weight.size == 1
        case nn.Add():
            scaled = any(coefficient != 1 for coefficient in module.coefficients or ())
            fields |= {"operation": "SUM", "coefficients": module.coefficients if scaled else None}
        case nn.Multiply() | nn.Maximum():
            fields["operation"] = "PROD" if isinstance(module, nn.Multiply) else "MAX"
    return fields


def _pad(module: nn.Module) -> object:
    """The padding, as (height, width) if it is the same on both sides for any image."""
    padding = module.padding
    if padding == "same" and module.stride == (1, 1):
        before, after = zip(module.pads(0, 1), module.pads(1, 1), strict=True)
        padding = before + after
    return padding[:2] if padding[:2] == padding[2:] else padding


def multipliers(module: nn.Module) -> dict[str, float]:
    """Each parameter's lr_mult and decay_mult. A frozen one has only an lr_mult of 0."""
    found = {}
    for name in arrays_of(module, Kind.PARAMETER):
        lr_mult, decay_mult = module.multipliers.get(name, (1.0, 1.0))
        found[f"{name}.lr_mult"] = 0.0 if module.frozen else lr_mult
        if not module.frozen:
            found[f"{name}.decay_mult"] = decay_mult
    if isinstance(module, nn.Normalize) and module.weight is None:
        found["weight.lr_mult"] = 0.0
    return found


def equal(first: object, second: object) -> bool:
    """Whether two settings agree, up to the float32 rounding with which Caffe prints them."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(equal, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-4)
    return first == second
