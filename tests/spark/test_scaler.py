import datetime
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sf

import sparknorm
from sparknorm.core.model_file import from_bytes
from sparknorm.core.tensor_file import model_bytes
from sparknorm.errors import ConfigError, DataError, FormatError, SchemaError
from sparknorm.ml import Scaler, ScalerModel
from sparknorm.nn import ColumnScaler
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.statistics import scaler_state
from sparknorm.summaries.histograms import COARSE
from sparknorm.summaries.summary import Summary
from tests.spark.support import column, needs_classic, needs_spark, no_jobs, setting, table
from tests.summaries.test_histograms import SCIKIT_LEARN

COLUMNS = {"inputCols": ["a", "b.c"], "outputCols": ["za", "zb"]}
ROWS = 120
STORED_STAGE = Path(__file__).parents[1] / "data/scaler/stage"


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, ROWS))
    stores = np.array(["north", "it's", None, "north"], object)[np.arange(ROWS) % 4]
    values = {"a": np.where(a > 1, np.nan, a), "b.c": 1e9 + b}
    return pd.DataFrame({"id": range(ROWS), "store": stores, **values})


@pytest.fixture(scope="module")
def df(spark, frame):
    # Without Arrow, Spark would read a missing text of pandas 3 as "NaN".
    frame = frame.assign(store=frame.store.astype(object).where(frame.store.notna(), None))
    return spark.createDataFrame(frame, "id long, store string, a double, `b.c` double").coalesce(1)


@pytest.fixture(scope="module")
def by_store(df):
    return Scaler(**COLUMNS, groupCols=["store"], ddof=0).fit(df)


def matrix(df, *names):
    return np.array([row[1:] for row in sorted(df.select("id", *names).collect())], float)


def by_scikit_learn(frame, method):
    expected = np.empty((len(frame), 2))
    for _, rows in frame.groupby("store", dropna=False):
        # Without its offset, the second column leaves scikit-learn all its digits.
        values = rows[["a", "b.c"]].to_numpy() - [0, 1e9]
        expected[rows.index] = SCIKIT_LEARN[method]().fit_transform(values)
    return expected


@pytest.mark.oldest
@pytest.mark.connect
def test_each_group_is_scaled_by_itself_and_undone(spark, df, frame, by_store):
    with no_jobs(spark):
        scaled = by_store.transform(df)
    assert scaled.columns == [*df.columns, "za", "zb"]
    found = matrix(scaled, "za", "zb")
    assert_allclose(found, by_scikit_learn(frame, "standard"), atol=1e-6)
    assert_array_equal(by_store.predict(frame)[["za", "zb"]], found)
    undone = matrix(by_store.inverse(scaled.drop("a")), "a", "`b.c`")
    assert_allclose(undone, frame[["a", "b.c"]], rtol=1e-13)


@pytest.mark.parametrize(("method", "groups"), [("minmax", None), ("robust", ["store"])])
def test_an_update_gives_the_bits_of_one_fit(df, frame, method, groups):
    scaler = Scaler(**COLUMNS, method=method, groupCols=groups, impute="median")
    first = scaler.fit(df.where("id < 50 AND store IS NOT NULL"))
    updated = first.update(df.where("id >= 50 OR store IS NULL").repartition(3))
    assert updated.module == scaler.fit(df).module != first.module
    expected = by_scikit_learn(frame if groups else frame.assign(store=0), method)
    expected[np.isnan(expected)] = 0 if groups else np.nanmedian(expected[:, 0])
    assert_allclose(matrix(updated.transform(df), "za", "zb"), expected, atol=1e-6)


def test_a_replayed_batch_counts_once_and_a_restarted_stream_is_refused(spark, df):
    first, second = df.where("id < 50"), df.where("id >= 50")
    started = Scaler(**COLUMNS).fit(first).withLastBatchId(0)
    with pytest.raises(DataError, match="batch 0 has other rows"):
        started.update(second, 0)
    updated = started.update(second, 1)
    assert updated.update(second.repartition(2), 1).module == updated.module != started.module
    with no_jobs(spark), pytest.raises(DataError, match="batch 0 comes after batch 1"):
        updated.update(first, 0)
    assert started.withLastBatchId(None).update(second, 0).module == updated.module


