"""Fitting on plain arrays."""

import dataclasses
import inspect
import sys
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sparknorm.arrays import Array
from sparknorm.collective import ALONE, Collective, run_on_threads
from sparknorm.core import checks
from sparknorm.core.context import Value, arrays_in
from sparknorm.core.module import Module
from sparknorm.core.signature import FLOAT
from sparknorm.core.tracing import trace
from sparknorm.core.type_inference import wanted_types
from sparknorm.errors import DataError, ShapeError
from sparknorm.nn.criteria.losses import check_weights
from sparknorm.nn.tables.encoder import encoder_of, taking_codes
from sparknorm.optim.data.hold_out import HoldOut
from sparknorm.optim.data.inputs import training_dtype, training_inputs
from sparknorm.optim.data.row_hash import row_hashes
from sparknorm.optim.data.shard import Rows, RowTypes, Shard
from sparknorm.optim.data.virtual_shards import owners, shard_count, shards_of
from sparknorm.optim.fitting.checkpoint import or_as_stored
from sparknorm.optim.fitting.loop import Fit, FitResult, ProgressCallback
from sparknorm.optim.fitting.settings import FitSettings, options_of
from sparknorm.optim.fitting.trunk import Split, split_trunk


def fit(
    module: Module,
    x: Value,
    target: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    is_validation: ArrayLike | None = None,
    num_workers: int = 1,
    on_progress: ProgressCallback | None = None,
    **options: Any,
) -> FitResult:
    """Train a copy of `module` without Spark, to the bits that `NNClassifier` would reach.

    `x` has the rows, or for a net with several inputs a tuple or a dict of them. It may be a
    pandas frame: of numbers, or of any columns for a net that begins with a `TableEncoder`. A
    `target` of text labels gives the result its `class_names`. The other
    arguments are those of `sparknorm.ml.NNClassifier`. Workers are threads, which serve to test a
    layer's synchronization rather than for speed.
    """
    settings = _settings(options)
    num_workers = checks.checked("fit", "num_workers", checks.integer(1), num_workers)
    has_encoder = encoder_of(module) is not None
    if has_encoder:
        module, x = _coded(module, x, is_validation, settings.seed)
    elif hasattr(x, "iloc") and x.ndim == 2:
        x = _frame_as_inputs(module, x)
    target, class_names = _numbered(target)
    dtype = training_dtype(module)
    x, input_types = training_inputs(module, x, dtype)
    train = partial(_train, settings, target, weights, is_validation, num_workers, on_progress)

    def after_trunk(split: Split) -> FitResult:
        features = split.features(x, settings.batch_size)
        rest, history = train(split.rest, *training_inputs(split.rest, features, dtype), dtype)
        return FitResult(split.joined(rest), history)

    whole = partial(train, module, x, input_types, dtype)
    split = None if has_encoder else split_trunk(module, input_types)
    trained, history = or_as_stored(partial(after_trunk, split), whole) if split else whole()
    trained.class_names = class_names or trained.class_names
    return FitResult(taking_codes(trained, False) if has_encoder else trained, history)


def _settings(options: dict[str, Any]) -> FitSettings:
    """The options, checked here so that an error names `fit`."""
    try:
        inspect.signature(FitSettings).bind(**options)
    except TypeError as error:
        raise TypeError(f"fit: {error}") from None
    known, checked = options_of(FitSettings), partial(checks.checked, "fit")
    return FitSettings(**{k: checked(k, known[k].check, value) for k, value in options.items()})


