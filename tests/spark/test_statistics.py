from functools import partial
from statistics import mean as exact_mean
from statistics import variance as exact_variance

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyspark.ml.feature import StandardScaler
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sf
from sklearn import preprocessing

from sparknorm import nn
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.ml import BatchNormEstimator
from sparknorm.nn.norms.statistics import fit_by_depth, observe
from sparknorm.spark import fit_statistics
from sparknorm.spark.statistics import aggregation, batch_norm
from tests.spark.support import ROUTES, column, no_jobs, table, with_empty_partitions

LAYOUTS = {
    "one": lambda df: df,
    "three": lambda df: df.repartition(3),
    "sorted": lambda df: df.repartitionByRange(4, df.x[0]),
    "empty": with_empty_partitions,
}


@pytest.mark.parametrize(
    ("layout", "route"), [*((name, "auto") for name in LAYOUTS), ("three", "pandas")]
)
def test_statistics_ignore_the_partitioning(spark, layout, route, rng):
    x = np.column_stack([rng.normal(3, 2, 40), 1e9 + rng.normal(size=40)])
    net = nn.Sequential(nn.BatchNorm(2), nn.Linear(2, 3), nn.BatchNorm(3))
    before = net.clone()
    fitted = fit_statistics(net, LAYOUTS[layout](table(spark, x)), "x", route=route)
    assert fitted[0].running_mean.tolist() == [exact_mean(values) for values in x.T.tolist()]
    assert fitted[0].running_var.tolist() == [exact_variance(values) for values in x.T.tolist()]
    assert fitted == fit_by_depth(net, partial(observe, batches=[x]), 1)
    assert net == before


@pytest.mark.parametrize("route", ROUTES)
def test_float32_with_a_mean_that_dwarfs_its_deviation(spark, route, rng):
    x = rng.normal(1e4, 1e-2, (500, 2)).astype(np.float32)
    net = nn.Sequential(nn.MulConstant(0.3), nn.BatchNorm(2, eps=1e-12))
    df = table(spark, x, "array<float>").repartition(3)
    model = BatchNormEstimator(module=net, inputCol="x", outputCol="y", route=route).fit(df)
    exact = 0.3 * x.astype(np.float64)
    assert_allclose(model.module[1].running_var, exact.var(axis=0, ddof=1), rtol=1e-9)
    expected = (exact - exact.mean(axis=0)) / np.sqrt(exact.var(axis=0, ddof=1) + 1e-12)
    assert_allclose(column(model.transform(df)), expected, atol=1e-6)


def test_matches_the_scalers_of_spark_and_scikit_learn(spark, rng):
    x = np.column_stack([rng.normal(5, 3, (40, 2)), np.full(40, 7.0)])
    df = table(spark, x).withColumn("x", array_to_vector("x")).repartition(2)
    ours = BatchNormEstimator(module=nn.BatchNorm(3, eps=0), inputCol="x", outputCol="y")
    theirs = StandardScaler(withMean=True, inputCol="x", outputCol="y")
    assert_allclose(
        column(ours.fit(df).transform(df)), column(theirs.fit(df).transform(df)), atol=1e-12
    )
    biased = ours.setDdof(0).fit(df).transform(df)
    assert_allclose(column(biased), preprocessing.StandardScaler().fit_transform(x), atol=1e-12)


@pytest.mark.oldest
@pytest.mark.connect
def test_stacked_layers_are_each_exact(spark, rng):
    x = rng.normal(2, 3, (30, 2, 3, 3))
    net = nn.Sequential(nn.BatchNorm(2, fuse_relu=True), nn.Convolution(2, 3, 2), nn.BatchNorm(3))
    df = table(spark, x.reshape(30, -1)).repartition(3)
    fitted = fit_statistics(net, df, "x", input_shape=(2, 3, 3))
    hidden = fitted[:2].predict(x)
    assert_allclose(fitted[0].running_var, x.var(axis=(0, 2, 3), ddof=1), rtol=1e-12)
    assert_allclose(fitted[2].running_var, hidden.var(axis=(0, 2, 3), ddof=1), rtol=1e-12)