@pytest.mark.oldest
@pytest.mark.connect
def test_many_grouped_columns_keep_their_bits_and_leave_the_whole_stage(spark, rng):
    names = [f"c{i}" for i in range(30)]
    frame = pd.DataFrame(rng.normal(size=(12, 30)), columns=names).assign(store=[1, 2] * 6)
    frame.iloc[3, 16] = None
    df = spark.createDataFrame(frame).repartition(1)
    fitted = Scaler(inputCols=names, outputCols=names, groupCols=["store"]).fit(df)
    scaled = fitted.transform(df).select(names)
    found = np.array(scaled.collect(), float)
    assert_array_equal(np.sort(found, axis=0), np.sort(fitted.module.predict(frame), axis=0))
    needs_classic(spark)
    lines = scaled._jdf.queryExecution().executedPlan().toString().splitlines()
    assert {"*(" in line[:20] for line in lines if "zip_with" in line} == {False}


def test_the_groups_are_those_of_group_by(spark):
    df = spark.range(12, numPartitions=1).selectExpr(
        "id", "array(0D, -0D, double('nan'), NULL, double('inf'), 0.1D)[id % 6] AS k", "id * id x"
    )
    scaler = Scaler(inputCol="x", outputCol="y", groupCols=["k"])
    model = scaler.fit(df.where("id < 3")).update(df.where("id >= 3"))
    found = model.statistics.select("k", "count", "mean").collect()
    expected = df.groupBy("k").agg(sf.count("x"), sf.mean("x")).collect()
    assert {repr(row[:]) for row in found} == {repr(row[:]) for row in expected}
    scaled = matrix(model.transform(df), "y")[:, 0]
    assert_allclose(scaled[[2, 3, 4, 5, 8, 9]], np.array([-1, -1, -1, -1, 1, 1]) * 0.5**0.5)
    frame = pd.DataFrame(df.collect(), columns=df.columns, dtype=object)
    module = from_bytes(model_bytes(model.toModule()), "scaler")
    assert_array_equal(module.predict(frame)[:, 0], scaled)
    with pytest.raises(DataError, match="may be the fitted group NaN or null"):
        module.predict(frame.astype(float))


def test_a_scaler_stored_with_float_keys_still_takes_nan_for_null(spark):
    options = {"columns": ["x"], "group_columns": ["k"], "key_kinds": ["float"]}
    whole, nulls = (Summary.of(np.array(x)[:, None], COARSE).pack()[0] for x in ([1.0, 9], [1.0]))
    module = ColumnScaler(np.ones((1, 3, 1)), **options).fitted(whole, {(None,): nulls})
    df = spark.sql("SELECT double('nan') AS k, 3D AS x")
    assert ScalerModel.fromModule(module).transform(df).first().output == 2
    assert module.predict(df.toPandas()).tolist() == [[2]]


def test_a_key_with_a_collation_is_refused(spark, df, by_store):
    needs_spark(spark, 4, 0)
    collated = df.withColumn("store", sf.expr("collate(store, 'UTF8_LCASE')"))
    for use in Scaler(**COLUMNS, groupCols=["store"]).fit, by_store.transform, by_store.drift:
        with no_jobs(spark), pytest.raises(SchemaError, match="has the collation UTF8_LCASE"):
            use(collated)


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("integer", 2.0**53, "round integers"),
        ("integer", 1.5, "must hold integer values"),
        ("date", pd.Timestamp("2024-01-01 23:00"), "must hold date values"),
    ],
)
def test_predict_refuses_a_key_that_may_be_another(kind, key, message):
    options = {"columns": ["x"], "group_columns": ["k"], "key_kinds": [kind]}
    with pytest.raises(sparknorm.errors.SparknormError, match=message):
        ColumnScaler(np.ones((1, 3, 1)), **options).predict(pd.DataFrame({"k": [key], "x": [1]}))


@pytest.mark.connect
def test_a_saved_scaler_that_lost_its_groups_is_refused(spark, tmp_path):
    path = shutil.copytree(STORED_STAGE, tmp_path / "stage")
    (part,) = path.glob("groups/part-*")
    new = spark.sql("SELECT 'a' AS k, 3D AS x")
    with setting(spark, "spark.sql.files.ignoreMissingFiles", "true"):
        model = ScalerModel.load(str(path))
        scaled = model.transform(new)
        assert scaled.first().y == pytest.approx(0.5**0.5)
        pq.write_table(pq.read_table(part)[:1], part.with_name("part-other.parquet"))
        part.unlink()
        with pytest.raises(FormatError, match="replaced or removed after the scaler was loaded"):
            model.transform(new)
        with pytest.raises(Exception, match=part.name):
            scaled.collect()
        with pytest.raises(FormatError, match="has 1 groups, but the scaler was saved with 2"):
            ScalerModel.load(str(path))
        part.with_name("part-other.parquet").unlink()
        with pytest.raises(FormatError, match="has 0 groups"):
            ScalerModel.load(str(path))


