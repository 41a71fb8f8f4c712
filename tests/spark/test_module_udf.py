"""`module_udf` in SQL, and the values that pandas would alter on their way to a net or back."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyspark.ml.functions import array_to_vector

from sparknorm import nn, optim
from sparknorm.errors import ConfigError
from sparknorm.frames.from_pandas import to_arrow
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import internals, module_udf
from sparknorm.spark.columns.for_pandas import packed_without_schema
from sparknorm.spark.columns.tables import table_source
from tests.spark.support import ROUTES, column, needs_spark, setting, table

pytestmark = [pytest.mark.oldest, pytest.mark.connect]

X = np.array([[1.0, -4.0], [9.0, 16.0]])
# Both are 01:30 in Los Angeles, and the others lie at the ends of Spark's range.
TIMES = ["2024-11-03T08:30:00.000001", "2024-11-03T09:30", "0001-01-01", "10000-01-01T07:59"]
MICROS = [*np.array(TIMES, "datetime64[us]").astype(np.int64).tolist(), None]


def table_net():
    frame = pd.DataFrame({"t": pd.date_range("2024-11-01", periods=64, freq="5h")})
    frame["k"] = np.arange(64) % 3
    net = nn.Sequential(nn.TableEncoder(), nn.Linear(None, 1))
    options = {"optimizer": optim.SGD(0.01), "criterion": nn.MSE(), "max_epochs": 1}
    return optim.fit(net, frame, np.ones((64, 1)), **options).module


@pytest.fixture
def times(spark):
    values = ", ".join(f"({i}, {'NULL' if m is None else m})" for i, m in enumerate(MICROS))
    with setting(spark, "spark.sql.session.timeZone", "America/Los_Angeles"):
        yield spark.sql(
            "SELECT id, timestamp_micros(m) AS t, array(timestamp_micros(m), NULL) AS ts, "
            "timestamp_ntz'9999-12-31 23:00:00' AS late, m * 0 + 9007199254740993 AS big, "
            f"id % 3 AS k FROM VALUES {values} AS rows(id, m)"
        ).coalesce(1)


@pytest.mark.parametrize("knows_schema", [True, False])
def test_timestamps_and_large_integers_pass_through_pandas_unchanged(times, knows_schema):
    names = ["t", "ts", "late", "big", "k"]
    if knows_schema:
        sent = table_source(times, names).column(for_pandas=True)
    else:
        sent = packed_without_schema([times[name] for name in names], as_struct=False)
    rows = [row.x.asDict() for row in times.select(sent.alias("x")).collect()]
    t, ts, late, big, k = to_arrow(pd.DataFrame(rows)).flatten()
    assert t.cast("int64").to_pylist() == MICROS
    assert ts.flatten().cast("int64").to_pylist() == [v for m in MICROS for v in (m, None)]
    assert late[0].as_py().isoformat() == "9999-12-31T23:00:00"
    assert big.to_pylist() == [2**53 + 1] * 4 + [None]
    assert k.to_pylist() == [0, 1, 2, 0, 1]


def test_a_table_is_scored_alike_in_any_time_zone(spark, times):
    net = table_net()
    expected = net.predict(pa.table({"t": pa.array(MICROS, "timestamp[us]"), "k": [0, 1, 2, 0, 1]}))
    assert len(np.unique(expected)) == 5
    scored = ModuleTransformer(module=net, outputCol="staged", route="pandas").transform(times)
    scored = scored.withColumn("y", module_udf(net, route="pandas")("t", "k"))
    assert_array_equal(column(scored), expected)
    assert_array_equal(column(scored, "staged"), expected)
    with pytest.raises(ConfigError, match="call it in withColumn"):
        spark.udf.register("score", module_udf(net, route="pandas"))
    if internals.has_arrow_udf(spark):
        spark.udf.register("score", module_udf(net))
        assert_array_equal(column(times.selectExpr("id", "score(struct(*)) AS y")), expected)


@pytest.mark.parametrize("route", ROUTES)
def test_sql_calls_it_on_an_array_or_on_scalars(spark, route):
    net = nn.Linear(2, 3)
    spark.udf.register("score", module_udf(net, route=route))
    scored = table(spark, X).selectExpr("id", "score(x) AS y", "score(x[0], x[1]) AS z")
    assert_array_equal(column(scored), net.predict(X))
    assert_array_equal(column(scored, "z"), net.predict(X))


def test_sql_gets_vectors_under_the_names_of_the_outputs(spark):
    needs_spark(spark, 4, 1)
    graph = nn.Graph("x").add(nn.ReLU(), "x", "clipped").add(nn.MulConstant(2), "x", "doubled")
    spark.udf.register("score", module_udf(graph, output_type="vector"))
    df = table(spark, X).withColumn("x", array_to_vector("x"))
    assert_array_equal(column(df.selectExpr("id", "score(x).doubled AS y")), 2 * X)


def test_the_column_has_a_short_name(spark):
    df, double = table(spark, X), module_udf(nn.MulConstant(2))
    assert df.select(double("x"), double(double("x"))).columns[0] == "MulConstant(x)"
    assert len(df.select(double(double("x"))).columns[0]) < 60


def test_nan_comes_back_through_pandas_as_nan(spark):
    root, df = nn.Power(0.5), table(spark, X)
    spark.udf.register("root", module_udf(root, route="pandas", output_type="array<float>"))
    df = df.selectExpr("*", "root(x) AS in_sql", "x[0] AS a", "x[1] AS b")
    df = df.withColumn("y", module_udf(root, route="pandas")("x"))
    stage = ModuleTransformer(module=root, inputCols=["a", "b"], outputCols=["a", "b"])
    first = stage.setRoute("pandas").transform(df).orderBy("id").first()
    assert str([first.in_sql, first.y, [first.a, first.b]]) == str([[1.0, np.nan]] * 3)