def _train(
    settings: FitSettings,
    target: Array,
    weights: ArrayLike | None,
    is_validation: ArrayLike | None,
    num_workers: int,
    on_progress: ProgressCallback | None,
    module: Module,
    x: Value,
    input_types: Value,
    dtype: np.dtype[np.floating],
) -> FitResult:
    """Deal the rows to the workers as Spark would, and run them."""
    shards = shard_count(settings.batch_size)
    num_workers = min(num_workers, shards)
    count = len(arrays_in(x)[0])
    rows = Rows(
        x,
        np.asarray(target, np.float64),
        np.ones(count) if weights is None else np.asarray(weights, np.float64),
    )
    held_out = np.zeros(count, bool) if is_validation is None else np.asarray(is_validation, bool)
    _check_rows(rows, held_out)
    hashes = row_hashes(*arrays_in(x), rows.target)
    ordered = np.lexsort((rows.weights, hashes))
    held_out = held_out.copy()
    hold_out = HoldOut(settings.validation_fraction, settings.seed)
    held_out[ordered] = hold_out(hashes[ordered], held_out[ordered])
    ranks = np.take(owners(num_workers, shards), shards_of(hashes[ordered], shards))
    types = RowTypes(dtype, input_types, rows.target.shape[1:])

    def work(collective: Collective) -> FitResult:
        mine = ordered[ranks == collective.rank]
        stores = Shard(types, shards, sys.maxsize), Shard(types, shards, sys.maxsize)
        parts = mine[~held_out[mine]], mine[held_out[mine]]
        for store, chosen in zip(stores, parts, strict=True):
            store.append(rows.select(chosen), hashes[chosen])
        return Fit(module, settings, *stores, collective, on_progress).run()

    return work(ALONE) if num_workers == 1 else run_on_threads(num_workers, work)[0]


def _coded(net: Module, table: Any, held_out: ArrayLike | None, seed: int) -> tuple[Module, Array]:
    """A copy of the net that takes codes, with its encoder fitted if need be, and those codes."""
    from sparknorm.nn.tables.profile import profiles_of
    from sparknorm.nn.tables.raw import column_names

    encoder = encoder_of(net := net.clone())
    assert encoder is not None
    if not encoder.codings:
        kept = None if held_out is None else ~np.asarray(held_out, bool)
        encoder.fit_columns(column_names(table), partial(profiles_of, table, kept), seed)
    return taking_codes(net), encoder.coder().predict(table)


def _frame_as_inputs(net: Module, frame: Any) -> Value:
    if net.takes_several:
        return {name: frame[name].to_numpy() for name in net.input_names or frame if name in frame}
    if wanted_types(trace(net)).kind != FLOAT:
        return frame.iloc[:, 0].to_numpy() if frame.shape[1] == 1 else frame.to_numpy()
    for name, kind in frame.dtypes.items():
        if kind.kind not in "biuf":
            raise DataError(
                f"column {name!r} has the type {kind}, not numbers; to use it, begin the net with "
                "nn.TableEncoder()"
            )
    return frame.to_numpy(np.float64, na_value=np.nan)


def _numbered(target: ArrayLike) -> tuple[Array, tuple[str, ...] | None]:
    """Text labels as their places in sorted order, with that order."""
    values = np.asarray(target)
    are_text = (
        [isinstance(value, str) for value in values.flat] if values.dtype.kind in "OU" else []
    )
    if not any(are_text):
        return values, None
    if not all(are_text):
        raise DataError(f"target holds {values.flat[are_text.index(False)]!r} among text labels")
    names, places = np.unique(values, return_inverse=True)
    return places.reshape(values.shape), tuple(map(str, names))


def _check_rows(rows: Rows, held_out: Array) -> None:
    inputs = arrays_in(rows.x)
    named = [("x", part) for part in inputs]
    named += [("target", rows.target), ("weights", rows.weights), ("is_validation", held_out)]
    for name, array in named:
        if array.shape[:1] != (len(inputs[0]),):
            raise ShapeError(f"{name} has shape {array.shape}, but there are {len(inputs[0])} rows")
        numbers = array if array.dtype == object else [array]
        if not all(isinstance(part, str | bytes) or np.isfinite(part).all() for part in numbers):
            raise DataError(f"{name} holds NaN or infinity")
    if held_out.ndim != 1:
        raise ShapeError(f"is_validation has shape {held_out.shape}; give one flag for each row")
    check_weights(rows.weights)
    if (rows.weights < 0).any():
        raise DataError("weights must not be negative")


def _with_every_option(signature: inspect.Signature) -> inspect.Signature:
    """The signature with the fields of `FitSettings` in place of `**options`."""
    parameter = inspect.Parameter
    options = [
        parameter(
            name,
            parameter.KEYWORD_ONLY,
            default=parameter.empty if option.default is dataclasses.MISSING else option.default,
            annotation=option.annotation,
        )
        for name, option in options_of(FitSettings).items()
    ]
    *own, _ = signature.parameters.values()
    return signature.replace(parameters=[*own[:3], *options, *own[3:]])


vars(fit)["__signature__"] = _with_every_option(inspect.signature(fit))
