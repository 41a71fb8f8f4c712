"""Exact batch-norm statistics of a data set, found one depth of the net at a time."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any, TypeVar, cast

import numpy as np

from sparknorm.arrays import Array, as_float
from sparknorm.core import checks
from sparknorm.core.context import (
    HaltedError,
    InferenceContext,
    Runnable,
    Value,
    arrays_in,
    map_arrays,
)
from sparknorm.core.fields import Kind, arrays_of
from sparknorm.core.module import Module
from sparknorm.errors import DataError, SparknormWarning
from sparknorm.nn.containers.sequential import Sequential
from sparknorm.nn.norms.batch_norm import BatchNorm
from sparknorm.summaries.exact import ExactMoments

# The float64 input that runs at once. It is small, as the activations may be much wider.
_TILE_BYTES = 1 << 20

# Below this many times eps, a variance is scaled to a deviation under 0.95.
_LEAST_VARIANCE_IN_EPS = 10

T = TypeVar("T")
LayerMoments = dict[str, ExactMoments]


class _Observer(InferenceContext):
    """Stops each branch at its first unfitted layer, whose output is not yet known."""

    def __init__(self, pending: Mapping[int, str]) -> None:
        super().__init__()
        self._pending = pending
        self._prepared: dict[int, Any] = {}
        self.found: LayerMoments = {}

    def prepared(self, module: Runnable, build: Callable[[], T]) -> T:
        if id(module) not in self._prepared:
            self._prepared[id(module)] = build()
        return cast(T, self._prepared[id(module)])

    def observe(self, module: Runnable, x: Array) -> None:
        if isinstance(module, BatchNorm) and (path := self._pending.get(id(module))) is not None:
            rows = np.moveaxis(x, module.channel_axis, -1).reshape(-1, module.num_features)
            known = self.found.get(path)
            self.found[path] = ExactMoments.of(rows) if known is None else known.absorb(rows)
            raise HaltedError


def fitted_layers(net: Module) -> dict[str, BatchNorm]:
    """The batch-norm layers whose statistics may change."""
    return {
        path: layer
        for path, layer in net.modules().items()
        if isinstance(layer, BatchNorm) and not layer.frozen and not layer.use_global_stats
    }


def observe(net: Module, pending: Collection[str], batches: Iterable[Value]) -> LayerMoments:
    """Moments of the inputs of the `pending` layers that no other pending layer feeds.

    It computes in float64, as multiplying a float32 by a constant would blur a deviation that is
    small beside its mean. A row's activations ignore the other rows, and the sums are exact, so
    the result ignores how the rows are ordered and batched.
    """
    net = net.astype(np.float64)
    modules = net.modules()
    observer = _Observer({id(modules[path]): path for path in pending})
    first = net[0] if type(net) is Sequential and len(net) else net
    if type(first) is BatchNorm and any(modules[path] is first for path in pending):
        for batch in batches:  # Nothing is computed before the sums, which take any float.
            first.check_shape(batch.shape)
            with suppress(HaltedError):
                observer.observe(first, as_float(batch))
        return observer.found
    for batch in batches:
        parts = arrays_in(batch)
        rows = max(_TILE_BYTES // max(sum(part[:1].size for part in parts) * 8, 1), 1)
        for start in range(0, len(parts[0]), rows):
            tile = map_arrays(itemgetter(slice(start, start + rows)), batch)
            with suppress(HaltedError):
                observer.call(net, map_arrays(_widened, tile))
    return observer.found


def _widened(values: Array) -> Array:
    return values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values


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
    scaling_inputs = _before_any_weights(fitted)
    while pending:
        found = scan(fitted, list(pending))
        if not found:
            raise DataError(f"no row reached {next(iter(pending.values())).label}")
        for path, moments in found.items():
            layer = pending.pop(path)
            layer.running_mean, layer.running_var = _rounded(moments, ddof, layer)
            if path in scaling_inputs:
                _warn_if_eps_swamps(layer)
            if layer.average_weight is not None:
                # Caffe's files hold statistics times this weight, so it must not stay 0.
                layer.average_weight[0] = max(layer.average_weight[0], 1)
    return fitted


def _rounded(moments: ExactMoments, ddof: int, layer: BatchNorm) -> tuple[Array, Array]:
    """The mean and the variance, if a float64 can hold them."""
    if moments.gaps.any() or not moments.is_finite.all():
        raise DataError(f"the input of {layer.label} overflows or is NaN")
    variance = moments.variance(ddof)
    remedy = "change the unit, or use a Scaler, which takes any"
    if not np.isfinite(variance).all():
        raise DataError(f"the variance of the input of {layer.label} overflows; {remedy}")
    if len(lost := np.flatnonzero((variance == 0) & (moments.lowest < moments.highest))):
        warnings.warn(
            f"{layer.label}: the variance of channel {lost[0]} rounds to 0; {remedy}",
            SparknormWarning,
            stacklevel=4,
        )
    return moments.mean, variance


def _before_any_weights(net: Module) -> set[str]:
    """The layers that see the data in its own unit. Deeper down, a small variance is usual."""
    found = set()
    for path, layer in net.modules().items():
        if isinstance(layer, BatchNorm):
            found.add(path)
        elif arrays_of(layer, Kind.PARAMETER):
            break
    return found


def _warn_if_eps_swamps(layer: BatchNorm) -> None:
    """A constant channel is left out: it gives its bias whatever eps is."""
    variance = layer.running_var
    swamped = np.flatnonzero((variance > 0) & (variance < _LEAST_VARIANCE_IN_EPS * layer.eps))
    if len(swamped):
        worst = swamped[variance[swamped].argmin()]
        warnings.warn(
            f"{layer.label}: eps {layer.eps:g} swamps the variance of {len(swamped)} of "
            f"{len(variance)} channels, so channel {worst} is scaled to a deviation of "
            f"{np.sqrt(variance[worst] / (variance[worst] + layer.eps)):.2g} instead of 1; "
            "give eps=0, or change the unit",
            SparknormWarning,
            stacklevel=4,
        )
