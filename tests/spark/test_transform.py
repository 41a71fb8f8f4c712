import contextlib
import decimal
import io
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm import nn
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import ImageOptions, internals, module_udf, read_images
from tests.spark.support import ROUTES, column, no_jobs, scaler, setting, table

X = np.array([[1.0, 0, 3], [0, 0, 0], [4, 5, 6], [-7, 8, 0], [2, 2, 1]])
SCALED = (2 * X - [0, 1, 2]) / np.sqrt(np.array([1, 2, 3]) + 1e-5)
EXPECTED = SCALED / np.sqrt((SCALED**2).sum(axis=1, keepdims=True) + 1e-10)
ABC = ["a", "b", "c"]


@pytest.fixture(params=[*ROUTES, "without arrow_udf"])
def route(request, monkeypatch):
    if request.param in ROUTES:
        return request.param
    monkeypatch.setattr(internals, "has_arrow_udf", lambda spark: False)
    return "auto"


def stage(**params):
    defaults = {"module": scaler()}
    defaults |= {} if "inputCols" in params else {"inputCol": "x"}
    defaults |= {} if "outputCols" in params else {"outputCol": "y"}
    return ModuleTransformer(**defaults | params)


def scalars(spark, rows, types="double, double, double"):
    schema = ", ".join(f"{name} {kind}" for name, kind in zip(ABC, types.split(", "), strict=True))
    return spark.createDataFrame([(i, *row) for i, row in enumerate(rows)], f"id long, {schema}")


