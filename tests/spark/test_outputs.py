"""An overwrite loses nothing, whether the driver moves the files, a worker does, or nobody can."""

import pytest

from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import internals
from sparknorm.spark.scoring.parquet_table import write_parquet
from sparknorm.spark.storage.outputs import OutputFolder
from tests.spark.support import is_classic, needs_classic

pytestmark = [pytest.mark.connect, pytest.mark.oldest]


def rows(spark, count):
    return spark.range(count, numPartitions=1)


def test_the_input_is_found_behind_links_views_caches_and_subqueries(spark, tmp_path):
    rows(spark, 3).write.parquet(path := str(tmp_path / "raw 100%"))
    (tmp_path / "link").symlink_to(path)
    df, linked = spark.read.parquet(path), spark.read.parquet(str(tmp_path / "link"))
    df.createOrReplaceTempView("raw")
    subquery = spark.sql("SELECT * FROM range(2) WHERE id < (SELECT max(id) FROM raw)")
    cached = df.where("id > 0").cache()
    for frame in (df, linked, rows(spark, 2).join(spark.table("raw"), "id"), cached, subquery):
        with pytest.raises(ConfigError, match="holds the input"):
            write_parquet(frame, path, overwrite=True)
    for other in (tmp_path / "link", tmp_path, f"file://{path}/../link/"):
        with pytest.raises(ConfigError, match="holds the input"):
            write_parquet(df, str(other), overwrite=True)
    cached.unpersist()
    spark.catalog.dropTempView("raw")


def test_a_link_stays_and_its_target_keeps_its_permissions(spark, tmp_path):
    rows(spark, 3).write.parquet(str(target := tmp_path / "first"))
    target.chmod(0o750)
    (link := tmp_path / "latest").symlink_to("first")
    write_parquet(rows(spark, 5), str(link), overwrite=True)
    assert link.is_symlink()
    assert (spark.read.parquet(str(target)).count(), target.stat().st_mode & 0o777) == (5, 0o750)
    assert sorted(tmp_path.iterdir()) == [target, link]


def test_a_writer_that_is_overtaken_keeps_its_draft(spark, tmp_path, recwarn):
    def save(draft, mode):
        rows(spark, 3).write.parquet(draft, mode)
        write_parquet(rows(spark, 5), path)

    OutputFolder(spark, path := str(tmp_path / "table")).write(save, overwrite=True)
    assert spark.read.parquet(path).count() == 3
    assert any("still running" in str(each.message) for each in recwarn) != is_classic(spark)


def test_a_table_that_cannot_be_moved_in_leaves_the_old_one(spark, store, tmp_path, monkeypatch):
    needs_classic(spark)
    write_parquet(rows(spark, 3), path := f"{store}/table")
    with pytest.raises(ConfigError, match="holds the input"):
        write_parquet(spark.read.parquet(str(tmp_path / "table")), path, overwrite=True)
    move = internals.HadoopPath.move_to
    monkeypatch.setattr(
        internals.HadoopPath, "move_to", lambda a, b: not str(a).endswith(".tmp") and move(a, b)
    )
    with pytest.raises(OSError, match=r"cannot move the result.*the old table is whole there"):
        write_parquet(rows(spark, 5), path, overwrite=True)
    assert spark.read.parquet(path).count() == 3
    assert list(tmp_path.iterdir()) == [tmp_path / "table"]


def test_where_nothing_moves_files_a_whole_table_exists_throughout(spark, store, monkeypatch):
    monkeypatch.setattr(internals, "classic_context", lambda spark: None)
    write_parquet(rows(spark, 3), path := f"{store}/table")
    with pytest.raises(Exception, match="bad row"):
        write_parquet(
            rows(spark, 1).selectExpr("int(raise_error('bad row'))"), path, overwrite=True
        )
    assert spark.read.parquet(path).count() == 3
    write_parquet(rows(spark, 4), path, overwrite=True)
    assert spark.read.parquet(path).count() == 4

    def fail(draft, target):
        raise OSError

    with pytest.raises(OSError, match="the new table is whole in") as raised:
        OutputFolder(spark, path).write(rows(spark, 5).write.parquet, overwrite=True, copy=fail)
    assert spark.read.parquet(str(raised.value).rpartition(" in ")[2]).count() == 5
    with pytest.raises(ConfigError, match="another job is replacing"):
        write_parquet(rows(spark, 6), path, overwrite=True)


@pytest.mark.slow
def test_where_nothing_moves_files_a_stage_replaces_only_a_stage(spark, store, monkeypatch):
    monkeypatch.setattr(internals, "classic_context", lambda spark: None)
    for net in (nn.ReLU(), nn.Tanh()):
        writer = ModuleTransformer(module=net, inputCol="x").write().overwrite()
        writer.save(f"{store}/models/stage")
    with pytest.raises(ConfigError, match="is not a saved stage"):
        writer.save(f"{store}/models")
    assert ModuleTransformer.load(f"{store}/models/stage").module == nn.Tanh()


def test_only_the_partitions_that_are_written_are_replaced(spark, tmp_path):
    stage, path = ModuleTransformer(module=nn.ReLU(), inputCol="x"), tmp_path / "table"

    def write(x, days, by="dt", **how):
        df = spark.createDataFrame([(x, day, 0) for day in days], "x double, dt string, n int")
        stage.transformToParquet(df, path, partitionBy=[by], **how)
        return {(row.dt, *row.output) for row in spark.read.parquet(str(path)).collect()}

    write(1.0, ["a", "b/c", None], replacePartitions=True)
    replaced = write(2.0, ["b/c", None, "d"], replacePartitions=True)
    assert replaced == {("a", 1), ("b/c", 2), (None, 2), ("d", 2)}
    with pytest.raises(ConfigError, match="not partitioned by n"):
        write(3.0, ["a"], "n", replacePartitions=True)
    assert write(3.0, ["a"], overwrite=True) == {("a", 3)}
