"""The verdicts of a scaler and of a table model, on seeded samples."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from sparknorm.frames.drift import drift_report
from sparknorm.summaries.drift import compare_summaries
from sparknorm.summaries.histograms import COARSE, FINE, MEDIUM
from sparknorm.summaries.summary import Summary
from tests.tables.support import fitted, mixed

DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(100, 10, size),
    "skewed": lambda rng, size: rng.lognormal(0, 1.5, size),
    "counts": lambda rng, size: rng.poisson(3, size) + 0.0,
    "flag": lambda rng, size: (rng.random(size) < 0.1) + 0.0,
    "mostly zero": lambda rng, size: rng.exponential(1, size) * (rng.random(size) < 0.3),
    "gaps": lambda rng, size: np.where(rng.random(size) < 0.3, np.nan, rng.normal(size=size)),
}


def by_scaler(old, new):
    return compare_summaries(Summary.of(old, COARSE), Summary.of(new, FINE), 1)


def by_table(old, new, treatment="number"):
    old, new = (pd.DataFrame(x).rename(columns=str) for x in (old, new))
    return drift_report(fitted(old, dict.fromkeys(old, treatment), bins=10), new, bins=True)


def by_z_scores(old, new):
    return by_table(old, new, "scaled")


def alarms(drift):
    return np.asarray((drift.psi > 0.25) & (drift.psi_p_value < 0.001))


def test_drift_is_what_its_definitions_give(rng):
    old, new = rng.normal(size=(10_000, 1)), rng.normal(0.5, 1, (4000, 1))
    old[:500] = new[:400] = np.nan
    drift = compare_summaries(Summary.of(old, MEDIUM), Summary.of(new, FINE), 1)
    edges = [-np.inf, *np.unique(drift.bin_edges)[1:-1], np.inf]
    p, q = (np.append(np.histogram(x, edges)[0], np.isnan(x).sum()) / len(x) for x in (old, new))
    assert_allclose(p[:-1], 0.095, atol=0.02)
    assert_allclose(drift.psi, ((q - p) * np.log(q / p)).sum(), rtol=0.02)
    old, new = old[500:], new[400:]
    assert_allclose(drift.mean_shift, (new.mean() - old.mean()) / old.std(ddof=1))
    assert_allclose(drift.deviation_ratio, new.std(ddof=1) / old.std(ddof=1))
    assert (drift.null_share, drift.fitted_null_share) == (0.1, 0.05)


@pytest.mark.parametrize("measure", [by_scaler, by_table, by_z_scores])
def test_the_same_rows_have_not_drifted(measure, rng):
    columns = [draw(rng, 6000) for draw in DISTRIBUTIONS.values()]
    x = np.column_stack([*columns, 1e9 + columns[0], np.append(np.full(5999, 0.1), np.nan)])
    drift = measure(x, x)
    assert_allclose(drift.psi, 0, atol=0.002 if measure is by_z_scores else 0)
    assert_allclose(drift.mean_shift, 0)


@pytest.mark.filterwarnings("ignore:left out of the model")
@pytest.mark.parametrize("measure", [by_scaler, by_table, by_z_scores])
@pytest.mark.parametrize(("before", "now"), [(5, 500), (30, 500), (30, 30), (500, 5)])
def test_chance_raises_no_alarm_whatever_the_counts(measure, before, now, rng):
    x = np.hstack([draw(rng, (before + now, 10)) for draw in DISTRIBUTIONS.values()])
    drift = measure(x[:before], x[before:])
    assert not alarms(drift).any()
    assert not (drift.shift_p_value < 1e-4).any()


Z = np.random.default_rng(1).normal(size=1000)
FLAG = (Z > 0) + 0.0
CONSTANT = np.append(np.full(999, 5.0), np.nan)
CHANGES = {
    "shifted": (Z, Z + 1),
    "wider": (Z, 3 * Z),
    "narrower": (Z, Z / 3),
    "stuck": (Z, np.zeros(1000)),
    "above a constant": (CONSTANT, CONSTANT + 1e-3),
    "below a constant": (CONSTANT, CONSTANT - 1e-3),
    "below a flag": (FLAG, np.where(FLAG, 1, -1.0)),
    "above a flag": (FLAG, 3 * FLAG),
    "within a flag": (FLAG, FLAG / 2),
    "below the zeros": (np.maximum(Z - 1, 0), Z - 1),
    "into nulls": (Z, np.where(np.arange(1000) % 3, Z, np.nan)),
    "out of nulls": (np.where(np.arange(1000) % 3, Z, np.nan), Z),
    "all null": (Z, np.full(3, np.nan)),
}


@pytest.mark.parametrize("measure", [by_scaler, by_table, by_z_scores])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_wherever_the_values_move(measure, change):
    old, new = CHANGES[change]
    assert alarms(measure(old[:, None], new[:, None])).all()


@pytest.mark.parametrize("measure", [by_scaler, by_table])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_tail_that_leaves_the_fitted_range_shows(measure, sign):
    moved = np.where(sign * Z > 1.3, 10 * Z, Z)
    assert alarms(measure(Z[:, None], moved[:, None])).all()


@pytest.mark.parametrize("measure", [by_scaler, by_table])
def test_a_rare_value_that_moves_into_a_gap_shows(measure):
    rare = (Z[:, None] > 1.5) + 0.0
    assert alarms(measure(rare, rare / 2)).all()


def test_categories_dates_and_arrays(rng):
    def table(rows, start=0, towns="abc", level=0):
        return pd.DataFrame(
            {
                "town": rng.choice(list(towns), rows),
                "street": [f"s{i + start}" for i in rng.integers(200, size=rows)],
                "day": pd.to_datetime(start + rng.integers(300, size=rows), unit="D"),
                "point": list(rng.normal(level, size=(rows, 2))),
            }
        )

    encoder = fitted(table(400), {"street": "category"})
    assert not alarms(drift_report(encoder, table(2000), bins=True)).any()
    report = drift_report(encoder, table(500, 150, "abcd", 3), bins=True)
    assert report.column.tolist() == ["day", "point[0]", "point[1]", "street", "town"]
    assert alarms(report).all()
    assert report.unseen_share[4] == pytest.approx(0.25, abs=0.05)
    assert (report.mean_shift[1:3] > 1.5).all()
    assert drift_report(encoder, table(0)).empty


def test_a_table_of_every_type_has_not_drifted_from_itself():
    table = mixed()
    report = drift_report(fitted(table), table, bins=True)
    assert {name.partition("[")[0] for name in report.column} == set(table)
    assert_allclose(report.psi, 0, atol=1e-12)
    assert not alarms(drift_report(fitted(table), mixed(seed=1), bins=True)).any()
