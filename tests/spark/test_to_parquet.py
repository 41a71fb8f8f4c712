"""`transformToParquet` saves the table that Spark's writer saves, or nothing."""

import contextlib
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pyspark import TaskContext
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import nn
from sparknorm.errors import ConfigError, DataError
from sparknorm.ml import ModuleTransformer, NNClassificationModel, NNRegressionModel, as_stage
from sparknorm.spark import ImageOptions, internals
from sparknorm.spark.parquet.write_options import file_format
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.scoring import parquet_table
from sparknorm.spark.scoring.parquet_table import write_parquet
from tests.spark.support import is_classic, needs_classic, no_jobs, setting

slow = pytest.mark.slow
CORRECTED = {
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.int96RebaseModeInWrite": "CORRECTED",
}
VALUES = {
    "flag": "id % 2 = 0",
    "tiny": "tinyint(id - 9)",
    "small": "smallint(-id)",
    "large": "9223372036854775807 - id",
    "single": "float(array('nan', '-0.0', '-inf', '1e-45')[id % 4])",
    "`a.b c`": "double(array('nan', '1', '2')[id % 3])",
    "text": "array('', 'é😀', string(x'ff00'))[id % 3]",
    "cents": "cast(id / -7 AS decimal(9, 2))",
    "wide": "cast(id * 1e20 / 7 AS decimal(38, 10))",
    "day": "date_add(date'1582-09-30', int(id))",
    "time": "timestamp_micros(id * 1000000000000001 - 20000000000000000)",
    "clock": "timestamp_ntz'2024-03-10 02:30:00.000001'",
    "words": "array('a', null, string(id))",
    "grid": "array(array(id, null), null, array())",
    "lookup": "map('k', array(id), 'none', null)",
    "record": "named_struct('n', id, 'inner', if(id % 2 = 0, named_struct('t', 'x'), null))",
}


def stage(**params):
    defaults = {"module": nn.MulConstant(2), "handleInvalid": "keep"}
    defaults |= {} if "inputCols" in params else {"inputCol": "x"}
    return ModuleTransformer(**defaults | params)


@contextlib.contextmanager
def settings(spark, values):
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(setting(spark, name, value))
        yield


def written_by_workers(path):
    (writer,) = {pq.read_metadata(file).created_by[:11] for file in path.glob("*.parquet")}
    return writer == "parquet-cpp"


def content(spark, path):
    """The schema and the rows as Spark reads them, in a form that tells NaN and -0.0 apart."""
    df = spark.read.parquet(str(path))
    parts = [sf.unwrap_udt(name) for name, kind in df.dtypes if kind == "vector"]
    texts = sf.to_json(sf.struct("*", *parts), {"timestampFormat": "y-M-d H:m:s.SSSSSS"})
    # JSON hides bytes that are not UTF-8, and a hash takes no maps.
    hashed = sf.hash(*(f"`{name}`" for name, kind in df.dtypes if "map<" not in kind))
    return df.schema.json(), sorted(map(tuple, df.select(sf.hex(texts), hashed).collect()))


def assert_same_table(spark, folder, model, df, *, by_workers=True):
    model.transformToParquet(df, folder / "ours")
    model.transform(df).write.parquet(str(folder / "sparks"))
    assert content(spark, folder / "ours") == content(spark, folder / "sparks")
    assert written_by_workers(folder / "ours") == (by_workers and is_classic(spark))
    assert (folder / "ours/_SUCCESS").exists()
    assert not [*folder.glob("_*"), *folder.glob("ours/*/")]
    return spark.read.parquet(str(folder / "ours"))


@pytest.fixture(scope="module")
def stored(spark, tmp_path_factory):
    """A table in two folders, with Vectors of both kinds, invalid rows and metadata."""
    vectors = [Vectors.dense(1, 2), Vectors.sparse(2, {1: 3}), None]
    rows = [(i, None if i % 5 == 1 else [i, -0.5], vectors[i % 3], i % 2) for i in range(20)]
    rows = [(i, x and [float(value) for value in x], v, part) for i, x, v, part in rows]
    df = spark.createDataFrame(rows, ["id", "x", "v", "part"]).coalesce(1)
    df = df.withMetadata("id", {"comment": "é", "limits": [1, 2], "share": 0.5})
    path = str(tmp_path_factory.mktemp("stored") / "table")
    df.write.partitionBy("part").parquet(path)
    return spark.read.parquet(path)


