"""Checking a model against a prototxt, layer by layer.

Each of the prototxt's layers goes through the loader's own converter, on stand-in weights, and
the module that results is compared with the model's. So the net need not be runnable.
"""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array, Shape
from sparknorm.errors import ConfigError
from sparknorm.files import PathLike
from sparknorm.formats.caffe.comparison import equal, multipliers, settings, type_name
from sparknorm.formats.caffe.converters import CONVERTERS, convert
from sparknorm.formats.caffe.definition import Definition, Layer
from sparknorm.formats.caffe.fillers import FillerParameter
from sparknorm.formats.caffe.layer_reader import (
    LayerReader,
    UnknownShapeError,
    UnsupportedError,
    WeightBudget,
)
from sparknorm.formats.caffe.report import Finding, Report

# These move only the borders, and ports often change them on purpose.
_BORDER_FIELDS = ("pad", "rounding")
_SEPARATORS = str.maketrans("-/", "__")


def audit(
    net: nn.Module,
    prototxt: PathLike,
    *,
    rename: Mapping[str, str] | None = None,
    ignore_types: Iterable[str] = (),
    ignore_names: Iterable[str] = (),
    phase: str | None = None,
) -> Report:
    """Find each of the prototxt's layers in `net` by name, and compare their settings.

    Data, loss, accuracy, Split and Silence layers are not looked for. Weights and wiring are not
    compared. In names, "-" and "/" equal "_".

    Args:
        rename: The model's name for each of the prototxt's names that differs.
        ignore_types: Caffe's layer types to leave out, such as "Python".
        ignore_names: The prototxt's layer names to leave out, with shell wildcards.
        phase: Which layers count. The default is "TRAIN" for a net in training mode, else "TEST".
    """
    definition = Definition(prototxt, phase or ("TRAIN" if net.is_training else "TEST"))
    types, patterns = ([x] if isinstance(x, str) else list(x) for x in (ignore_types, ignore_names))
    layers = [layer for layer in definition.layers if not layer.is_sink and layer.type != "Split"]
    auditor = _Auditor(net, rename or {})
    findings: list[Finding] = []
    checked = 0
    for layer in layers:
        counts = layer.type not in types and not any(fnmatchcase(layer.name, p) for p in patterns)
        module = auditor.locate(layer)
        if counts:
            checked += 1
            findings += auditor.check(layer, module)
    findings += auditor.leftovers()
    return Report(tuple(findings), checked, len(layers) - checked)


class _ZeroWeights(LayerReader):
    """Reads a layer without its net, with two input channels a group and weights of zero."""

    def width(self, axes: slice, weights_each: int = 1, groups: int = 1) -> int:
        return 2 * groups

    def _fill(self, shape: Shape, filler: FillerParameter) -> Array:
        return np.zeros(shape, np.float32)