@pytest.mark.oldest
@pytest.mark.connect
def test_statistics_and_drift_have_a_row_for_each_group_and_column(df, frame, by_store):
    found = {(row.store, row.column): row for row in by_store.statistics.collect()}
    a = frame.a[frame.store.isna()]
    assert len(found) == 6
    expected = a.count(), a.isna().sum(), a.mean(), a.var(ddof=0), a.min(), a.max()
    assert found[None, "a"][2:] == pytest.approx(expected, rel=1e-13)

    moved = df.replace("it's", "new", "store").withColumn("a", sf.col("a") + 3)
    drift = {(row.store, row.column): row for row in by_store.drift(moved).collect()}
    assert drift[None, "b.c"][2:] == (30, 0, 1, 0, 0, 0, 0)
    assert drift[None, "a"].mean_shift == pytest.approx(3 / a.std(ddof=0))
    assert drift[None, "a"].null_share == a.isna().mean()
    assert drift[None, "a"].psi > 1
    assert drift["new", "a"].unseen_share == 1


def test_drift_without_groups(df, frame):
    model = Scaler(inputCol="a").fit(df)
    (row,) = model.drift(df.withColumn("a", df.a - 9), bins=True).collect()
    assert row.mean_shift == pytest.approx(-9 / frame.a.std())
    assert (row.unseen_share, row.fitted_bins[0], row.new_bins[0]) == (0, 0, frame.a.count())
    assert row.bin_edges[0] == frame.a.min()
    assert max(row.psi_p_value, row.shift_p_value) < 1e-9


def test_an_unseen_group_gets_the_global_statistics_or_an_error(df, frame, by_store):
    elsewhere, new = df.withColumn("store", sf.lit("{x}")), frame.assign(store="{x}")
    expected = by_scikit_learn(new, "standard")
    assert_allclose(matrix(by_store.transform(elsewhere), "za", "zb"), expected, atol=1e-6)
    strict = by_store.copy().setHandleUnseen("error")
    with pytest.raises(DataError, match=r"not seen the group store = \{x\}"), plain_errors():
        strict.transform(elsewhere).collect()
    with pytest.raises(DataError, match=r"not seen the group store = \{x\}"):
        strict.predict(new)


def test_mistakes_are_named_before_any_job(spark, df, by_store):
    with no_jobs(spark):
        with pytest.raises(SchemaError, match="'a' has the type float, but the scaler was fitted"):
            by_store.update(df.withColumn("a", df.a.cast("float")))
        with pytest.raises(SchemaError, match="no column 'store'"):
            by_store.update(df.drop("store"))
        with pytest.raises(SchemaError, match="'store' has the type int, but"):
            by_store.transform(df.withColumn("store", sf.lit(1)))
        with pytest.raises(SchemaError, match="'id' already exists"):
            Scaler(inputCol="a", outputCol="id").fit(df)
        with pytest.raises(ConfigError, match="method was 'standard' in the fit"):
            by_store.copy().setMethod("robust").transform(df)


def test_values_that_give_no_statistics_are_named(df):
    scaler = Scaler(inputCol="a")
    with pytest.raises(DataError, match=r"^column 'a' holds infinity"):
        scaler.fit(df.withColumn("a", sf.lit(np.inf)))
    with pytest.raises(DataError, match="column 'a' has no values"):
        scaler.fit(df.withColumn("a", sf.lit(None).cast("int")))


@pytest.mark.parametrize("kind", ["array<float>", "vector"])
def test_tensors_keep_their_gaps_on_every_route(spark, kind, rng):
    x = rng.normal(5, 2, (20, 3)).astype("f4")
    df = table(spark, x, "array<float>")
    df = df.withColumn("x", sf.expr("transform(x, v -> IF(v > 7, float('nan'), v))"))
    df = df.withColumn("x", array_to_vector("x")) if kind == "vector" else df
    x[x > 7] = np.nan
    model = Scaler(inputCol="x", outputCol="y", ddof=0).fit(df)
    scaled = model.transform(df)
    assert scaled.schema["y"].dataType.simpleString() == kind
    found = column(scaled)
    assert_allclose(found, SCIKIT_LEARN["standard"]().fit_transform(x), atol=1e-6)
    assert_array_equal(found, column(model.copy().setRoute("sql").transform(df)))
    rows = pd.DataFrame({"x": list(x.astype("f8" if kind == "vector" else "f4"))})
    assert_array_equal(found, [np.array(row) for row in model.predict(rows).y])
    assert_allclose(column(model.inverse(scaled.drop("x")), "x"), x, rtol=1e-6)


