"""Validating on the latest rows of a table, and then learning from them too."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sparknorm import nn
from sparknorm.errors import DataError
from sparknorm.nn.tables.choice import Options, choose
from sparknorm.nn.tables.coder import TableCoder
from sparknorm.nn.tables.codings import Binned
from sparknorm.nn.tables.profile import Profile
from sparknorm.optim.fitting.planner import FitRequest, Trained

LATEST_SHARE = 0.1
_BINS = 1000


def latest_rows(
    column: str, profiles: Mapping[str, Profile], share: float
) -> tuple[TableCoder, int]:
    """A coder whose first code rises with the time, and the code that about `share` of rows exceed.

    Rows of one time are never split, and rows without a time count as early.
    """
    problem = f"timeCol: column {column!r} must hold dates, times or numbers, and at least two"
    try:
        (coding,), _ = choose(profiles, Options({}, _BINS, None), {})
    except DataError as error:
        raise DataError(f"{problem}: {error}") from None
    if not isinstance(coding, Binned) or coding.reading == "array" or coding.edge_counts[0] < 2:
        raise DataError(problem)
    counts = coding.counts[: coding.edge_counts[0]]
    later = 1 - np.cumsum(counts)[:-1] / counts.sum()
    coding.medians[0] = coding.edges[0]
    return TableCoder((coding,), "float64"), int(np.abs(later - share).argmin())


def on_all_rows(request: FitRequest, backtest: Trained) -> FitRequest:
    """The fit that follows a backtest. It holds nothing out, and runs as long as was best there."""
    best = min(backtest.history, key=lambda record: record["validation_loss"])
    # A schedule that is cut to a few epochs would hardly train at all.
    epochs = max(int(best["epoch"]), len(backtest.history) // 3)
    if request.settings.get("patience") == 0:
        epochs = len(backtest.history)
    settings = {
        **request.settings,
        "max_epochs": epochs,
        "validation_fraction": None,
        "patience": 0,
    }
    folder = request.settings.get("checkpoint_dir")
    if folder:
        settings["checkpoint_dir"] = f"{folder.rstrip('/')}/all-rows"
    return replace(request, settings=settings)


def with_findings(final: Trained, backtest: Trained) -> Trained:
    """`final` with what only validation tells: the history, members' weights and calibration."""
    ensembles = (
        [layer for layer in fit.module.modules().values() if isinstance(layer, nn.EnsembleMean)]
        for fit in (final, backtest)
    )
    for mine, theirs in zip(*ensembles, strict=True):
        mine.weights = theirs.weights
    return Trained(final.module, backtest.history, backtest.criterion)
