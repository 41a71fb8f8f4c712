"""Pictures of a fit's history, and of a model's predictions."""

import io
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.cli.reports.metrics import ClassMetrics
from sparknorm.optim.fitting.settings import History

_MOST_CLASSES = 12
_PANELS = {
    "loss": ("loss", "validation_loss"),
    "accuracy": ("validation_accuracy",),
    "rows per second": ("rows_per_second",),
}


def plot_curves(history: History) -> bytes:
    """As a PNG."""
    from matplotlib.figure import Figure

    panels = {title: keys for title, keys in _PANELS.items() if keys[0] in history[0]}
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="constrained")
    epochs = [record["epoch"] for record in history]
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place, title=title, xlabel="epoch")
        for key in filter(history[0].__contains__, keys):
            label = "validation" if key.startswith("validation") else "training"
            axes.plot(epochs, [record[key] for record in history], marker=".", label=label)
        axes.locator_params(axis="x", integer=True)
        axes.legend()
    return _as_png(figure)


def plot_classes(found: ClassMetrics) -> bytes:
    """The ROC curves and the confusion matrix of the most frequent classes, as a PNG."""
    figure, (roc, cells) = _two_panels()
    shown = found.most_frequent(_MOST_CLASSES)
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    roc.plot([0, 1], [0, 1], ":", color="gray")
    ranked = [place for place in shown if place in found.curves]
    lines = [roc.plot(*found.curves[place].T)[0] for place in ranked]
    roc.legend(
        lines, [f"{_plain(found.name(p))}: {found.areas[p]:.3f}" for p in ranked], fontsize=7
    )
    matrix, names = np.array(found.matrix(shown)), [_plain(found.name(p)) for p in shown]
    cells.imshow(matrix, cmap="Blues", vmin=0, vmax=1.6 * matrix.max())
    cells.set(title="confusion matrix", xlabel="prediction", ylabel="label")
    cells.set_xticks(range(len(names)), names, rotation=45, ha="right")
    cells.set_yticks(range(len(names)), names)
    for (row, column), count in np.ndenumerate(matrix):
        cells.text(column, row, f"{count:,}", ha="center", va="center", fontsize=7)
    return _as_png(figure)


def plot_errors(pairs: Array) -> bytes:
    """Predictions against labels, and a histogram of their differences, as a PNG."""
    figure, (points, errors) = _two_panels()
    labels, predictions = pairs[np.isfinite(pairs).all(axis=1)].T
    points.plot(labels, predictions, ".", markersize=3, alpha=0.4)
    points.plot(*[[labels.min(), labels.max()]] * 2, ":", color="gray")
    points.set(title="predictions", xlabel="label", ylabel="prediction")
    errors.hist(predictions - labels, bins=50)
    errors.set(title="errors", xlabel="prediction less label", ylabel="rows of a sample")
    return _as_png(figure)


def _two_panels() -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    return figure, figure.subplots(1, 2)


def _plain(name: str) -> str:
    """Matplotlib would set the text between two dollar signs as a formula."""
    return name[:24].replace("$", r"\$")


def _as_png(figure: Any) -> bytes:
    figure.savefig(png := io.BytesIO(), format="png", dpi=120)
    return png.getvalue()