def test_columns_of_every_safe_type_come_back_the_same(spark, stored, tmp_path):
    values = VALUES | ({"bytes": "x'00ff'"} if internals.limits_batch_bytes(spark) else {})
    columns = [f"if(id % 7 = 3, null, {value}) AS {name}" for name, value in values.items()]
    df = stored.where("id != 4").selectExpr("*", "v AS sent", *columns)
    more = {"spark.sql.execution.arrow.maxRecordsPerBatch": 6}
    with settings(spark, CORRECTED | more):
        saved = assert_same_table(spark, tmp_path, stage(), df)
    assert saved.where("`a.b c` > 5").count() == 6  # For Spark, NaN is the greatest number.


def test_workers_read_the_scalars_of_a_raw_table_from_its_files(spark, tmp_path, monkeypatch):
    names = ["flag", "tiny", "large", "single", "`a.b c`", "text", "cents"]
    columns = [f"if(id % 7 = 3, null, {VALUES[name]}) AS {name}" for name in names]
    rows = spark.range(30).selectExpr("id", *columns, "string(id % 3) AS kind", "id % 2 AS part")
    rows.coalesce(1).write.partitionBy("part").parquet(str(tmp_path / "rows"))
    df = spark.read.parquet(str(tmp_path / "rows")).where("id != 4").withColumn("new", sf.lit(1))
    features = df.select("flag", "tiny", "kind", "cents", "part", "id").toPandas()
    # The label is text, so the workers also name the classes. One class is new to the model.
    known = features[features["kind"] != "2"].replace({"kind": {"0": "zero"}})
    fitted = as_stage(sparknorm.fit(known, "kind", preset="quick", max_epochs=1))
    writers = []
    monkeypatch.setattr(
        parquet_table, "ship", lambda job, spark: writers.append(job) or ship(job, spark)
    )
    saved = assert_same_table(spark, tmp_path, fitted, df)
    assert saved.columns[-2:] == ["predictedLabel", "labelIndex"]
    for writer in writers:
        read = {column.name for column in writer.fetched.values()}
        assert read == set(df.columns) - {"cents", "part", "new"}
    assert len(writers) == is_classic(spark)


@pytest.mark.parametrize("kept", ["id >= 0", None])
def test_whole_row_groups_are_read_unless_rows_are_filtered(spark, tmp_path, kept):
    (tmp_path / "rows").mkdir()
    columns = {f"c{i}": np.arange(2500.0) + i for i in range(7)} | {"id": np.arange(2500) - 9}
    pq.write_table(pa.table(columns), tmp_path / "rows/a.parquet", row_group_size=700)
    pq.write_table(pa.table(columns).drop(["c6"])[:5], tmp_path / "rows/b.parquet")
    df = spark.read.option("mergeSchema", True).parquet(str(tmp_path / "rows"))
    fitted = as_stage(sparknorm.fit(pa.table(columns)[:40], "c0", preset="quick", max_epochs=1))
    saved = assert_same_table(spark, tmp_path, fitted, df.where(kept) if kept else df)
    assert saved.count() == (2491 if kept else 2505)


GRAPH = nn.Graph("x").add(nn.ReLU(), "x", "same").add(nn.MulConstant(3), "x", "thrice")
STAGES = {
    "vectors in place": lambda: stage(inputCol="v", outputCol="V", handleInvalid="skip"),
    "classifier": lambda: NNClassificationModel(
        module=nn.MulConstant(2), featuresCol="x", handleInvalid="keep"
    ),
    "several outputs": lambda: stage(module=GRAPH, inputCol="v"),
    "arrow": lambda: stage(route="arrow", outputType="array<float>", handleInvalid="skip"),
    "values": lambda: stage(outputCols=["p", "q"], route="parquet"),
    "scalars": lambda: stage(module=nn.Power(2), inputCols=["id", "part"], outputCols=["id", "q"]),
    "regressor": lambda: NNRegressionModel(module=nn.Power(2), featuresCol="id"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (i > 2)) for i, name in enumerate(STAGES)]
)
def test_every_kind_of_output(spark, stored, tmp_path, name):
    if name == "values":
        needs_classic(spark)
    model = STAGES[name]()
    df = stored.select("id", "x") if name == "arrow" else stored
    assert_same_table(spark, tmp_path, model, df)


