"""Writing a stream so that each row appears exactly once."""

import uuid

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.cli.io.writing import CSV_OPTIONS, output_format
from sparknorm.cli.job import config, terminal
from sparknorm.errors import ConfigError
from sparknorm.spark.internals import escape_glob
from sparknorm.spark.storage.folders import Folder
from sparknorm.spark.storage.paths import InputFiles, anchored

_SINK_LOG = "_spark_metadata"
# A folder in both the checkpoint and the output, which holds the same id in each.
_STREAM_ID = "_stream_id"


def write_stream(df: DataFrame, job: config.Job, target: Folder) -> None:
    """Spark's file sink logs each batch that it completes, which makes a replayed one harmless."""
    checkpoint = Folder(df.sparkSession, anchored(str(job.stream.checkpoint_dir)))
    if job.input.recursive is not False:
        _check_outside(Folder(df.sparkSession, anchored(str(job.input.path))), target, checkpoint)
    _check_belong_together(df.sparkSession, target, checkpoint)
    kind = output_format(job.output)
    writer = df.writeStream.format(kind).options(
        checkpointLocation=checkpoint.path, **CSV_OPTIONS if kind == "csv" else {}
    )
    if job.output.partition_by:
        writer = writer.partitionBy(*job.output.partition_by)
    if job.stream.once:
        writer = writer.trigger(availableNow=True)
    else:
        writer = writer.trigger(processingTime=f"{round(job.stream.interval * 1000)} milliseconds")
    query = writer.start(target.path)
    terminal.say(f"Streaming {job.input.path} to {job.output.path}")
    query.awaitTermination()


def _check_outside(watched: Folder, *written: Folder) -> None:
    """A stream reads the folders below its input, except those that Spark takes for hidden."""
    for folder in written:
        hidden = folder.path.rpartition("/")[2].startswith(("_", "."))
        if watched.covers(folder.path) and not hidden:
            raise ConfigError(
                f"the stream would read what it writes to {folder.path}; "
                f"choose a place outside {watched.path}, or give --no-recursive"
            )


def _check_belong_together(spark: SparkSession, target: Folder, checkpoint: Folder) -> None:
    """The sink drops a batch whose number it has seen, so both must have come equally far."""
    begun, committed = (_last_batch(spark, checkpoint, log) for log in ("offsets", "commits"))

    def is_written(batch: int) -> bool:
        return any(target.exists(f"{_SINK_LOG}/{batch}{end}") for end in ("", ".compact"))

    if target.exists(_SINK_LOG):
        # Spark deletes the log's oldest entries, so an old stream's output may lack entry 0.
        is_ahead = committed < 0 and not is_written(0) and InputFiles.at(spark, target.path).files
        is_foreign = bool(is_ahead) or is_written(begun + 1)
    else:
        is_foreign = target.exists() and not target.exists(_STREAM_ID)
    foreign = ConfigError(
        f"{target.path} exists, but is not the output of the stream in {checkpoint.path}; "
        "choose a new folder"
    )
    if is_foreign:
        raise foreign
    if committed >= 0 and not is_written(committed):
        raise ConfigError(
            f"the stream in {checkpoint.path} did not write to {target.path}, so rows would be "
            "missing; choose a new checkpoint"
        )
    # Another stream may have come just as far.
    own_id = _stream_id(spark, checkpoint, default=uuid.uuid4().hex)
    if _stream_id(spark, target, default=own_id) != own_id:
        raise foreign


def _stream_id(spark: SparkSession, folder: Folder, default: str) -> str:
    """The id that `folder` holds. If it has none yet, it is given `default`."""
    path = f"{folder.path}/{_STREAM_ID}"
    lines = spark.read.text(escape_glob(path)).collect() if folder.exists(_STREAM_ID) else []
    if not lines:
        spark.range(1, numPartitions=1).select(sf.lit(default)).write.mode("append").text(path)
        lines = spark.read.text(escape_glob(path)).collect()
    return " ".join(line.value for line in lines)


def _last_batch(spark: SparkSession, checkpoint: Folder, log: str) -> int:
    """The highest batch number in one of a checkpoint's logs, or -1 if it has none."""
    files = InputFiles.at(spark, f"{checkpoint.path}/{log}").files if checkpoint.exists(log) else []
    names = (file.rpartition("/")[2] for file in files)
    return max((int(name) for name in names if name.isdigit()), default=-1)
