"""An evaluation as one HTML file, which has no script and loads nothing."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import pandas as pd
from pyspark.sql import Row

from sparknorm.cli.reports.drift_plot import plot_drift
from sparknorm.models.evaluation.drawing import rendered
from sparknorm.models.evaluation.report import Report

_MOST_ROWS, _MOST_HISTOGRAMS = 30, 6
# By the usual rule, a PSI from here on is a large change. Its bar is then full.
_LARGE_PSI = 0.25
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2733; background: white;
       max-width: 1000px; margin: 2.5rem auto; padding: 0 1.25rem; overflow-wrap: anywhere }
h1 { font-size: 1.7rem; margin: 0 0 .4rem }
h2 { font-size: 1.2rem; margin: 2.2rem 0 .4rem; border-bottom: 1px solid #dde3ea }
p, dt, th { color: #566372 }
dl { margin: 0 } dd { margin: 0 }
.facts { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem }
.figures { display: flex; flex-wrap: wrap; gap: .6rem; margin: 1.5rem 0 }
.figures div { flex: 1 0 auto; padding: .6rem .9rem; background: #f1f5f9; border-radius: 6px }
.figures dt { font-size: .85rem } .figures dd { font-size: 1.45rem; font-weight: 600 }
.remark { color: inherit; background: #fff6df; padding: .5rem .9rem; border-radius: 6px }
img { width: 100%; margin-top: 1rem }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #eef1f5 }
th, td + td { overflow-wrap: normal } th { font-weight: 500 } tr > :first-child { text-align: left }
td:first-child { width: 22% } .remark::first-letter { text-transform: uppercase }
.bar { min-width: 8rem; width: 28% } .bar:nth-last-child(2) { width: 65% }
.bar div { height: .7rem; background: #1f77b4; border-radius: 2px }
"""


def evaluation_page(
    report: Report,
    facts: Mapping[str, str],
    drift: Sequence[Row] = (),
    importance: pd.DataFrame | None = None,
) -> bytes:
    """The page of a report.

    Args:
        facts: What to say under the title, such as the model's path.
        drift: The rows of a report of drift, with their bins.
        importance: A frame of `column` and `importance`.
    """
    title = escape(f"Evaluation: {report.label}")
    figures = (f"<div>{_term(*pair)}</div>" for pair in report.shown_metrics().items())
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        f'<dl class="facts">{"".join(_term(*pair) for pair in facts.items())}</dl>',
        f'<dl class="figures">{"".join(figures)}</dl>',
        *(f'<p class="remark">{escape(remark)}</p>' for remark in report.remarks()),
        _image(rendered(report.figure()), "Plots of the predictions against the labels"),
        *(() if importance is None else _importance(importance)),
        *(_drift(drift) if drift else ()),
        "</body></html>",
    ]
    return "\n".join(parts).encode(errors="replace")


def _importance(frame: pd.DataFrame) -> list[str]:
    pairs = sorted(zip(frame["column"], frame["importance"], strict=True), key=lambda p: -p[1])
    most = max([0, *frame["importance"]]) or 1
    rows = [(column, value / most, [f"{value:.3g}"]) for column, value in pairs]
    return [
        "<h2>Importance</h2>",
        "<p>How far each column moves the prediction, or a classifier's log-odds, on average.</p>",
        _table(["Importance"], rows),
    ]


def _drift(rows: Sequence[Row]) -> list[str]:
    # A column that has lost all its values has no PSI, and is the worst of all.
    rows = sorted(rows, key=lambda row: (row["count"] > 0, -(row.psi or 0)))
    shown = {
        "psi": ("PSI", ".3f"),
        "mean_shift": ("Shift", "+.2f"),
        "fitted_null_share": ("Nulls in training", ".1%"),
        "null_share": ("Nulls here", ".1%"),
        "unseen_share": ("Unseen", ".1%"),
    }
    lines = []
    for row in rows:
        cells = ["" if row[key] is None else format(row[key], shown[key][1]) for key in shown]
        lines.append((row.column, (row.psi or 0) / _LARGE_PSI, cells))
    binned = [row for row in rows if row.new_bins][:_MOST_HISTOGRAMS]
    return [
        "<h2>Drift</h2>",
        f"<p>How these rows differ from the training rows. A PSI of {_LARGE_PSI} fills the bar, "
        "and is a large change. Shift is that of the mean, in standard deviations.</p>",
        _table([heading for heading, _ in shown.values()], lines),
        _image(plot_drift(binned, 1), "Histograms of the columns that differ most")
        if binned
        else "",
    ]


def _table(headings: Iterable[str], rows: Sequence[tuple[str, float, Sequence[str]]]) -> str:
    """Each row has a column's name, the length of its bar from 0 to 1, and its cells."""
    lines = ["<th>Column</th><th></th>" + "".join(f"<th>{name}</th>" for name in headings)]
    for column, length, cells in rows[:_MOST_ROWS]:
        bar = f'<td class="bar"><div style="width: {min(max(length, 0), 1):.1%}"></div></td>'
        lines.append(f"<td>{escape(str(column))}</td>{bar}<td>{'</td><td>'.join(cells)}</td>")
    more = f"<p>These are the first {_MOST_ROWS} of {len(rows):,}.</p>" if rows[_MOST_ROWS:] else ""
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>{more}"


def _term(name: str, text: str) -> str:
    return f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>"


def _image(png: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