PLANS = {
    "no rows": lambda df: df.where("id < 0"),
    "only invalid rows": lambda df: df.where("x IS NULL"),
    "a join": lambda df: df.join(df.selectExpr("id + 1 AS id", "x AS before"), "id"),
    "a computed input": lambda df: df.withColumn("x", sf.reverse("x")),
    "decimals": lambda df: df.withColumn("x", df.x.cast("array<decimal(9, 3)>")),
    "empty partitions": lambda df: df.repartition(7, "part"),
    "an earlier stage": lambda df: stage(inputCol="v", outputCol="first").transform(df),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (i > 0)) for i, name in enumerate(PLANS)]
)
def test_any_plan_before_the_stage(spark, stored, tmp_path, name):
    assert_same_table(spark, tmp_path, stage(handleInvalid="skip"), PLANS[name](stored))


@slow
def test_files_of_other_writers_and_images(spark, tmp_path):
    (folder := tmp_path / "in").mkdir()
    rows, floats = [[1.0, 2.0], [3.0, 4.0]], pa.float32()
    Image.new("L", (2, 2), 9).save(image := io.BytesIO(), "png")
    tables = [
        {"x": pa.array(rows, pa.list_(floats, 2)), "z": pa.array(rows, pa.large_list(floats))},
        {"z": pa.array(rows, pa.list_(floats))},
        {"file": [image.getvalue(), b"no image"]},
    ]
    for i, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{i}.parquet")
    df = spark.read.schema("x array<float>, z array<float>, file binary").parquet(str(folder))
    assert_same_table(spark, tmp_path / "a", stage(), df.drop("file"))
    images = stage(inputCol="file", image=ImageOptions(size=2))
    limited = internals.limits_batch_bytes(spark)
    assert_same_table(spark, tmp_path / "b", images, df, by_workers=limited)


@slow
@pytest.mark.parametrize(
    ("name", "value", "by_workers"),
    [
        ("spark.sql.parquet.compression.codec", "ZSTD", True),
        ("spark.sql.parquet.compression.codec", "lz4", False),
        ("spark.sql.execution.arrow.useLargeVarTypes", "true", True),
        ("spark.sql.caseSensitive", "true", True),
        ("spark.sql.parquet.enableVectorizedReader", "false", True),
        ("spark.sql.parquet.outputTimestampType", "TIMESTAMP_MILLIS", False),
        ("spark.sql.parquet.datetimeRebaseModeInWrite", "LEGACY", False),
    ],
)
def test_settings(spark, stored, tmp_path, name, value, by_workers):
    df = stored.selectExpr("*", *(f"{VALUES[key]} AS {key}" for key in ("text", "day", "time")))
    with settings(spark, CORRECTED | {name: value}):
        assert_same_table(spark, tmp_path, stage(), df, by_workers=by_workers)


def test_what_is_not_known_to_be_safe_takes_sparks_writer(spark, stored, tmp_path):
    needs_classic(spark)
    assert file_format(spark, stored.schema) is not None
    for value in ("null", "interval 1 day", "struct(1 a, 2 A)", "map(array(1), 1)", "1 AS ID"):
        aliased = value if " AS " in value else f"{value} AS other"
        assert file_format(spark, stored.selectExpr("*", aliased).schema) is None
    assert file_format(spark, stored.withMetadata("x", {"parquet.field.id": 1}).schema) is None
    for name, value in {
        "parquet.encryption.footer.key": "a",
        "fs.permissions.umask-mode": "077",
        "spark.sql.files.maxRecordsPerFile": 5,
        "spark.sql.parquet.writeLegacyFormat": "TRUE",
    }.items():
        with setting(spark, name, value):
            assert file_format(spark, stored.schema) is None
    assert_same_table(spark, tmp_path, stage(inputCols=["id"]), stored, by_workers=False)