@pytest.mark.parametrize("kind", ["array<float>", "array<double>"])
def test_arrays_keep_their_type_through_a_last_batch_of_one_row(spark, route, kind):
    with setting(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", 2):
        out = stage(route=route).transform(table(spark, X, kind))
        assert out.dtypes == [("id", "bigint"), ("x", kind), ("y", kind)]
        assert_allclose(column(out), EXPECTED, atol=1e-6 if "float" in kind else 1e-14)


def test_no_rows_one_row_and_one_feature(spark, route):
    assert stage(route=route).transform(table(spark, X).where("id < 0")).collect() == []
    doubled = stage(module=nn.MulConstant(2), route=route).transform(table(spark, X[:1, :1]))
    assert column(doubled).tolist() == [[2.0]]


def test_dense_and_sparse_vectors_feed_logistic_regression(spark, route):
    def vector(i, row):
        return (
            Vectors.sparse(3, {j: v for j, v in enumerate(row) if v})
            if i % 2
            else Vectors.dense(row)
        )

    rows = [(i, vector(i, row), i % 2) for i, row in enumerate(X)] + [(5, None, 0)]
    schema = st.StructType().add("id", "long").add("x", VectorUDT()).add("label", "long")
    df = spark.createDataFrame(rows, schema).coalesce(1)
    assert stage(route=route, handleInvalid="keep").transform(df).where("id = 5").first().y is None
    out = stage(route=route, handleInvalid="skip").transform(df)
    assert out.schema["y"].dataType == VectorUDT()
    assert_allclose(column(out), EXPECTED, atol=1e-14)
    assert LogisticRegression(featuresCol="y", maxIter=1).fit(out).numFeatures == 3
    by_udf = module_udf(scaler(), route=route, output_type="vector")("x")
    assert_allclose(column(df.where("id < 5").withColumn("y", by_udf)), EXPECTED, atol=1e-14)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.oldest
@pytest.mark.connect
def test_vectors_straight_from_parquet(spark, route, tmp_path):
    table(spark, X).withColumn("x", array_to_vector("x")).write.parquet(path := str(tmp_path / "t"))
    df = spark.read.parquet(path)
    assert_allclose(column(stage(route=route).transform(df)), EXPECTED)
    assert_allclose(column(df.withColumn("y", module_udf(scaler(), route=route)("x"))), EXPECTED)


def test_a_vector_output_from_an_input_that_is_never_null(spark, route, tmp_path):
    table(spark, X).withColumn("v", array_to_vector("x")).write.parquet(path := str(tmp_path / "t"))
    df = spark.read.parquet(path).select("id", vector_to_array("v").alias("x"))
    assert_allclose(column(stage(route=route, outputType="vector").transform(df)), EXPECTED)


def test_nested_and_shaped_arrays_agree(spark, route, rng):
    x, net = rng.integers(-9, 9, (3, 2, 2, 2)), nn.Convolution(2, 3, (1, 2))
    expected = net.predict(x).reshape(3, -1)
    nested = table(spark, x, "array<array<array<int>>>")
    flat = table(spark, x.reshape(3, -1), "array<bigint>")
    assert_allclose(column(stage(module=net, route=route).transform(nested)), expected)
    shaped = stage(module=net, route=route, inputShape=[2, 2, 2])
    assert_allclose(column(shaped.transform(flat)), expected)


@pytest.mark.parametrize("route", ["sql", "arrow", "pandas"])
@pytest.mark.oldest
@pytest.mark.connect
def test_scalar_columns_of_any_numeric_type(spark, route):
    rows = [(int(a), decimal.Decimal(b), float(c)) for a, b, c in X]
    df = scalars(spark, rows, "tinyint, decimal(9,2), float")
    route = "auto" if route == "arrow" and not internals.has_arrow_udf(spark) else route
    out = stage(inputCols=ABC, outputType="vector", route=route).transform(df)
    assert_allclose(column(out), EXPECTED, atol=1e-14)
    back = stage(inputCols=ABC, outputCols=["A", "b", "d"], route=route).transform(df)
    assert back.columns == ["id", "A", "b", "c", "d"]
    assert_allclose(
        np.array(back.orderBy("id").select("A", "b", "d").collect()), EXPECTED, atol=1e-14
    )


@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_sql_route_matches_predict_and_runs_no_python(spark, p, rng):
    x = 1e9 + rng.normal(size=(6, 3))
    first, norm = nn.BatchNorm(3, fuse_relu=True), nn.Normalize(p, eps=0, scale=[1, 2, 3])
    first.running_mean, x[0] = np.full(3, 1e9), 0
    net = nn.Sequential(first, nn.MulConstant(-3), norm)
    out = stage(module=net, inputCols=ABC).transform(scalars(spark, x.tolist()))
    assert_allclose(column(out), net.predict(x), atol=1e-14)
    assert "sparknorm_arrow" not in explained(out)
    assert "sparknorm_pandas" not in explained(out)
    with pytest.raises(ConfigError, match="the sql route takes"):
        stage(module=nn.Tanh(), inputCols=ABC, route="sql").transform(scalars(spark, []))


def explained(df):

    with contextlib.redirect_stdout(io.StringIO()) as plan:
        df.explain()
    return plan.getvalue()


def test_invalid_rows_are_skipped_or_kept(spark, route):
    good, bad = X[2].tolist(), [[1.0, None, 2.0], [math.nan, 1.0, 1.0], [1.0, 1.0, math.inf]]
    rows = [None, None, None, good, *bad, good, None]
    df = spark.createDataFrame(list(enumerate(rows)), "id long, x array<double>").coalesce(1)
    with setting(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", 2):
        kept = stage(route=route, handleInvalid="keep").transform(df).collect()
        skipped = stage(route=route, handleInvalid="skip").transform(df)
        assert [row.id for row in kept if row.y is None] == [0, 1, 2, 4, 5, 6, 8]
        assert_allclose(column(skipped), EXPECTED[[2, 2]])
    with pytest.raises(Exception, match="column 'x' has a null row"):
        stage(route=route).transform(df).collect()


@pytest.mark.parametrize("route", ["sql", "arrow", "pandas"])
@pytest.mark.oldest
def test_invalid_scalars_name_their_column(spark, route):
    df = scalars(
        spark, [X[2].tolist(), [1.0, None, 1.0], [1.0, 1.0, math.inf], [math.nan, 0.0, 0.0]]
    )
    for outputs in ({}, {"outputCols": ["y", "p", "q"]}):
        kept = stage(inputCols=ABC, route=route, handleInvalid="keep", **outputs).transform(df)
        assert [row.id for row in kept.collect() if row.y is None] == [1, 2, 3]
    assert stage(inputCols=ABC, route=route, handleInvalid="skip").transform(df).count() == 1
    for row, message in [(1, "column 'b' .*null"), (2, "column 'c' holds infinity")]:
        with pytest.raises(Exception, match=message):
            stage(inputCols=ABC, route=route).transform(df.where(f"id = {row}")).collect()


def test_a_row_of_the_wrong_length_names_both_lengths(spark):
    rows = [(0, [1.0, 2.0, 3.0]), (1, [1.0, 2.0]), (2, [1.0, 2.0, 3.0, 4.0])]
    df = spark.createDataFrame(rows, "id long, x array<double>").coalesce(1)
    with pytest.raises(Exception, match="column 'x' has a row of length 2, where 3"):
        stage(handleInvalid="skip").transform(df).collect()
    with pytest.raises(Exception, match=r"column 'x': BatchNorm: expected 3 channels .* got 2"):
        stage().transform(df.where("id = 1")).collect()


@pytest.mark.oldest
def test_other_columns_come_back_untouched(spark, route):
    df = table(spark, X).selectExpr(
        "id",
        "x AS `my.x`",
        "timestamp'9999-12-31 23:59:59.999999' AS `a b`",
        "map('k', array(id, null)) AS m",
        "cast('12345678901234567890.123456789' AS decimal(38, 9)) AS d",
        "if(id = 0, null, 9007199254740993) AS big",
    )
    out = stage(route=route, inputCol="my.x").transform(df)
    assert out.schema.fields[:-1] == df.schema.fields

    def as_text(frame):
        return frame.select(sf.to_json(sf.struct(*(df[f"`{c}`"] for c in df.columns)))).collect()

    assert as_text(out.where("y IS NOT NULL")) == as_text(df)


def test_schema_errors_come_before_any_job(spark):
    df = table(spark, X).selectExpr("*", "'text' AS word", "1.0 AS a", "2.0 AS b", "3 AS c")
    mistakes = [
        ({"inputCol": "xx"}, "no column 'xx'; did you mean 'x'"),
        ({"inputCol": "word"}, "'word' has the type string"),
        ({"inputCols": ["a", "x"]}, "'x' has the type array<double>"),
        ({"inputCols": ["a", "b"]}, "expected 3 channels"),
        ({"inputShape": [4]}, "expected 3 channels"),
        ({"inputCols": ABC, "outputCols": ["p", "q"]}, "3 values a row, for 2"),
        ({"outputCol": "WORD"}, "'WORD' already exists"),
    ]
    with no_jobs(spark):
        assert "y" in stage().transform(df.repartition(2)).columns
        for params, message in mistakes:
            with pytest.raises(SchemaError, match=message):
                stage(**params).transform(df)


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_gives_the_rows_of_a_batch(spark, route, tmp_path):
    df = table(spark, X)
    df.write.parquet(str(tmp_path / "in"))
    stream = stage(route=route).transform(
        spark.readStream.schema(df.schema).parquet(str(tmp_path / "in"))
    )
    writer = stream.writeStream.option("checkpointLocation", str(tmp_path / "state"))
    writer.trigger(availableNow=True).start(str(tmp_path / "out")).awaitTermination(120)
    assert_allclose(column(spark.read.parquet(str(tmp_path / "out"))), EXPECTED)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.oldest
@pytest.mark.connect
def test_module_udf(spark, route):
    df = table(spark, X, "array<float>")
    udf = module_udf(scaler(), route=route)
    assert_allclose(column(df.withColumn("y", udf("x"))), EXPECTED, atol=1e-6)
    assert_allclose(
        column(df.withColumn("y", udf(*(df.x[i] for i in range(3))))), EXPECTED, atol=1e-6
    )


@pytest.mark.parametrize("route", ROUTES)
def test_several_outputs_give_a_struct(spark, route):
    graph = nn.Graph("x").add(nn.ReLU(), "x", "clipped").add(scaler(), "x", "unit")
    out = stage(module=graph, route=route).transform(table(spark, X))
    assert_allclose(column(out, "y.clipped"), np.maximum(X, 0))
    assert_allclose(column(out, "y.unit"), EXPECTED)


def test_a_nested_field_is_an_input(spark, route):
    df = table(spark, X).select("id", sf.struct("x").alias("s"))
    assert_allclose(column(stage(inputCol="s.x", route=route).transform(df)), EXPECTED)


@pytest.mark.parametrize("route", ROUTES)
def test_a_folder_of_images(spark, route, tmp_path):
    Image.new("RGB", (9, 7), (10, 20, 30)).save(tmp_path / "a.png")
    (tmp_path / "b.jpg").write_text("not an image")
    options = ImageOptions(4, "bgr", mean=10)
    pool = stage(
        module=nn.GlobalAvgPool(),
        inputCol="content",
        image=options,
        handleInvalid="keep",
        route=route,
    )
    rows = pool.transform(read_images(spark, tmp_path)).orderBy("path").collect()
    assert [row.y for row in rows] == [[20, 10, 0], None]


def test_onnxruntime_engine(spark):
    pytest.importorskip("onnxruntime")
    out = stage(engine="onnxruntime").transform(table(spark, X))
    assert_allclose(column(out), EXPECTED, atol=1e-6)


@pytest.mark.oldest
def test_a_net_of_no_fixed_width_takes_each_row_at_its_own_length(spark, route):
    rows = [[3.0, 4.0], [2.0], [0.0, 5.0], [1.0, 1.0, 1.0, 1.0]]
    df = spark.createDataFrame(list(enumerate(rows)), "id long, x array<double>").coalesce(1)
    out = stage(module=nn.Normalize(eps=0), route=route).transform(df).collect()
    assert [np.round(row.y, 9).tolist() for row in out] == [[0.6, 0.8], [1], [0, 1], [0.5] * 4]
