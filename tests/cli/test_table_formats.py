"""The Parquet files of a Delta, Iceberg or Hudi table are never taken for its rows."""

import pandas as pd
import pytest
from pyspark.sql import DataFrame

from sparknorm.errors import ConfigError
from sparknorm.spark import internals
from sparknorm.spark.scoring.parquet_table import write_parquet
from sparknorm.spark.storage.paths import InputFiles
from tests.spark.support import needs_classic

pytestmark = [pytest.mark.connect, pytest.mark.oldest, pytest.mark.usefixtures("spark")]

LOGS = {
    "Delta": f"_delta_log/{0:020}.json",
    "Iceberg": "metadata/v1.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}
PART = "data/day=1/part-00000.parquet"


def make_table(folder, log):
    for name in (log, PART):
        (folder / name).parent.mkdir(parents=True)
    (folder / log).write_text("{}")
    pd.DataFrame({"x": [1.0, 2.0]}).to_parquet(folder / PART)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("Delta", "lake/table"),
        ("Delta", "lake"),
        ("Iceberg", f"lake/table/{PART}"),
        ("Iceberg", "lake/*/data/*/*.parquet"),
        ("Hudi", "lake/table/data/day=1"),
    ],
)
def test_a_command_refuses_them(run, tmp_path, name, path):
    make_table(tmp_path / "lake/table", LOGS[name])
    printed = run("fit", "--input", tmp_path / path, "--save", "m.safetensors", code=1)
    assert f"the {name} table" in printed


def test_they_are_found_behind_a_link_and_at_a_uri(spark, run, tmp_path, store):
    needs_classic(spark)
    make_table(tmp_path / "table", LOGS["Iceberg"])
    (tmp_path / "link").symlink_to("table/data")
    for path in (tmp_path / "link", f"{store}/table/data"):
        assert "the Iceberg table" in run("fit", "--input", path, "--save", "m.safetensors", code=1)


def test_another_folder_called_metadata_is_no_log(spark, tmp_path):
    make_table(tmp_path, "metadata/notes.json")
    assert len(InputFiles.at(spark, str(tmp_path / "data"), (".parquet",)).files) == 1


def test_no_partition_is_replaced_or_added_behind_the_log(spark, tmp_path):
    make_table(tmp_path, LOGS["Delta"])
    for path in ("data/day=1", "data/day=2", PART):
        with pytest.raises(ConfigError, match="only Delta may change"):
            write_parquet(spark.range(1), str(tmp_path / path), overwrite=True)
    assert pd.read_parquet(tmp_path / "data").x.tolist() == [1, 2]


def test_no_route_reads_the_files_of_a_subclass_of_the_parquet_format(spark, tmp_path):
    """Delta's format is one, which leaves out the rows of its deletion vectors."""
    needs_classic(spark)
    make_table(tmp_path, "notes/none")
    df = spark.read.parquet(str(tmp_path / PART))
    plain = df._jdf.queryExecution().analyzed().relation()
    compiler = spark._jvm.org.codehaus.janino.SimpleCompiler()
    parent = plain.fileFormat().getClass().getName()
    compiler.cook(f"public class ParquetFileFormat extends {parent} {{}}")
    subclass = compiler.getClassLoader().loadClass("ParquetFileFormat").newInstance()

    def scan_with(file_format):
        parts = plain.location(), plain.partitionSchema(), plain.dataSchema(), plain.bucketSpec()
        relation = plain.copy(*parts, file_format, plain.options(), spark._jsparkSession)
        frame = DataFrame(spark._jsparkSession.baseRelationToDataFrame(relation), spark)
        return internals.parquet_scan(frame)

    assert scan_with(plain.fileFormat()) is not None
    assert scan_with(subclass) is None
