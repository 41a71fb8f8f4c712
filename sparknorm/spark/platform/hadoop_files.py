"""What Spark's readers do not give: hidden files before Spark 4.3, and the footers of Parquet."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparknorm.spark.internals import HadoopPath, classic_context, escape_glob

_MOST_BYTES_READ_WHOLE = 256 << 20
_FILES_A_TASK = 32


def unlisted_files(
    spark: SparkSession, path: str, listed: Collection[str], *, is_pattern: bool
) -> Iterator[str]:
    """The URLs of the files at or below `path` that are not `listed`, nor in a hidden folder.

    Where the JVM is out of reach, none is found.
    """
    if (place := HadoopPath.of(spark, path)) is None:
        return
    pending = [str(place)]
    if is_pattern:
        system, pattern = _resolved(spark, path)
        pending = [status.getPath().toString() for status in system.globStatus(pattern) or ()]
    while pending:
        url = pending.pop()
        if url in listed:
            continue
        if not (folder := place.on_same_system(url)).is_folder():
            yield url
        elif url == str(place) or not _is_hidden_folder(url.rpartition("/")[2]):
            pending += [f"{url}/{name}" for name in folder.names() if not name.endswith(".crc")]


def read_like(df: DataFrame, urls: Sequence[str]) -> DataFrame:
    """These files, read by the executors as `df`, a plain scan of binary files, reads its own.

    Spark drops hidden names as it plans a scan, so this builds the scan's tasks itself.
    """
    spark = df.sparkSession
    context, session = classic_context(spark), spark._jsparkSession
    jvm, system = context._jvm, _resolved(spark, urls[0])[0]
    sql, as_seq = jvm.org.apache.spark.sql, jvm.PythonUtils.toSeq
    sources, hadoop_path = sql.execution.datasources, jvm.org.apache.hadoop.fs.Path
    file_class, spark_path = sources.PartitionedFile, jvm.org.apache.spark.paths.SparkPath
    no_row, no_hosts = sql.catalyst.InternalRow.empty(), context._gateway.new_array(jvm.String, 0)
    no_map = jvm.PythonUtils.toScalaMap({})
    tasks: list[Any] = []
    for start in range(0, len(urls), _FILES_A_TASK):
        part = urls[start : start + _FILES_A_TASK]
        files = context._gateway.new_array(file_class, len(part))
        for i, path in enumerate(map(hadoop_path, part)):
            size = system.getFileStatus(path).getLen()
            name = spark_path.fromPath(path)
            files[i] = file_class(no_row, name, 0, size, no_hosts, 0, size, no_map)
        tasks.append(sources.FilePartition(len(tasks), files))
    scan = df._jdf.queryExecution().analyzed().relation()
    schema, options, nothing = scan.dataSchema(), scan.options(), as_seq([])
    settings = session.sessionState().newHadoopConfWithOptions(options)
    read = scan.fileFormat().buildReaderWithPartitionValues(
        session, schema, sql.types.StructType(), schema, nothing, options, settings
    )
    options = sql.catalyst.FileSourceOptions(options)
    rows = sources.FileScanRDD(session, read, as_seq(tasks), schema, nothing, no_map, options)
    return DataFrame(session.internalCreateDataFrame(rows, schema, False), spark)


def parquet_footers(spark: SparkSession, urls: Sequence[str]) -> list[tuple[str, bytes]]:
    """Each file with its end, from the start of its footer.

    Where the JVM is out of reach, Spark reads the files whole, so large ones are left out.
    """
    if not urls:
        return []
    if HadoopPath.of(spark, urls[0]) is None:
        files = spark.read.format("binaryFile").load([escape_glob(url) for url in urls])
        digits = (f"hex(substring(content, {place}, 1))" for place in range(-5, -9, -1))
        size = f"least(bigint(conv(concat({', '.join(digits)}), 16, 10)) + 8, length)"
        small = files.where(f"length <= {_MOST_BYTES_READ_WHOLE}")
        ends = small.selectExpr("path", f"substring(content, -int({size}))").collect()
        return sorted((url, bytes(end)) for url, end in ends)
    hadoop, system = classic_context(spark)._jvm.org.apache.hadoop, _resolved(spark, urls[0])[0]
    path_of, read_rest = hadoop.fs.Path, hadoop.io.IOUtils.readFullyToByteArray

    def footer(url: str) -> tuple[str, bytes]:
        path = path_of(url)
        length = system.getFileStatus(path).getLen()
        with closing(system.open(path)) as file:
            file.seek(max(length - 8, 0))
            end = bytes(read_rest(file))
            if end.endswith(b"PAR1"):
                file.seek(max(length - 8 - int.from_bytes(end[:4], "little"), 0))
                end = bytes(read_rest(file))
        return url, end

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(footer, urls))


def _resolved(spark: SparkSession, path: str) -> tuple[Any, Any]:
    """Hadoop's FileSystem and Path."""
    place = classic_context(spark)._jvm.org.apache.hadoop.fs.Path(path)
    return place.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf()), place


def _is_hidden_folder(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)
