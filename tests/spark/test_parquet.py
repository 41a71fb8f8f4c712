"""The route on which workers read tensors from the files themselves."""

import os
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pyspark.sql import functions as sf

from sparknorm import nn
from sparknorm.errors import ConfigError, DataError
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import fit_statistics
from sparknorm.spark.parquet import fetching as parquet
from sparknorm.spark.parquet import files as parquet_files
from sparknorm.spark.parquet.checksums import checksum_path, matches_checksums
from sparknorm.spark.parquet.files import StoredColumn
from tests.spark.support import needs_classic, no_jobs, setting

X = StoredColumn("x", pa.list_(pa.float32()))


def write(path, ids, kind=None, name="x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [None if i % 11 == 5 else [i, -i] for i in ids]
    columns = {"id": list(ids), name: pa.array(rows, kind or pa.list_(pa.float32()))}
    pq.write_table(pa.table(columns), path, row_group_size=20)


def locator(path, row):
    status = path.stat()
    time = status.st_mtime_ns // 1_000_000
    return {"file": path.as_uri(), "row": row, "size": status.st_size, "time": time}


@given(st.lists(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 69)), min_size=1)))
def test_any_rows_come_in_their_order(tmp_path, monkeypatch, batches):
    monkeypatch.setattr(parquet_files, "_BATCH_BYTES", 1)
    firsts = {"a": 0, "b": 100}
    for name, first in firsts.items():
        write(tmp_path / name, range(first, first + 70))
    locators = [
        pa.array([locator(tmp_path / name, row) for name, row in batch]) for batch in batches
    ]
    ids = [firsts[name] + row for batch in batches for name, row in batch]
    found = [row for chunk in parquet.fetch(X, locators) for row in chunk.to_pylist()]
    assert found == [None if i % 11 == 5 else [i, -i] for i in ids]


@pytest.mark.parametrize("when", ["before it is opened", "while it is read"])
def test_a_file_that_changes_is_an_error(tmp_path, when):
    write(path := tmp_path / "a", range(70))
    chunks = parquet.fetch(X, [pa.array([locator(path, row) for row in range(70)])])
    if when == "while it is read":
        assert len(next(chunks)) == 20
    os.utime(path, (5, 5))
    with pytest.raises(DataError, match="has changed since it was listed"):
        list(chunks)


def test_page_checksums_are_verified(tmp_path):
    table, path = pa.table({"x": pa.array([[1.5, 2.5]], X.kind)}), tmp_path / "a"
    options = {"compression": "none", "write_statistics": False}
    pq.write_table(table, path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(b"\0\0\xc0\x3f", b"\1\0\xc0\x3f"))
    with pytest.raises(DataError, match=r"is damaged .*checksum"):
        list(parquet.fetch(X, [pa.array([locator(path, 0)])]))


@given(st.binary(min_size=1, max_size=200), st.integers(1, 40), st.data())
def test_hadoops_checksums_catch_any_flipped_bit(tmp_path, content, block, data):
    path = tmp_path / "a"
    sums = (zlib.crc32(content[i : i + block]).to_bytes(4) for i in range(0, len(content), block))
    checksum_path(path).write_bytes(b"crc\0" + block.to_bytes(4) + b"".join(sums))
    place = data.draw(st.integers(0, len(content) - 1))
    start, end = data.draw(st.integers(0, place)), data.draw(st.integers(place + 1, len(content)))
    damaged = bytearray(content)
    damaged[place] ^= 1 << data.draw(st.integers(0, 7))
    for stored in (content, damaged):
        path.write_bytes(stored)
        with path.open("rb") as file:
            assert matches_checksums(path, file.fileno(), start, end) == (stored is content)


def doubled(route, **params):
    return ModuleTransformer(
        module=nn.MulConstant(2), inputCol="x", handleInvalid="keep", route=route, **params
    )


def test_it_gives_what_spark_reads(spark, tmp_path):
    needs_classic(spark)
    root = tmp_path / "my table 100%"
    write(root / "day=1/a.parquet", range(150))
    write(root / "day=2/long lists é+#.parquet", range(150, 170), pa.large_list(pa.float32()))
    write(root / "day=2/before the column.parquet", range(170, 180), name="other")
    write(root / "day=3/fixed size.parquet", range(182, 190), pa.list_(pa.float32(), 2))
    with setting(spark, "spark.sql.files.maxPartitionBytes", 2500):
        df = spark.read.schema("id long, x array<float>").parquet(str(root))
        df = df.where("id % 3 != 0").withColumn("twice", 2 * df.id)
        with no_jobs(spark):
            direct = doubled("parquet").transform(df)
        assert direct.schema == doubled("pandas").transform(df).schema
        assert sorted(direct.collect()) == sorted(doubled("pandas").transform(df).collect())
        fitted = [
            fit_statistics(nn.BatchNorm(2), df, "x", handle_invalid="skip", route=route)
            for route in ("parquet", "arrow")
        ]
    assert_allclose(fitted[0].running_var, fitted[1].running_var, rtol=1e-14)


def test_it_is_not_taken_where_the_files_might_say_something_else(spark, tmp_path):
    needs_classic(spark)
    write(tmp_path / "a.parquet", range(3))
    df = spark.read.parquet(str(tmp_path))
    changed = df.withColumn("x", sf.reverse("x"))
    assert [row.output for row in doubled("auto").transform(changed).collect()][2] == [-4, 4]
    for other in (changed, df.union(df), df.repartition(2), df.limit(1), df.select("x").cache()):
        with pytest.raises(ConfigError, match="comes unchanged"):
            doubled("parquet").transform(other.select("x"))
    spark.catalog.clearCache()
