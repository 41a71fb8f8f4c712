"""A picture of the fitted and the new histograms in a report of drift."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from pyspark.sql import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ACROSS = 3
_MOST_BARS = 16


def plot_drift(rows: Sequence[Row], labels: int) -> bytes:
    """As a PNG, with a panel for each row. Its first `labels` values name it."""
    from matplotlib.figure import Figure

    across, down = min(len(rows), _ACROSS), math.ceil(len(rows) / _ACROSS)
    figure = Figure(figsize=(4.4 * across, 3.2 * down), layout="constrained")
    for place, row in enumerate(rows, 1):
        title = ", ".join(f"{label!s:.30}" for label in row[:labels])
        axes = figure.add_subplot(down, across, place, ylabel="share of rows")
        axes.set_title(
            title + ("" if row.psi is None else f": PSI {row.psi:.2f}"), parse_math=False
        )
        _draw_bins(axes, row)
    figure.axes[0].legend()
    figure.savefig(png := io.BytesIO(), format="png", dpi=110)
    return png.getvalue()


def _draw_bins(axes: "Axes", row: Row) -> None:
    counts = np.array([row.fitted_bins, row.new_bins], float)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    nulls = np.array([[row.fitted_null_share], [row.null_share]])
    shares = np.hstack([shares * (1 - nulls), nulls])
    names = [*(row.bin_names or _interval_names(row.bin_edges)), "null"]
    shown = np.sort(np.argsort(-shares.max(axis=0), kind="stable")[:_MOST_BARS])
    shown = shown[shares[:, shown].any(axis=0)]
    places = np.arange(len(shown))
    for offset, name, heights in zip((-0.2, 0.2), ("fitted", "new"), shares, strict=True):
        axes.bar(places + offset, heights[shown], 0.4, label=name)
    ticks = [f"{names[i]:.24}" for i in shown]
    axes.set_xticks(places, ticks, rotation=45, ha="right", fontsize=8, parse_math=False)


def _interval_names(edges: Sequence[float]) -> list[str]:
    """With as many digits as it takes to tell the edges apart."""
    # A bin that leaves out a value begins at the very next float.
    values = [
        min(edge, math.nextafter(edge, -math.inf), key=lambda e: len(repr(e))) for edge in edges
    ]
    digits = next(
        (d for d in range(3, 9) if len({f"{v:.{d}g}" for v in values}) == len(set(values))), 12
    )
    signs = ["≥" if value == edge else ">" for value, edge in zip(values, edges, strict=True)]
    names = [f"{sign} {value:.{digits}g}" for sign, value in zip(signs, values, strict=True)]
    return [f"< {values[0]:.{digits}g}", *names]
