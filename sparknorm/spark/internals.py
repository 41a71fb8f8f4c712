"""The private calls into Spark, except for listing files, and the differences between versions.

Spark Connect has no JVM on the client, and a vendor's Spark may forbid or rename any private
member, with an error of any type. So each function here says what it gives when Spark refuses,
and its callers have a way round that needs only the DataFrame API.
"""

import json
import re
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import pyspark
from pyspark.ml.param import Params
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql.pandas import functions as udfs
from pyspark.sql.types import StructType

from sparknorm.errors import ConfigError

LITERAL_PATHS = {"__globPaths__": "false"}
_GLOB_CHARACTERS = "\\{}[]*?"


# Sessions and settings


def active_session() -> SparkSession | None:
    """The session of this thread, or else of this process, if one is running."""
    try:
        return SparkSession.active()
    except Exception:
        return None


def is_connect(spark: SparkSession) -> bool:
    """Whether the session is a client of a Spark Connect server."""
    return type(spark).__module__.startswith("pyspark.sql.connect")


def classic_context(spark: SparkSession) -> Any:
    """The SparkContext, or None under Spark Connect and on a platform that withholds it."""
    try:
        return None if is_connect(spark) else spark.sparkContext
    except Exception:
        return None


def spark_version(spark: SparkSession) -> tuple[int, ...]:
    """The major and minor version of the Spark that runs the jobs, such as (4, 1)."""
    return tuple(int(part) for part in spark.version.split(".")[:2])


def is_dataframe(value: object) -> bool:
    """Whether `value` is a Spark DataFrame. Before Spark 4, Connect's has no common base class."""
    return any(
        kind.__name__ == "DataFrame" and kind.__module__.startswith("pyspark.sql.")
        for kind in type(value).__mro__
    )


def oldest_java() -> int:
    """The lowest major version of Java on which the installed PySpark starts."""
    return 8 if pyspark.__version__.startswith("3.") else 17


def setting(spark: SparkSession, name: str, default: str = "", *, hidden: str | None = None) -> str:
    """The value of a setting, or `default` if it has none.

    A platform may refuse to show a setting. The result is then `hidden`, for a caller that must
    assume the worst, or else `default`.
    """
    try:
        value = spark.conf.get(name, None)
    except Exception:
        return default if hidden is None else hidden
    if value is None and name.startswith("spark.sql."):
        # Only this form gives Spark's own default. It raises for a name that Spark does not know.
        with suppress(Exception):
            value = spark.conf.get(name)
    return default if value is None else value.strip()


def hadoop_settings(spark: SparkSession, pattern: str) -> dict[str, str] | None:
    """The session's Hadoop settings whose names match a regular expression, or None if hidden."""
    try:
        return dict(spark._jsparkSession.sessionState().newHadoopConf().getValByRegex(pattern))
    except Exception:
        return None


def submitted_settings() -> dict[str, str]:
    """The settings that spark-submit was given, before any session exists.

    The result is empty if Spark will not tell. The session then still starts with them.
    """
    try:
        pyspark.SparkContext._ensure_initialized()
        return dict(pyspark.SparkConf().getAll())
    except Exception:
        return {}


def task_slots(spark: SparkSession) -> int | None:
    """How many tasks the scheduler can run at once, or None if it cannot be asked."""
    try:
        context = classic_context(spark)._jsc.sc()
        profile = context.resourceProfileManager().defaultResourceProfile()
        return int(context.maxNumConcurrentTasks(profile))
    except Exception:
        return None


# Jobs and their errors


def tagged_thread(spark: SparkSession, tag: str, work: Callable[[], None]) -> threading.Thread:
    """A thread, not yet started, that runs `work` so that `cancel_tagged` can stop its jobs.

    The jobs also carry the caller's job group, scheduler pool, tags and other local properties.
    If Spark refuses the tag, they run without it.
    """
    inherited: set[str] = set()
    if is_connect(spark):
        with suppress(Exception):
            inherited = set(spark.getTags())

    def run() -> None:
        with suppress(Exception):
            add = spark.addTag if is_connect(spark) else spark.sparkContext.addJobTag
            for each in {tag, *inherited}:
                add(each)
        work()

    if classic_context(spark) is not None:
        with suppress(Exception):
            # A classic session has tags of its own from Spark 4 on.
            if spark_version(spark) >= (4, 0):
                return threading.Thread(
                    target=pyspark.inheritable_thread_target(spark)(run), daemon=True
                )
            return threading.Thread(target=pyspark.inheritable_thread_target(run), daemon=True)
    return threading.Thread(target=run, daemon=True)


