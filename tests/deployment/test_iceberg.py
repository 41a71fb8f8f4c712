"""Iceberg tables whose files hold rows that the table has not. See `make test-iceberg`."""

import os
from pathlib import Path

import pytest
from pyspark.ml.functions import vector_to_array

from sparknorm import nn
from sparknorm.errors import ConfigError, SparknormError
from sparknorm.ml import ModuleTransformer, NNClassifier, Scaler
from sparknorm.spark import fit_statistics, internals, module_udf
from sparknorm.spark.local import start_spark
from tests.cli.conftest import run  # noqa: F401

STORES = Path(os.environ.get("SPARKNORM_TEST_STORES", ""))
SCHEMA = "id long, day int, x double, v array<double>, label string"
FIRST = [(i, i % 2, i / 4, [i / 2, float(i % 7)], "ab"[i % 5 < 2]) for i in range(120)]
CHANGED = [(i, day, -x if i % 10 == 1 else x, *rest) for i, day, x, *rest in FIRST if i % 3]
NET = nn.Sequential(nn.Linear(2, 3), nn.Tanh())

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not STORES.name, reason="run by `make test-iceberg`"),
]


@pytest.fixture(scope="module")
def warehouse(tmp_path_factory):
    return tmp_path_factory.mktemp("lake")


@pytest.fixture(scope="module")
def spark(warehouse):
    (jar,) = STORES.glob("iceberg-spark-runtime-*.jar")
    extensions = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
    settings = {
        "spark.driver.extraClassPath": str(jar),
        "spark.sql.extensions": extensions,
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": str(warehouse),
        "spark.sql.shuffle.partitions": "2",
    }
    session = start_spark("local[2]", settings)
    for name, mode in {"copied": "copy-on-write", "merged": "merge-on-read"}.items():
        writer = session.createDataFrame(FIRST, SCHEMA).writeTo(f"lake.{name}").partitionedBy("day")
        for change in ("delete", "update"):
            writer = writer.tableProperty(f"write.{change}.mode", mode)
        writer.create()
        session.sql(f"DELETE FROM lake.{name} WHERE id % 3 = 0")
        session.sql(f"UPDATE lake.{name} SET x = -x WHERE id % 10 = 1")
    assert session.table("lake.merged.delete_files").count()
    yield session
    session.stop()


@pytest.fixture(params=["copy-on-write", "merge-on-read", "old snapshot"])
def tables(request, spark, warehouse):
    """An Iceberg table, and the rows that it should have."""
    if request.param == "old snapshot":
        first = spark.table("lake.merged.snapshots").where("parent_id IS NULL").first()
        reader = spark.read.format("iceberg").option("versionAsOf", first.snapshot_id)
        return reader.load(str(warehouse / "merged")), spark.createDataFrame(FIRST, SCHEMA)
    name = "copied" if request.param == "copy-on-write" else "merged"
    return spark.table(f"lake.{name}"), spark.createDataFrame(CHANGED, SCHEMA)


def rows(df):
    return sorted(df.collect())


def test_no_route_reads_the_files(tables):
    table, _ = tables
    assert internals.parquet_scan(table) is None
    with pytest.raises(SparknormError, match="not known to be such a scan"):
        ModuleTransformer(module=NET, inputCol="v", route="parquet").transform(table)


def test_statistics_count_the_tables_rows(tables):
    found, expected = (fit_statistics(nn.BatchNorm(2), df, "v") for df in tables)
    assert found == expected
    for columns in ({"inputCol": "v"}, {"inputCols": ["x"], "outputCols": ["z"]}):
        scaler = Scaler(**columns, groupCols=["day"], method="robust")
        found, expected = (scaler.fit(df) for df in tables)
        assert rows(found.statistics) == rows(expected.statistics)
        assert rows(found.transform(tables[0])) == rows(expected.transform(tables[1]))


def test_a_transform_gives_the_tables_rows(spark, tables, tmp_path):
    table, plain = tables
    stage = ModuleTransformer(module=NET, inputCol="v", outputCol="y")
    expected = rows(stage.transform(plain))
    assert rows(stage.transform(table)) == expected
    assert rows(table.withColumn("y", module_udf(NET)("v"))) == expected
    stage.transformToParquet(table, tmp_path / "out")
    assert rows(spark.read.parquet(str(tmp_path / "out"))) == expected


def test_a_fit_learns_from_the_tables_rows_and_its_scores_make_a_table(spark, tables):
    estimator = NNClassifier(
        featuresCols=["day", "x"], labelCol="label", preset="quick", maxEpochs=2
    )
    found, expected = (estimator.fit(df) for df in tables)
    assert found.model.fingerprint() == expected.model.fingerprint()

    def scores(df):  # Iceberg has no type for a Vector.
        scored = found.transform(df).drop("rawPrediction")
        return scored.withColumn("probability", vector_to_array("probability"))

    scores(tables[0]).writeTo("lake.scores").createOrReplace()
    assert rows(spark.table("lake.scores")) == rows(scores(tables[1]))


def test_scores_replace_partitions_of_their_own_table(spark):
    spark.table("lake.merged").writeTo("lake.own").partitionedBy("day").create()
    stage = ModuleTransformer(module=nn.MulConstant(2), inputCols=["x"], outputCols=["x"])
    stage.transform(spark.table("lake.own").where("day = 1")).writeTo(
        "lake.own"
    ).overwritePartitions()
    expected = [(i, x * (1 + day)) for i, day, x, *_ in CHANGED]
    assert rows(spark.table("lake.own").select("id", "x")) == expected


@pytest.mark.parametrize("part", ["merged", "copied/data", "merged/data/day=1", "*/data/*/*", ""])
def test_a_command_refuses_the_files_of_a_table(spark, run, warehouse, part):  # noqa: F811
    flags = "--columns", "x", "--recursive", "--save", "m.safetensors"
    assert "the Iceberg table" in run("fit", "--input", warehouse / part, *flags, code=1)


@pytest.mark.parametrize("part", ["merged", "merged/data", "merged/data/day=2"])
def test_nothing_is_written_among_the_files_of_a_table(spark, warehouse, part):
    stage = ModuleTransformer(module=NET, inputCol="v", outputCol="y")
    with pytest.raises(ConfigError, match="only Iceberg may change"):
        stage.transformToParquet(spark.table("lake.merged"), warehouse / part, overwrite=True)
    assert rows(spark.table("lake.merged")) == CHANGED