class _Auditor:
    def __init__(self, net: nn.Module, rename: Mapping[str, str]) -> None:
        self._rename = {_plain(old): new for old, new in rename.items()}
        self._named: dict[str, list[nn.Module]] = {}
        for path, module in net.modules().items():
            # A net often has the name of one of its layers.
            if module.name and (path or len(net.modules()) == 1):
                self._named.setdefault(_plain(module.name), []).append(module)
        self._sharers: dict[str, nn.Module] = {}
        self._writers: dict[str, nn.Module | None] = {}
        # By batch-norm layer, the parts of it that no layer of the prototxt has yet asked for.
        self._extras: dict[int, set[str]] = {}
        self._batch_norms: list[tuple[Layer, nn.Module]] = []
        self._budget = WeightBudget()

    def locate(self, layer: Layer) -> nn.Module | None:
        """The module of that name, one whose weights it shares, or a BatchNorm that holds it."""
        name = self._rename.get(_plain(layer.name), layer.name)
        namesakes = self._named.get(_plain(name), [])
        module = min(namesakes, key=lambda found: found.name != name, default=None)
        for spec in layer.param_specs():
            if spec.name and module is None:
                module = self._sharers.get(spec.name)
            elif spec.name and module is not None:
                self._sharers.setdefault(spec.name, module)
        before = self._writers.get(layer.bottoms[0]) if len(layer.bottoms) == 1 else None
        if isinstance(before, nn.BatchNorm) and (module is None or module is before):
            extras = self._extras.get(id(before), set())
            if layer.type in extras:
                extras.remove(layer.type)
                module = before
        if isinstance(module, nn.BatchNorm) and layer.type == "BatchNorm":
            parts = {"Scale": module.affine, "ReLU": module.fuse_relu}
            self._extras[id(module)] = {kind for kind, has in parts.items() if has}
        self._writers.update(dict.fromkeys(layer.tops, module))
        return module

    def check(self, layer: Layer, module: nn.Module | None) -> Iterator[Finding]:
        if module is None:
            yield _finding(layer, "layer", layer.type, "missing")
            return
        if layer.type not in CONVERTERS:
            yield _finding(layer, "type", layer.type, "not compared", "warning")
            return
        try:
            reader = _ZeroWeights(layer, [None] * len(layer.bottoms), None, self._budget)
            expected = next(part for part in convert(reader) if part.name)
        except (UnsupportedError, UnknownShapeError):
            yield _finding(layer, "settings", layer.type, "not compared", "warning")
            return
        except ConfigError as error:
            raise layer.message.error(f"{layer.label}: {error}") from None
        layer.message.ignore("loss_weight", "propagate_down", "phase")
        for owner, name in layer.message.unread():
            yield Finding("warning", layer.name, name, "unknown field", None, owner.complaint(name))
        yield from self._compare(layer, expected, module)

    def _compare(self, layer: Layer, expected: nn.Module, module: nn.Module) -> Iterator[Finding]:
        wanted, found = multipliers(expected), multipliers(module)
        if isinstance(module, nn.BatchNorm) and layer.type in ("Scale", "ReLU"):
            held = module.affine if layer.type == "Scale" else module.fuse_relu
            if not held or isinstance(expected, nn.LeakyReLU):
                yield _finding(layer, "type", type_name(expected), "BatchNorm")
            elif layer.type == "Scale":
                wanted, found = (
                    wanted | {"bias_term": expected.use_bias},
                    found | {"bias_term": True},
                )
        elif type_name(expected) != type_name(module):
            yield _finding(layer, "type", type_name(expected), type_name(module))
            return
        else:
            wanted, found = settings(expected) | wanted, settings(module) | found
            if isinstance(expected, nn.BatchNorm):
                self._batch_norms.append((layer, module))
                if expected.affine:
                    wanted["scale_bias"], found["scale_bias"] = True, module.affine
                    self._extras[id(module)].discard("Scale")
        for field, value in wanted.items():
            if field in found and not equal(value, found[field]):
                minor = field in _BORDER_FIELDS
                yield _finding(layer, field, value, found[field], "warning" if minor else "error")

    def leftovers(self) -> Iterator[Finding]:
        """A finding for each scale or ReLU within a BatchNorm that the prototxt lacks."""
        for layer, module in self._batch_norms:
            for kind, field in (("Scale", "scale_bias"), ("ReLU", "fuse_relu")):
                if kind in self._extras[id(module)]:
                    yield _finding(layer, field, False, True)


def _plain(name: str) -> str:
    return name.translate(_SEPARATORS)


def _finding(
    layer: Layer,
    field: str,
    expected: object,
    actual: object,
    severity: Literal["error", "warning"] = "error",
) -> Finding:
    if actual in ("missing", "not compared"):
        problem = "the model has no such layer" if actual == "missing" else "it was not compared"
    else:
        problem = f"{field} is {expected} in the prototxt, but {actual} in the model"
    message = f"{layer.message.place()}: {layer.label}: {problem}"
    return Finding(severity, layer.name, field, expected, actual, message)