def cancel_tagged(spark: SparkSession, tag: str) -> bool:
    """Cancel the running jobs of a `tagged_thread`. The result is False if Spark refuses."""
    try:
        if is_connect(spark):
            spark.interruptTag(tag)
        else:
            spark.sparkContext.cancelJobsWithTag(tag)
    except Exception:
        return False
    return True


# What follows the last line of a task's own message, in the `full_text` of any version of Spark.
END_OF_MESSAGE = (
    r"\n\s*SQLSTATE: "
    r"|\n\s+at [\w.$/<>]+\(.*?\)$"
    r"|\n(?:JVM|Driver) stacktrace:"
    r"|\n\n(?:During handling of the above|The above exception was)"
    r"|\n(?:Caused by: )?(?:org\.apache|java)\.[\w.$]+"
    r"|\Z"
)


def full_text(error: BaseException) -> str:
    """An error's message with the JVM's chain of causes, which PySpark leaves out of some."""
    traces = (getattr(error, name, None) for name in ("_stackTrace", "_stacktrace", "stackTrace"))
    return "\n".join([str(error), *(trace for trace in traces if isinstance(trace, str))])


# Sending data to the executors


def broadcast(context: Any, value: bytes) -> Any:
    """A broadcast that leaves nothing behind once no plan refers to it. Only tasks can read it.

    PySpark keeps a file of each broadcast until the session ends, for tasks in the driver's own
    JVM. Without the block that names that file, those fetch the value as other executors do, and
    the file can go. If Spark refuses, it stays.
    """
    variable = context.broadcast(value)
    with suppress(Exception):
        java, storage = context._jvm.java.lang, context._jvm.org.apache.spark.storage
        # Py4J would list all the methods of SparkEnv, and some need classes that Spark lacks.
        gives = java.invoke.MethodType.methodType(storage.BlockManager._java_lang_class)
        lookup = java.invoke.MethodHandles.publicLookup()
        blocks = lookup.bind(context._jsc.sc().env(), "blockManager", gives).invokeWithArguments([])
        blocks.removeBlock(storage.BroadcastBlockId(variable._jbroadcast.id(), ""), False)
        Path(variable._path).unlink()
    return variable


def broadcast_value(variable: Any) -> bytes:
    """In a task, the value of a broadcast. PySpark would keep a copy, which it can read again."""
    value: bytes = variable.value
    if hasattr(variable, "_path"):
        vars(variable).pop("_value", None)
    return value


def artifact_path(name: str) -> Path:
    """In a task, a file that a Spark Connect client added to its session."""
    return Path(pyspark.SparkFiles.get(name))


# UDFs and the optimizer


def has_arrow_udf(spark: SparkSession | None) -> bool:
    """Whether a UDF can take Arrow arrays as they are, which it can from Spark 4.1."""
    return hasattr(udfs, "arrow_udf") and (spark is None or spark_version(spark) >= (4, 1))


def limits_batch_bytes(spark: SparkSession) -> bool:
    """Whether Spark bounds the bytes of a batch for Python, and not only its rows."""
    return spark_version(spark) >= (4, 1)


def fed_by_rows(result: Column) -> Column:
    """`result`, the output of a UDF, with a projection between the UDF and a file scan.

    Fed columnar batches, a UDF in Spark 4.3 fails if any column is a Vector, and otherwise takes
    twice as long. This condition always holds. Spark cannot fold the lambda to a constant, and
    computes what `nullif` reads twice in a projection of its own.
    """
    return sf.when(sf.expr("nullif(exists(array(0), zero -> zero = 0), false)"), result)


