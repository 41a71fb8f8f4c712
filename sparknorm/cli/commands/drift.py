"""`sparknorm drift`."""

import math
from functools import reduce
from importlib.util import find_spec
from operator import or_

from pyspark.sql import Column, DataFrame, Row, SparkSession
from pyspark.sql import functions as sf

from sparknorm.cli.commands import scalers
from sparknorm.cli.io import catalog
from sparknorm.cli.io.tables import read_features
from sparknorm.cli.io.writing import optional_table, write_output
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.failures import cause_of
from sparknorm.cli.job.session import open_session
from sparknorm.cli.reports.drift_plot import plot_drift
from sparknorm.errors import ConfigError, DataError
from sparknorm.files import located, write_atomically
from sparknorm.frames.drift import BIN_COLUMNS
from sparknorm.nn.tables.encoder import encoder_of
from sparknorm.spark.columns.sources import quoted
from sparknorm.spark.statistics.table_drift import table_drift

# 1 is an error, and 2 a mistake in the flags.
_DRIFTED = 3
# Without drift, how often chance may raise an alarm for one row of a report, and for any.
_CHANCE_OF_ONE, _CHANCE_OF_ANY = 0.001, 0.01
_MOST_PANELS = 12
# The heading and the format of each measure.
_SHOWN = {
    "count": ("Values", ","),
    "psi": ("PSI", ".3f"),
    "mean_shift": ("Shift", "+.2f"),
    "deviation_ratio": ("Ratio", ".2f"),
    "null_share": ("Nulls", ".1%"),
    "unseen_share": ("Unseen", ".1%"),
}


def run(job: config.Job) -> int:
    """Print the report, and give the exit code."""
    # The job file of a fit or a training names the model that it saved, and a table of its own.
    fitted = job.output.model or job.fit.update
    saved = None if "model.path" in job.flagged else fitted
    path = config.required(saved or job.model.path, "[model] path", "--model")
    source_path = config.required(job.input.path, "[input] path", "--input")
    spark = open_session(job.spark, input_path=source_path)
    if job.drift.plot:
        if not find_spec("matplotlib"):
            raise ConfigError("--plot needs the extra sparknorm[plot]")
        catalog.check_free([located(job.drift.plot)], overwrite=True)
        catalog.check_replaceable(located(job.drift.plot))
    target = None if fitted and "output.path" not in job.flagged else optional_table(spark, job)
    with terminal.working("measuring the drift"):
        report = _report(spark, job, path, source_path)
    limits = job.drift
    total = report.count()
    if not total:
        raise DataError(f"{source_path} has no rows")
    passed = _passed(limits, min(_CHANCE_OF_ONE, _CHANCE_OF_ANY / total))
    is_doubtful = _passed(limits, math.inf) & ~passed
    ((drifted, doubtful),) = report.agg(sf.count_if(passed), sf.count_if(is_doubtful)).collect()
    labels = report.columns[: report.columns.index("column") + 1]
    badness = [passed, _index(), sf.abs("mean_shift")]
    ranked = report.orderBy(*(key.desc() for key in badness), *map(quoted, labels))
    worst = ranked.limit(limits.top).collect()
    headings = [*labels[:-1], "Column", *(heading for heading, _ in _SHOWN.values())]
    terminal.show_table(headings, [_cells(row, len(labels)) for row in worst])
    if total > len(worst):
        terminal.say(f"These are the worst {len(worst)} of {total:,}; --output saves them all.")
    if target:
        write_output(job, report.drop(*BIN_COLUMNS), target)
    binned = [row for row in worst if row.new_bins]
    if binned and find_spec("matplotlib"):
        _draw(binned[:_MOST_PANELS], len(labels), limits.plot, path)
    if doubtful:
        terminal.complain(
            "note", f"{doubtful:,} of {total:,} have too few values to tell their drift from chance"
        )
    if drifted:
        terminal.say(f"Drift: {drifted:,} of {total:,} are past a limit.")
    return _DRIFTED if drifted else 0


def _report(spark: SparkSession, job: config.Job, path: str, source_path: str) -> DataFrame:
    given = catalog.open_model(located(path)) if located(path).exists() else None
    if given is not None and encoder_of(given.module) is not None:
        features = read_features(spark, config.Model(), job.input, source_path, given)
        return table_drift(given.module, features.table.df)
    model = scalers.opened(job, path)
    rows = scalers.rows_for(spark, job.input, source_path, model.module, to_learn_from=True)
    return model.drift(rows, bins=True)


def _index() -> Column:
    """A column that has lost all its values counts as the worst of all."""
    is_emptied = (sf.col("count") == 0) & (sf.col("fitted_null_share") < 1)
    return sf.when(is_emptied, math.inf).otherwise(sf.col("psi"))


def _passed(limits: config.Drift, chance: float) -> Column:
    """Whether a row of the report is past any limit. An index or a shift must be beyond chance."""
    index = sf.when(sf.col("psi_p_value") < chance, _index())
    shift = sf.when(sf.col("shift_p_value") < chance, sf.abs("mean_shift"))
    measures = [
        (index, limits.threshold),
        (shift, limits.max_shift),
        (sf.col("null_share"), limits.max_null_share),
        (sf.col("unseen_share"), limits.max_unseen_share),
    ]
    tests = [value > limit for value, limit in measures if limit is not None]
    return sf.coalesce(reduce(or_, tests, sf.col("count") < 0), sf.lit(False))


def _cells(row: Row, labels: int) -> list[object]:
    measures = (
        "" if row[name] is None else format(row[name], how) for name, (_, how) in _SHOWN.items()
    )
    return [*("null" if label is None else label for label in row[:labels]), *measures]


def _draw(rows: list[Row], labels: int, given: str | None, model_path: str) -> None:
    path = located(given) if given else located(model_path).with_suffix(".drift.png")
    try:
        catalog.check_replaceable(path)
        write_atomically(path, plot_drift(rows, labels))
    except (OSError, ConfigError) as error:
        if given:
            raise
        # The exit code matters more to a scheduler than a picture that nobody asked for.
        terminal.complain("note", f"no plot, as {cause_of(error)}; give --plot")
    else:
        terminal.say(f"Histograms: {path}")