@pytest.mark.parametrize("route", ROUTES)
def test_invalid_rows_never_reach_the_statistics(spark, route):
    rows = [(1.0, 1), (None, 50), (float("nan"), 50), (float("inf"), 50), (3.0, 2)]
    df = spark.createDataFrame(rows, "a double, b int").coalesce(1)
    with pytest.raises(DataError, match=r"^column 'a' .*null"):
        fit_statistics(nn.BatchNorm(2), df, ["a", "b"], route=route)
    fitted = fit_statistics(nn.BatchNorm(2), df, ["a", "b"], handle_invalid="keep", route=route)
    assert fitted.running_mean.tolist() == [2, 1.5]


def test_nothing_to_fit_on_is_a_named_error(spark):
    df = table(spark, np.ones((2, 2))).withColumn("void", sf.lit(None).cast("double"))
    with pytest.raises(DataError, match="column 'x' has no valid rows"):
        fit_statistics(nn.BatchNorm(2), df.where("id < 0"), "x")
    with pytest.raises(DataError, match="column 'void' has a null"):
        fit_statistics(nn.BatchNorm(2), df, ["id", "void"])
    with pytest.raises(DataError, match=r"'void' has no valid rows"):
        fit_statistics(nn.BatchNorm(2), df, ["id", "void"], handle_invalid="skip")
    with no_jobs(spark), pytest.raises(SchemaError, match="'id' already exists"):
        BatchNormEstimator(module=nn.BatchNorm(2), inputCol="x", outputCol="id").fit(df)


def test_a_retried_task_counts_once(spark, tmp_path):
    marker = tmp_path / "failed"

    class FailsOnce(nn.Module):
        def apply(self, x, ctx):
            if (x == 9).any() and not marker.exists():
                marker.touch()
                raise OSError("a passing fault")
            return x, None

    net = nn.Sequential(FailsOnce(), nn.BatchNorm(1))
    fitted = fit_statistics(net, spark.range(10, numPartitions=2), "id")
    assert marker.exists()
    assert fitted[1].running_var == pytest.approx(np.arange(10).var(ddof=1), rel=1e-15)


@pytest.mark.parametrize("fewest_tasks", [1, 100], ids=["coalesced", "tree"])
def test_the_driver_gets_a_bounded_number_of_moments(spark, monkeypatch, fewest_tasks):
    collected = []
    frame = type(spark.range(1))
    collect = frame.collect
    monkeypatch.setattr(frame, "collect", lambda df: collected.extend(rows := collect(df)) or rows)
    monkeypatch.setattr(aggregation, "DRIVER_BYTES", 3 * (80 + 256))
    monkeypatch.setattr(aggregation, "FEWEST_TASKS", fewest_tasks)
    fitted = fit_statistics(nn.BatchNorm(1), spark.range(100, numPartitions=12), "id")
    assert fitted.running_var == pytest.approx(np.arange(100).var(ddof=1), rel=1e-15)
    assert 0 < len(collected) <= 3


def test_wide_moments_travel_in_slices(spark, monkeypatch, rng):
    monkeypatch.setattr(aggregation, "DRIVER_BYTES", 1)
    x = rng.normal(size=(4, batch_norm.SLICE_FEATURES + 3))
    net = nn.BatchNorm(x.shape[1], eps=0)
    fitted = fit_statistics(net, table(spark, x).repartition(2), "x")
    assert fitted == fit_by_depth(net, partial(observe, batches=[x]), 1)


def test_statistics_too_wide_for_the_heap_are_refused_before_any_job(spark):
    df = table(spark, np.ones((1, 1)))
    with no_jobs(spark), pytest.raises(ConfigError, match=r"spark\.driver\.memory=5g"):
        fit_statistics(nn.BatchNorm(10_000_000), df, "x")