def marked_as_fallible(value: Column) -> Column:
    """`value`, marked so that Spark moves no condition on it below a join or another filter.

    Spark 4 leaves in place a condition that may raise, and takes `sequence` with a step for one.
    Unlike a nondeterministic column, this one is still allowed in aggregates and join conditions.
    Spark 3.5 ignores the mark.
    """
    return sf.when(sf.expr("exists(array(0), zero -> size(sequence(zero, 0, 1)) = 1)"), value)


# Query plans


def materialized(df: DataFrame) -> DataFrame:
    """The rows of `df`, computed now and held by the executors, so that no source is read again.

    Spark Connect 3.5 has no checkpoints. There the rows are cached, and keep their lineage.
    """
    try:
        return df.localCheckpoint()
    except NotImplementedError:
        df.persist().count()
        return df


def source_files(df: DataFrame) -> list[str]:
    """The URIs that `df` reads, also through a cache or a subquery, which `inputFiles` omits.

    If the JVM is out of reach, such a scan gives only the first of the paths that it was given.
    """
    try:
        scala = classic_context(df.sparkSession)._jvm.scala.Predef
        analyzed, uris = df._jdf.queryExecution().analyzed(), []
        for plan in [analyzed, *_items(analyzed.subqueriesAll())]:
            for leaf in _items(plan.collectLeaves()):
                uris += _files_of_leaf(leaf, scala)
        return [unquote(uri) for uri in uris if uri]
    except Exception:
        uris = [unquote(uri) for uri in df.inputFiles()]
    with suppress(Exception):
        text = df._explain_string(mode="formatted")  # type: ignore[operator]
        uris += re.findall(r"^Location: \w+ ?\[(.+?)(?:, \.\.\. \d+ entries)?\]$", text, re.M)
    return uris


def _files_of_leaf(leaf: Any, scala: Any) -> list[str]:
    node = leaf.nodeName()
    if node == "HiveTableRelation":
        return [leaf.tableMeta().location().toString()]
    if node == "LogicalRelation" and leaf.relation().getClass().getName().endswith("FsRelation"):
        files = leaf.relation().inputFiles()
    elif node == "DataSourceV2Relation" and ".datasources.v2." in leaf.table().getClass().getName():
        files = leaf.table().fileIndex().inputFiles()
    else:
        return []
    # Joined in the JVM, since each item of an array would take a round trip.
    return str(scala.genericWrapArray(files).mkString("\n")).split("\n")


def _items(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]


@dataclass(frozen=True)
class ParquetScan:
    """A scan by Spark's own Parquet reader, of files that are already listed."""

    uris: list[str]
    # The columns that are read from the files, and those that come from the names of folders.
    schema: StructType
    partition_columns: list[str]
    # The reader's options, with their names in lower case.
    options: dict[str, str]
    # False if the DataFrame has every row of the files once.
    is_filtered: bool


_PARQUET_FORMAT = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"
# A partitioned table of a catalog is not of this class. It lists its files only for each query,
# which may take a job. Nor is a stream's output, whose log may give a file an outdated time.
_LISTED_FILES = "InMemoryFileIndex"
_LOCAL_FILE_SYSTEMS = (
    "org.apache.hadoop.fs.LocalFileSystem",
    "org.apache.hadoop.hive.ql.io.ProxyLocalFileSystem",
)


def parquet_scan(df: DataFrame) -> ParquetScan | None:
    """The scan from which every column of `df` comes unchanged, through selections and filters.

    The result is None for any other plan, for cached rows, and if the JVM is out of reach.
    """
    try:
        plan = df._jdf.queryExecution().withCachedData()
        wanted, is_filtered = plan.outputSet(), False
        while (node := plan.nodeName()) in ("Project", "Filter", "SubqueryAlias") or (
            # An earlier stage of ours leaves such a node.
            node == "Generate" and plan.generator().nodeName() == "Stack"
        ):
            plan, is_filtered = plan.child(), is_filtered or node in ("Filter", "Generate")
        if node != "LogicalRelation" or not wanted.subsetOf(plan.outputSet()):
            return None
        table = plan.relation()
        if (
            table.getClass().getSimpleName() != "HadoopFsRelation"
            or table.fileFormat().getClass().getName() != _PARQUET_FORMAT
            or table.location().getClass().getSimpleName() != _LISTED_FILES
        ):
            return None
        options, pairs = {}, table.options().iterator()
        while pairs.hasNext():
            pair = pairs.next()
            options[pair._1().lower()] = str(pair._2())
        # Joined in the JVM, since each item of an array would take a round trip.
        scala = classic_context(df.sparkSession)._jvm.scala.Predef
        uris = scala.genericWrapArray(table.location().inputFiles()).mkString("\n")
        return ParquetScan(
            uris.split("\n") if uris else [],
            StructType.fromJson(json.loads(table.dataSchema().json())),
            list(table.partitionSchema().fieldNames()),
            options,
            is_filtered,
        )
    except Exception:
        return None


