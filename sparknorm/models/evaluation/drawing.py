"""The panels of a report's picture. Users' text is never read as a formula."""

from __future__ import annotations

import io
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from sparknorm.arrays import Array
from sparknorm.errors import ConfigError
from sparknorm.models.evaluation.histogram import Histogram
from sparknorm.models.evaluation.ranking import Ranking

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = {".svg": "svg", ".pdf": "pdf", ".jpg": "jpeg", ".jpeg": "jpeg"}
_SHARES = (-0.02, 1.02)
_LONGEST_NAME = 24
_MOST_BARS = 64


def panels(count: int) -> tuple[Figure, list[Axes]]:
    if not find_spec("matplotlib"):
        raise ConfigError("a plot needs the extra sparknorm[plot]")
    from matplotlib.figure import Figure

    down, across = (2, 2) if count == 4 else (1, count)
    figure = Figure(figsize=(5 * across, 4.2 * down), layout="constrained")
    figure.subplots(down, across, gridspec_kw={"hspace": 0.06, "wspace": 0.05})
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def rendered(figure: Figure, suffix: str = ".png") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=_FORMATS.get(suffix.lower(), "png"), dpi=120)
    return file.getvalue()


def roc(axes: Axes, curves: Sequence[tuple[str, Ranking]]) -> None:
    axes.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    for _, ranking in curves:
        false_positives, false_negatives = ranking.errors()
        axes.plot(false_positives / false_positives[0], 1 - false_negatives / false_negatives[-1])
    names = [f"{_plain(name)}: AUC {ranking.auc():.3f}" for name, ranking in curves]
    if names:
        axes.legend(axes.lines, names, loc="lower right", fontsize=8, edgecolor="none")
    _unit_square(axes)


def precision_and_recall(axes: Axes, curves: Sequence[tuple[str, Ranking]]) -> None:
    axes.set(title="Precision and recall", xlabel="recall", ylabel="precision")
    axes.set(xlim=_SHARES, ylim=_SHARES)
    for _, ranking in curves:
        found, mistaken = np.cumsum(ranking.hits[::-1]), np.cumsum(ranking.others[::-1])
        precision = found / (found + mistaken)
        axes.step(np.append(0, found / found[-1]), np.append(precision[0], precision))
        if len(curves) == 1:
            axes.axhline(precision[-1], linestyle=":", color="gray")


def calibration(axes: Axes, judged: str, rows: Array, confidence: Array, frequency: Array) -> None:
    axes.set(title="Calibration", ylabel="share of rows where it is the label")
    axes.set_xlabel(f"predicted probability of {_plain(judged)}")
    axes.plot(confidence, frequency, linewidth=1)
    axes.scatter(confidence, frequency, 8 + 160 * rows / rows.max(), clip_on=False)
    axes.text(0.98, 0.02, "larger dots hold more rows", ha="right", color="gray", fontsize=8)
    _unit_square(axes)


def confusion(axes: Axes, matrix: pd.DataFrame, class_count: int) -> None:
    counts, names = matrix.to_numpy(), list(map(_plain, matrix.index))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    part = f" of {len(names)} of {class_count:,} classes" if class_count > len(names) else ""
    axes.set(title=f"Confusion{part}", xlabel="prediction", ylabel="label")
    is_wide = len(names) * max(map(len, names)) > 40
    tilt = {"rotation": 45, "ha": "right"} if is_wide else {}
    axes.set_xticks(range(len(names)), names, minor=False, **tilt)
    axes.set_yticks(range(len(names)), names)
    axes.spines[:].set_visible(False)
    size = min(11, 360 / (len(names) * len(f"{counts.max():,}")))
    for (row, column), count in np.ndenumerate(counts):
        ink = "white" if shares[row, column] > 0.55 else "black" if count else "lightgray"
        axes.text(column, row, f"{count:,}", ha="center", va="center", color=ink, fontsize=size)


def labels_by_prediction(axes: Axes, label: str, pairs: Histogram) -> None:
    axes.set(title="Labels against predictions", xlabel="prediction", ylabel=_plain(label))
    order = np.argsort(pairs.counts[:, 0], kind="stable")
    shades = np.log(pairs.counts[order, 0])
    most = shades[-1] or 1
    x, y = pairs.middles[order].T
    axes.scatter(x, y, 12, shades, cmap="Blues", vmin=-1.2 * most, vmax=most, linewidths=0)
    axes.axline((x[-1], x[-1]), slope=1, linestyle=":", color="gray")
    axes.locator_params(axis="x", nbins=5)  # More would overlap for amounts of six digits.


def residuals(axes: Axes, found: Histogram) -> None:
    """A few far residuals would squeeze the rest into one bar, so they are left out."""
    values, counts = found.middles[:, 0], found.counts[:, 0]
    low, high = values[np.searchsorted(np.cumsum(counts) / counts.sum(), [0.002, 0.998])]
    beyond = counts[(values < low) | (values > high)].sum()
    note = f" ({beyond:,} lie further out)" if beyond else ""
    axes.set(title="Residuals", xlabel=f"label less prediction{note}", ylabel="count")
    # Each bar must take a whole number of bins.
    bars = min(_MOST_BARS, 2 * np.sqrt(counts.sum()))
    exponent = np.ceil(np.log2(((high - low) or max(abs(low), 1)) / bars))
    width = 2 ** max(exponent, found.exponent)
    edges = np.arange(np.floor(low / width), np.floor(high / width) + 2) * width
    axes.hist(values, edges.tolist(), weights=counts * (low <= values) * (values <= high))
    axes.axvline(0, linestyle=":", color="gray")
    axes.locator_params(axis="x", nbins=5)


def coverage(axes: Axes, levels: Sequence[float], shares: Array, covered: float) -> None:
    title = f"Coverage: {covered:.1%}, for {max(levels) - min(levels):.1%} intended"
    axes.set(title=title, xlabel="quantile", ylabel="share of labels at or below it")
    axes.plot(levels, shares, marker="o")
    _unit_square(axes)


def _unit_square(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], ":", color="gray")
    axes.set(xlim=_SHARES, ylim=_SHARES)


def _plain(name: str) -> str:
    """Matplotlib would set the text between two dollar signs as a formula."""
    name = " ".join(name.split())
    short = name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    return short.replace("$", r"\$")