@pytest.mark.slow
def test_many_groups_stay_in_a_table(spark, df, frame, by_store, monkeypatch, tmp_path):
    monkeypatch.setattr(scaler_state, "MOST_GROUPS", 1)
    scaler = Scaler(**COLUMNS, groupCols=["store"], ddof=0)
    with setting(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", 3):
        scaler.fit(df.where("id < 40").repartition(2)).save(path := str(tmp_path / "scaler"))
    model = ScalerModel.load(path).update(df.where("id >= 40"))
    model.write().overwrite().save(path)
    assert_array_equal(
        matrix(model.transform(df), "za", "zb"), by_store.predict(frame)[["za", "zb"]]
    )
    with pytest.raises(ConfigError, match="too many groups"):
        sparknorm.load(path).predict(frame)


@pytest.mark.slow
def test_several_kinds_of_key_in_a_saved_pipeline(spark, tmp_path):
    df = spark.range(24, numPartitions=2).selectExpr(
        "id",
        "array(double(id), NULL, 1) AS x",
        "date_add(date'2024-02-28', int(id % 2)) AS day",
        "IF(id % 3 = 0, NULL, int(id % 3)) AS n",
        "IF(id < 12, -0D, double('nan')) AS f",
        "id < 0 AS flag",
    )
    df = df.withColumn("x", sf.when(df.id == 0, sf.array(df.id, df.id, df.id)).otherwise(df.x))
    scaler = Scaler(inputCol="x", outputCol="y", groupCols=["day", "n", "f", "flag"], impute="mean")
    Pipeline(stages=[scaler]).fit(df).save(path := str(tmp_path / "pipeline"))
    loaded = PipelineModel.load(path)
    found = column(loaded.transform(df))
    assert_allclose(np.abs(found[:, 0]), 0.5**0.5)
    assert_array_equal(found[:, 1], 0)
    assert_array_equal(sparknorm.load(path).predict(df.toPandas()), found)
    days = {row.day for row in loaded.stages[0].statistics.collect()}
    assert days == {datetime.date(2024, 2, 28), datetime.date(2024, 2, 29)}


@pytest.mark.slow
def test_a_stream_is_scaled_and_updates_a_saved_scaler(spark, df, frame, by_store, tmp_path):
    new, path = str(tmp_path / "new"), str(tmp_path / "scaler")
    df.where("id >= 40").write.parquet(new)
    Scaler(**COLUMNS, groupCols=["store"], ddof=0).fit(df.where("id < 40")).save(path)
    stream = spark.readStream.schema(df.schema).parquet(new)

    def add(batch, batch_id):
        ScalerModel.load(path).update(batch, batch_id).write().overwrite().save(path)

    for attempt in "first", "replay":
        writer = stream.writeStream.option("checkpointLocation", str(tmp_path / attempt))
        writer.foreachBatch(add).trigger(availableNow=True).start().awaitTermination()
    assert ScalerModel.load(path).module == by_store.module

    writer = by_store.transform(stream).writeStream.format("memory").queryName("scaled")
    writer.trigger(availableNow=True).start().awaitTermination()
    expected = by_store.predict(frame[40:])[["za", "zb"]]
    assert_array_equal(matrix(spark.table("scaled"), "za", "zb"), expected)


@pytest.mark.parametrize("columns", [{"inputCols": ["a", "n", "flag"]}, {"inputCol": "x"}])
def test_workers_read_from_files_the_rows_that_spark_reads(spark, tmp_path, columns, rng):
    needs_classic(spark)
    a, n = rng.normal(size=2100).astype("f4"), rng.integers(2**62, size=2100)
    values = {"a": pa.array(a, mask=a > 1), "n": n, "flag": a > 0, "x": list(a[:, None] * [1, 2])}
    whole = pa.table(values | {"k": pa.array(n % 3, pa.int16(), mask=a < -1)})
    pq.write_table(whole, tmp_path / "a.parquet", row_group_size=690)
    pq.write_table(whole.drop_columns(["k", "a", "x"])[:5], tmp_path / "b.parquet")
    df = spark.read.option("mergeSchema", "true").parquet(str(tmp_path))
    scaler = Scaler(**columns, groupCols=["k"])
    assert scaler.setRoute("parquet").fit(df).module == scaler.setRoute("arrow").fit(df).module
    filtered = Scaler(**columns).fit(df.where("flag")).module
    assert filtered == Scaler(**columns, route="arrow").fit(df.where("flag")).module


@pytest.mark.slow
def test_a_stored_stage_with_a_table_of_groups_opens_and_updates(spark):
    model = ScalerModel.load(str(STORED_STAGE))
    new = spark.sql("SELECT 'a' AS k, 5D AS x")
    assert model.update(new).transform(new).first().y == 1