def has_plain_local_files(spark: SparkSession) -> bool:
    """Whether `file:` paths are known to mean to Spark what they mean to the operating system."""
    root = HadoopPath.of(spark, "file:/")
    return root is not None and root.local_path() is not None


# pyspark.ml


def unowned_params() -> Params:
    """The parent of a param that is declared on a class. Each instance then adopts a copy."""
    try:
        return Params._dummy()
    except Exception:
        parent = Params()
        parent.uid = "undefined"
        return parent


def set_uid(stage: Params, uid: str) -> None:
    """Give a stage another uid, and move its params along. PySpark's own readers do the same."""
    stage._resetUid(uid)


# File systems


class HadoopPath:
    """A path on one of Spark's file systems, taken literally: `*` is a character like any other."""

    def __init__(self, system: Any, path: Any, jvm: Any) -> None:
        self._system, self._path, self._jvm = system, path, jvm

    @classmethod
    def of(cls, spark: SparkSession, path: str, *, strict: bool = False) -> Self | None:
        """The path under the session's own settings, or None if the JVM is out of reach.

        An unknown scheme is a ConfigError. If Hadoop has another objection, it is raised only
        with `strict`, since a platform may let Spark's own reader and writer do more than us.
        """
        try:
            jvm = classic_context(spark)._jvm
            # Unlike the context's configuration, this one has what `spark.conf.set` was given.
            settings = spark._jsparkSession.sessionState().newHadoopConf()
        except Exception:
            return None
        try:
            place = jvm.org.apache.hadoop.fs.Path(path)
            system = place.getFileSystem(settings)
            return cls(system, system.makeQualified(place), jvm)
        except Exception as error:
            check_scheme(path, error)
            if strict:
                raise
            return None

    def __str__(self) -> str:
        return str(self._path.toString())

    def local_path(self) -> Path | None:
        """This path for the operating system, or None unless it is known to mean the same there."""
        try:
            is_local = self._system.getClass().getName() in _LOCAL_FILE_SYSTEMS
            return Path(self._path.toUri().getPath()) if is_local else None
        except Exception:
            return None

    def on_same_system(self, path: str) -> Self:
        """Another path on this file system."""
        return type(self)(self._system, self._jvm.org.apache.hadoop.fs.Path(path), self._jvm)

    def resolved(self) -> str:
        """Where this path leads through a mount table, or the path itself if nothing is there."""
        return str(self._system.resolvePath(self._path).toString()) if self.exists() else str(self)

    def exists(self) -> bool:
        return bool(self._system.exists(self._path))

    def is_folder(self) -> bool:
        return self.exists() and bool(self._system.getFileStatus(self._path).isDirectory())

    def size(self) -> int:
        return int(self._system.getFileStatus(self._path).getLen())

    def names(self) -> list[str]:
        """Those of the files and folders directly within this folder, hidden ones too."""
        java, hadoop = self._jvm.java.lang, self._jvm.org.apache.hadoop.fs
        listed = self._system.listStatus(self._path)
        # s3a gives an array of a subclass, which Py4J will not pass for one of FileStatus.
        statuses = java.reflect.Array.newInstance(hadoop.FileStatus._java_lang_class, len(listed))
        java.System.arraycopy(listed, 0, statuses, 0, len(statuses))
        paths = hadoop.FileUtil.stat2Paths(statuses)
        # Joined in the JVM, since each item of an array would take a round trip.
        joined = self._jvm.scala.Predef.genericWrapArray(paths).mkString("\0")
        return [path.rpartition("/")[2] for path in joined.split("\0") if path]

    def read(self) -> bytes:
        """The file's content. It passes through a local file, as Py4J would send it as text."""
        source = self._system.open(self._path)
        with closing(source), tempfile.TemporaryDirectory() as folder:
            local = Path(folder, "content")
            self._copy(source, self._jvm.java.io.FileOutputStream(str(local)))
            return local.read_bytes()

    def write(self, content: bytes) -> None:
        """Make or replace this file, and make any folders above it."""
        with tempfile.TemporaryDirectory() as folder:
            (local := Path(folder, "content")).write_bytes(content)
            with closing(self._jvm.java.io.FileInputStream(str(local))) as source:
                self._copy(source, self._system.create(self._path, True))

    def _copy(self, source: Any, target: Any) -> None:
        self._jvm.org.apache.hadoop.io.IOUtils.copyBytes(source, target, 1 << 20, True)

    def move_to(self, target: "HadoopPath") -> bool:
        """Rename this file or folder. The result is False if the file system declines."""
        return bool(self._system.rename(self._path, target._path))

    def copy_to(self, target: "HadoopPath") -> None:
        """Copy this file, and make any folders above the copy."""
        with closing(self._system.open(self._path)) as source:
            self._copy(source, self._system.create(target._path, True))

    def copy_permissions_to(self, target: "HadoopPath") -> None:
        """Give `target` this path's mode and group, if the file system allows that."""
        with suppress(Exception):
            status = self._system.getFileStatus(self._path)
            self._system.setPermission(target._path, status.getPermission())
            self._system.setOwner(target._path, None, status.getGroup())

    def delete(self) -> None:
        """Remove this file, or this folder with all that it holds, if it exists."""
        self._system.delete(self._path, True)


