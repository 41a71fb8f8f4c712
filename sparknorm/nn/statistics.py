"""Exact batch-norm statistics of a data set, found one depth of the net at a time."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core import checks
from sparknorm.core.context import HaltedError, InferenceContext
from sparknorm.core.module import Module
from sparknorm.errors import DataError, SparknormWarning
from sparknorm.moments import Moments
from sparknorm.nn.batch_norm import BatchNorm

# Of float64 input. Wider activations than the input's then still fit the cache, or at least memory.
_TILE_BYTES = 1 << 20

T = TypeVar("T")
LayerMoments = dict[str, Moments]


class _Observer(InferenceContext):
    """Stops each branch at its first unfitted layer, whose output is not yet known."""

    def __init__(self, pending: Mapping[int, str]) -> None:
        super().__init__()
        self._pending = pending
        self._prepared: dict[int, Any] = {}
        self.found: LayerMoments = {}

    def prepared(self, module: Module, build: Callable[[], T]) -> T:
        if id(module) not in self._prepared:
            self._prepared[id(module)] = build()
        return cast(T, self._prepared[id(module)])

    def observe(self, module: Module, x: Array) -> None:
        if isinstance(module, BatchNorm) and (path := self._pending.get(id(module))) is not None:
            merge_into(self.found, {path: module._moments(x)})
            raise HaltedError


def merge_into(total: LayerMoments, part: Mapping[str, Moments]) -> None:
    for path, moments in part.items():
        total[path] = total[path].merge(moments) if path in total else moments


def fitted_layers(net: Module) -> dict[str, BatchNorm]:
    """The batch-norm layers whose statistics may change."""
    return {
        path: layer
        for path, layer in net.modules().items()
        if isinstance(layer, BatchNorm) and not layer.frozen and not layer.use_global_stats
    }


def observe(net: Module, pending: Collection[str], batches: Iterable[Array]) -> LayerMoments:
    """Moments of the inputs of the `pending` layers that no other pending layer feeds.

    It computes in float64: BLAS rounds float32 differently for each batch size, and multiplying
    by a constant would blur a deviation that is small beside its mean.
    """
    net = net.astype(np.float64)
    modules = net.modules()
    observer = _Observer({id(modules[path]): path for path in pending})
    for batch in batches:
        rows = max(_TILE_BYTES // max(batch[:1].size * 8, 1), 1)
        for start in range(0, len(batch), rows):
            with suppress(HaltedError):
                observer.call(net, batch[start : start + rows].astype(np.float64, copy=False))
    return observer.found


def fit_by_depth(
    net: Module, scan: Callable[[Module, list[str]], LayerMoments], ddof: int
) -> Module:
    """A copy of `net` with exact statistics. `scan` runs `observe` over all the data, once."""
    ddof = checks.checked("fit_statistics", "ddof", checks.integer(0), ddof)
    fitted = net.clone()
    pending = fitted_layers(fitted)
    if not pending:
        warnings.warn(
            f"{net.label} has no statistics to fit: that needs a BatchNorm layer that is not "
            "frozen and whose use_global_stats is not True",
            SparknormWarning,
            stacklevel=3,
        )
    while pending:
        found = scan(fitted, list(pending))
        if not found:
            raise DataError(f"no row reached {next(iter(pending.values())).label}")
        for path, moments in found.items():
            layer = pending.pop(path)
            if not np.isfinite(moments.pack()).all():
                raise DataError(f"the input of {layer.label} overflows or is NaN")
            layer.running_mean, layer.running_var = moments.mean, moments.variance(ddof)
            if layer.average_weight is not None:
                # Caffe's files hold statistics times this weight, so it must not stay 0.
                layer.average_weight[0] = max(layer.average_weight[0], 1)
    return fitted
