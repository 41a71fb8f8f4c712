import math
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from sparknorm import nn, optim
from sparknorm.errors import DataError, SparknormWarning
from sparknorm.nn.norms import statistics
from sparknorm.summaries import exact
from sparknorm.summaries.exact import ExactMoments


@pytest.fixture(autouse=True)
def _compiled_at_any_size(monkeypatch):
    monkeypatch.setattr(exact, "FEW_VALUES", 0)


def awkward_columns(rng, rows, dtype):
    z, info = rng.normal(size=rows), np.finfo(dtype)
    exponents = rng.integers(info.minexp - info.nmant, info.maxexp - 3, rows)
    columns = [
        z,
        1e9 + 100 * z,
        z * float(info.tiny) * 1e8,
        z * (float(info.max) / 1e8),
        np.ldexp(z, exponents),
        np.exp(8 * z),
        rng.integers(-9, 9, rows) * float(info.smallest_subnormal),
        np.where(z > 0, info.max, -info.max),
        np.where(z > 0, 0.0, -0.0),
        np.full(rows, 0.1),
        np.full(rows, np.nextafter(dtype(2), dtype(0))) * np.sign(z + 2),
        np.where(z > 1, np.nan, z),
    ]
    return np.column_stack(columns + columns[:6]).astype(dtype)


def nearest(fraction):
    try:
        return float(fraction)
    except OverflowError:
        return math.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mean_and_variance_are_the_floats_nearest_to_the_fractions(engine, dtype, rng):
    x = awkward_columns(rng, 300, dtype)
    moments = ExactMoments.of(x)
    found = moments.mean, moments.variance(1), moments.deviation(1), moments.gaps
    for column, mean, variance, deviation, gaps in zip(x.T, *found, strict=True):
        values = [Fraction(float(value)) for value in column if value == value]
        center = sum(values) / len(values)
        spread = sum((value - center) ** 2 for value in values) / (len(values) - 1)
        assert (mean, variance, gaps) == (float(center), nearest(spread), 300 - len(values))
        if 1e-307 < deviation < math.inf:
            assert float(Fraction(deviation) ** 2 / spread) == pytest.approx(1, abs=1e-15)
    assert_array_equal(moments.lowest, np.nanmin(x, axis=0))
    assert_array_equal(moments.highest, np.nanmax(x, axis=0))


@given(st.integers(0, 99), st.lists(st.integers(0, 600), max_size=4))
def test_the_bytes_ignore_order_and_split(engine, seed, cuts):
    rng = np.random.default_rng(seed)
    x = awkward_columns(rng, 600, np.float64)
    parts = np.split(rng.permutation(x), sorted(cuts))
    travelled = (ExactMoments.unpack(ExactMoments.of(part).pack()) for part in parts)
    absorbed = reduce(ExactMoments.absorb, parts, ExactMoments.empty(x.shape[1]))
    assert reduce(ExactMoments.merge, travelled).pack() == ExactMoments.of(x).pack()
    assert absorbed.pack() == ExactMoments.of(x).pack()


def test_runs_of_rows_are_summed_apart(engine, rng):
    x, edges = awkward_columns(rng, 400, np.float64), np.array([0, 1, 3, 300, 400])
    apart = [ExactMoments.of(part).pack() for part in np.split(x, edges[1:-1])]
    together = ExactMoments.of(x, edges)
    assert together.pack() == ExactMoments.unpack(*apart).pack()
    assert together.merge_runs(np.array([0, 4]), x.shape[1]).pack() == ExactMoments.of(x).pack()


def test_digits_are_carried_on_the_way(monkeypatch, rng):
    x = awkward_columns(rng, 50, np.float64)
    whole = ExactMoments.of(x).pack()
    monkeypatch.setattr(exact, "_ROWS_BETWEEN_CARRIES", 8)
    assert reduce(ExactMoments.absorb, x[1:, None], ExactMoments.of(x[:1])).pack() == whole


def fitted(net, batches):
    return statistics.fit_by_depth(net, lambda *scan: statistics.observe(*scan, batches), 1)


def deep_net():
    return nn.Sequential(
        nn.BatchNorm(5), nn.Linear(5, 40), nn.BatchNorm(40), nn.Tanh(), nn.BatchNorm(40)
    )


def test_every_depth_ignores_order_and_batches(rng):
    x, net = rng.normal(3, 2, (500, 5)).astype("f4"), deep_net()
    assert fitted(net, [x]) == fitted(net, np.split(rng.permutation(x), [1, 8, 300]))


def test_precise_statistics_ignore_the_workers(rng):
    x, net = rng.normal(3, 2, (300, 5)).astype("f4"), deep_net().add(nn.Linear(40, 1))
    options = {"optimizer": optim.SGD(0.01), "criterion": nn.MSE(), "max_epochs": 1}
    one, three = (
        optim.fit(net, x, x[:, :1], num_workers=n, precise_statistics=True, **options).module
        for n in (1, 3)
    )
    assert one == three == fitted(one, [x])


def test_a_variance_that_no_float_holds_is_named():
    x = np.array([[1.0], [3.0]])
    with pytest.raises(DataError, match="overflows; change the unit"):
        fitted(nn.BatchNorm(1), [x * 1e300])
    with pytest.warns(SparknormWarning, match="rounds to 0"):
        assert fitted(nn.BatchNorm(1), [x * 1e-300]).running_mean == 2e-300
