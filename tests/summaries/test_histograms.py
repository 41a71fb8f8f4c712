from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import preprocessing

import sparknorm
from sparknorm import nn
from sparknorm.errors import DataError, FormatError
from sparknorm.summaries import exact
from sparknorm.summaries.histograms import COARSE, FINE, MEDIUM, Histograms
from sparknorm.summaries.summary import Recipe, Summary
from tests.summaries.test_exact import awkward_columns


@pytest.fixture(autouse=True)
def _compiled_at_any_size(monkeypatch):
    monkeypatch.setattr(exact, "FEW_VALUES", 0)


@settings(max_examples=8)
@given(st.integers(0, 99), st.lists(st.integers(1, 149), max_size=5, unique=True))
def test_the_bytes_ignore_order_and_split(engine, seed, cuts):
    rng = np.random.default_rng(seed)
    x = awkward_columns(rng, 150, np.float64)[:, :12]
    parts = Summary.of(rng.permutation(x), COARSE, np.array([0, *sorted(cuts), 150]))
    merged = Summary.merged([Summary.unpack(parts.pack())], COARSE)
    assert merged.pack() == Summary.of(x, COARSE).pack()


def test_both_engines_write_the_same_bytes(monkeypatch, rng):
    x = awkward_columns(rng, 300, np.float64)
    compiled = Summary.of(x, MEDIUM).pack()
    monkeypatch.setattr(exact, "FEW_VALUES", 10**9)
    assert Summary.unpack(Summary.of(x, MEDIUM).pack()).pack() == compiled


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_counting_more_rows_gives_the_bytes_of_sorting_them_all(dtype, rng):
    x = awkward_columns(rng, 2000, dtype)
    outgrows_its_table = np.where(np.arange(2000) < 500, 1.0, rng.random(2000)).astype(dtype)
    with_gaps = np.where(rng.random(2000) < 0.1, np.nan, rng.normal(size=2000)).astype(dtype)
    for column in *x.T, outgrows_its_table, with_gaps:
        rows = np.column_stack([column, -column[::-1]])
        first = Summary.of(rows[:500], COARSE)
        merged = Summary.merged([first, first.of_more(rows[500:], COARSE)], COARSE)
        assert merged.pack() == Summary.of(rows, COARSE).pack()


def test_damaged_bytes_are_refused(engine):
    (packed,) = Histograms.of(np.arange(9.0)[:, None], FINE).packed_rows(1)
    for damaged in packed[:-1], packed + b"\0", b"\xff" * 30:
        with pytest.raises(FormatError):
            Histograms.unpack([damaged], 1)


def test_quartiles_keep_their_stated_error_in_any_unit(rng):
    z = rng.normal(size=60_000)
    with_outliers = np.where(z > 3, -1e15 * z, 1e9 + z)
    x = np.column_stack([z, 1e9 + z, 1e-300 * z, 1e300 * z, np.exp(4 * z), with_outliers])
    summary, expected = Summary.of(x, FINE), np.quantile(x, [0.25, 0.5, 0.75], axis=0)
    error = np.abs(summary.quartiles() - expected)
    assert (error <= np.minimum(np.abs(expected) / 2048, np.ptp(x, axis=0) / 1024)).all()
    assert (error < (expected[2] - expected[0]) / 1000).all()
    assert not summary.has_rough_quartiles().any()


def test_a_narrow_band_among_many_far_values_has_no_robust_scale(rng):
    x = np.concatenate([1e9 + rng.normal(size=70_000), rng.random(20_000)])[:, None]
    recipe = Recipe("robust", None, 1)
    with pytest.raises(DataError, match="column 'x' lie in a band"):
        recipe.check_quartiles(Summary.of(x, FINE), ["x"])
    recipe.check_quartiles(Summary.of(x - 1e9, FINE), ["x"])


SCIKIT_LEARN = {
    "standard": preprocessing.StandardScaler,
    "minmax": preprocessing.MinMaxScaler,
    "robust": preprocessing.RobustScaler,
}


@pytest.mark.parametrize("unit", [1, 1e-300, 1e300])
@pytest.mark.parametrize("method", SCIKIT_LEARN)
def test_the_methods_are_those_of_scikit_learn_in_any_unit(method, unit, rng):
    z = rng.normal(size=202)
    x = np.column_stack([z, np.where(z > 1, np.nan, z), np.full(202, 7.0), z > -2])
    table = Recipe(method, None, 0).parameters(Summary.of(x * unit, FINE))
    expected, found = (
        SCIKIT_LEARN[method]().fit_transform(x),
        nn.ColumnScaler(table).predict(x * unit),
    )
    # Without a spread a column keeps its unit.
    found[:, 3] /= unit if method == "robust" else 1
    assert_allclose(found, expected, atol=1e-14)


def test_a_stored_scaler_opens_with_its_summaries():
    module = sparknorm.load(Path(__file__).parents[1] / "data/scaler/module.safetensors")
    assert module.predict(pd.DataFrame({"k": ["a", None], "x": [2, 9]})).tolist() == [[0], [2]]
    samples = [1, 3, 7], [7], [1, 3]
    expected = [Summary.of(np.array(x, float)[:, None], COARSE) for x in samples]
    assert module.summaries() == Summary.joined(expected).pack()