def working_folder(spark: SparkSession) -> str | None:
    """The URI at which Spark's relative paths start, or None if it does not say.

    The DataFrame API tells this only in the error for a path that does not exist.
    """
    name = uuid.uuid4().hex
    try:
        spark.read.format("binaryFile").load(name).inputFiles()
    except Exception as error:
        found = re.search(rf"does not exist: (\w+:.*?/){name}", str(error))
        return found[1] if found else None
    return None


def java_cause(error: Exception) -> tuple[str, str]:
    """The class, without its package, and the first line of the error that the JVM raised."""
    text = full_text(error).strip()
    if found := re.search(r"^(?:: |\()?(?:[\w$]+\.)+(\w+(?:Exception|Error))[:)] (.*)", text, re.M):
        return found[1], found[2]
    return type(error).__name__, text.partition("\n")[0]


def check_scheme(path: str, error: Exception) -> None:
    """Raise a ConfigError if `error` says that the session has no file system for `path`."""
    lack = r'No FileSystem for scheme:? "?[\w+.-]+"?|Class [\w.$]+FileSystem\w* not found'
    if found := re.search(lack, full_text(error)):
        raise ConfigError(
            f"this Spark session cannot reach {path} ({found[0]}); check the scheme, or add its "
            "connector with spark.jars.packages"
        ) from None


def escape_glob(path: str) -> str:
    """The pattern that matches only `path`, for Spark's readers, which take every path as one."""
    return "".join(f"\\{letter}" if letter in _GLOB_CHARACTERS else letter for letter in path)


def literal_read_options(spark: SparkSession, path: str) -> dict[str, str]:
    """Options that make a reader take an existing `path`, and the names below it, literally.

    They are empty for a path that does not exist, which is then read as a pattern, and where the
    JVM is out of reach. `Folder.exists` and `escape_glob` do the same work on any Spark.
    """
    place = HadoopPath.of(spark, path)
    return dict(LITERAL_PATHS) if place is not None and place.exists() else {}


# Reader options for local files with a colon in their names. Hadoop's usual local file system
# fails on those as it builds the name of their checksum file; this one verifies no checksums.
UNCHECKED_LOCAL_FILES = {
    "fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
    "fs.file.impl.disable.cache": "true",
}
