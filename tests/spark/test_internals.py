"""Private calls into Spark stay in one module, and each has a way round."""

import ast
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from pyspark.ml.param import Param, Params

import sparknorm
from sparknorm import nn
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import internals
from sparknorm.spark.storage.folders import Folder
from tests.spark.support import needs_classic, setting

PACKAGE = Path(sparknorm.__file__).parent
PRIVATE = re.compile(
    r"_j(vm|sc|df|c|rdd|conf|reader|write|sparkSession)|_java_obj|_gateway|_sc|_active_spark_context"
    r"|_dummy|_ensure_initialized|_get_metadata_to_save|_stack[tT]race|_(defaultP|p)aramMap"
    r"|__globPaths__|sparkContext"
)


def private_uses(source):
    """Attributes, and the strings that `getattr` or an option would take."""
    for node in ast.walk(ast.parse(source)):
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
        if isinstance(name, str) and PRIVATE.fullmatch(name):
            yield name


def test_private_spark_calls_are_in_the_platform_modules():
    users = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(private_uses(path.read_text()))
    }
    assert users == {"spark/internals.py", "spark/platform/hadoop_files.py"}


def refuse(*arguments):
    raise RuntimeError("not allowed on this platform")


@pytest.fixture(params=["with the JVM", "without"])
def any_platform(request, spark, monkeypatch):
    if request.param == "without":
        needs_classic(spark)
        monkeypatch.setattr(internals, "classic_context", lambda spark: None)
    return spark


def test_a_session_that_refuses_everything():
    class Locked:
        sparkContext = conf = property(refuse)  # noqa: N815

    spark, ran = Locked(), threading.Event()
    assert internals.classic_context(spark) is None
    assert internals.task_slots(spark) is None
    assert internals.HadoopPath.of(spark, "/data") is None
    assert internals.setting(spark, "spark.master", "unset") == "unset"
    assert internals.setting(spark, "spark.master", "unset", hidden="hidden") == "hidden"
    assert not internals.cancel_tagged(spark, "tag")
    internals.tagged_thread(spark, "tag", ran.set).start()
    assert ran.wait(60)


def test_a_setting_has_sparks_default_or_the_callers(spark):
    assert internals.setting(spark, "spark.sql.caseSensitive", hidden="hidden") == "false"
    assert internals.setting(spark, "spark.sql.unheardOf", "unset", hidden="hidden") == "unset"


def test_params_can_be_declared_without_sparks_placeholder(monkeypatch):
    monkeypatch.delattr(Params, "_dummy")

    class Tuned(Params):
        depth = Param(internals.unowned_params(), "depth", "")

    stage = Tuned()
    assert stage.depth.parent == stage.uid


@pytest.mark.connect
def test_a_folder_is_seen_literally(any_platform, tmp_path):
    for name in ("run[1]/notes.txt", "run1/_SUCCESS", "twin/twin", "file"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "empty").mkdir()

    def folder(name):
        return Folder(any_platform, f"{tmp_path}/{name}")

    assert [folder(name).exists() for name in ("run[1]", "empty", "run*")] == [True, True, False]
    assert [folder(name).exists("_SUCCESS") for name in ("run1", "run[1]")] == [True, False]
    members = [folder(name).has_members() for name in ("run[1]", "twin", "empty", "file")]
    assert members == [True, True, False, False]
    assert folder("run1").covers(f"{tmp_path}/run1/part")
    assert not folder("run").covers(f"{tmp_path}/run1")


@pytest.mark.oldest
@pytest.mark.connect
def test_a_stage_is_overwritten_in_the_dynamic_partition_mode(any_platform, tmp_path):
    path = str(tmp_path / "stage")
    ModuleTransformer(module=nn.ReLU(), inputCol="x").save(path)
    with setting(any_platform, "spark.sql.sources.partitionOverwriteMode", "dynamic"):
        ModuleTransformer(module=nn.Tanh(), inputCol="x").write().overwrite().save(path)
    assert sparknorm.load(path) == nn.Tanh()


def test_a_stage_is_overwritten_on_a_file_system_that_the_session_set_up(spark, tmp_path):
    (tmp_path / "stage").mkdir()
    with (
        setting(spark, "fs.viewfs.impl.disable.cache", "true"),
        setting(spark, "fs.viewfs.mounttable.store.link./models", tmp_path.as_uri()),
    ):
        stage = ModuleTransformer(module=nn.Tanh(), inputCol="x")
        stage.write().overwrite().save("viewfs://store/models/stage")
    assert sparknorm.load(tmp_path / "stage") == nn.Tanh()


def test_names_that_hadoop_reads_as_syntax_can_be_read(spark, tmp_path):
    needs_classic(spark)
    (folder := tmp_path / "day[1]").mkdir()
    (folder / "cam 10:15.png").write_bytes(b"pixels")
    options = internals.literal_read_options(spark, str(folder)) | internals.UNCHECKED_LOCAL_FILES
    files = spark.read.format("binaryFile").options(**options).load(str(folder))
    assert [row.content for row in files.collect()] == [b"pixels"]


def test_a_folder_is_listed_where_the_statuses_are_of_a_subclass(spark):
    needs_classic(spark)
    hadoop = spark._jvm.org.apache.hadoop.fs
    statuses = spark.sparkContext._gateway.new_array(hadoop.LocatedFileStatus, 1)
    statuses[0] = hadoop.LocatedFileStatus()
    statuses[0].setPath(hadoop.Path("/folder/name"))
    like_s3a = SimpleNamespace(listStatus=lambda path: statuses)
    assert internals.HadoopPath(like_s3a, None, spark._jvm).names() == ["name"]