@slow
def test_a_later_step_nested_vectors_and_another_file_system_take_sparks_writer(
    spark, stored, tmp_path
):
    needs_classic(spark)
    nested = stored.withColumn("both", sf.array("v", "v"))
    assert_same_table(spark, tmp_path, stage(), nested, by_workers=False)
    write_parquet(stage().transform(stored).where("id < 3"), str(tmp_path / "later"))
    assert spark.read.parquet(str(tmp_path / "later")).count() == 3
    mount = "fs.viewfs.mounttable.written.link./tables"
    spark.sparkContext._jsc.hadoopConfiguration().set(mount, tmp_path.as_uri())
    stage().transformToParquet(stored, "viewfs://written/tables/mounted")
    assert not written_by_workers(tmp_path / "mounted")
    assert spark.read.parquet(str(tmp_path / "mounted")).count() == 20


def test_a_retried_task_counts_once_and_rows_stay_with_their_outputs(spark, tmp_path, monkeypatch):
    needs_classic(spark)
    monkeypatch.setattr(parquet_table, "ROW_GROUP_BYTES", 3 << 20)
    x = np.arange(1500, dtype=np.float32)[:, None] + np.zeros(1024, np.float32)
    table = pa.table({"id": range(len(x)), "x": list(x)})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=700)
    marker = tmp_path / "failed"

    class FailsOnce(nn.Module):
        def apply(self, x, ctx):
            if len(x) and x[-1, 0] == 1499 and TaskContext.get().attemptNumber() == 0:
                marker.write_text(str(len(list(tmp_path.glob("_*/_attempts/*.parquet")))))
                raise RuntimeError("the first attempt fails")
            return -x, None

    df = spark.read.parquet(str(tmp_path / "in.parquet"))
    stage(module=FailsOnce()).transformToParquet(df, tmp_path / "out")
    assert marker.read_text() == "1"
    (file,) = (tmp_path / "out").rglob("*.parquet")
    assert pq.read_metadata(file).num_row_groups > 2
    saved = pq.read_table(file).to_pandas()
    assert saved.id.tolist() == list(range(len(x)))
    assert np.array_equal(np.stack(saved.x), x)
    assert np.array_equal(np.stack(saved.output), -x)


def test_an_older_table_is_replaced_only_when_asked_and_only_by_a_whole_one(
    spark, stored, tmp_path
):
    path = tmp_path / "new folder/100% é"
    stage().transformToParquet(stored.where("id < 3"), path)
    before = {file: file.read_bytes() for file in path.iterdir()}
    with no_jobs(spark), pytest.raises(ConfigError, match="exists; pass overwrite=True"):
        stage().transformToParquet(stored, path)
    with pytest.raises(DataError, match="column 'x' has a null row"):
        stage(handleInvalid="error").transformToParquet(stored, path, overwrite=True)
    assert {file: file.read_bytes() for file in path.iterdir()} == before
    assert list(path.parent.iterdir()) == [path]
    cached = spark.read.parquet(str(path)).cache()
    assert cached.count() == 3
    stage().transformToParquet(stored, path, overwrite=True)
    assert spark.read.parquet(str(path)).count() == 20
    cached.unpersist()


def test_spark_notices_damage_to_a_file_that_workers_wrote(spark, stored, tmp_path):
    with setting(spark, "spark.sql.parquet.compression.codec", "none"):
        stage().transformToParquet(stored.where("id = 19"), tmp_path / "out")
    value = np.float64(38).tobytes()
    for file in (tmp_path / "out").glob("*.parquet"):
        file.write_bytes(file.read_bytes().replace(value, b"\1" + value[1:]))
    with pytest.raises(Exception) as raised:  # noqa: PT011
        spark.read.parquet(str(tmp_path / "out")).collect()
    assert "hecksum" in internals.full_text(raised.value)


def test_bad_arguments_are_refused(spark, stored, tmp_path):
    stream = spark.readStream.schema("x array<double>").parquet(str(tmp_path))
    with pytest.raises(DataError, match="use writeStream"):
        stage().transformToParquet(stream, tmp_path / "out")
    for arguments, message in (
        ([""], "is empty"),
        ([None], "the path of a folder"),
        ([tmp_path / "out", "append"], "True or False"),
    ):
        with pytest.raises(ConfigError, match=message):
            stage().transformToParquet(stored, *arguments)
