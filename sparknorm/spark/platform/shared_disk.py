"""Whether a path on the driver's disk is the same for the executors."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyspark.sql import SparkSession

from sparknorm.errors import ConfigError
from sparknorm.spark.internals import setting


def check_shared(spark: SparkSession, file: Path) -> None:
    """Refuse the folder of a new `file` unless a task in each slot sees that file.

    Spark would have each executor write to its own disk, and report success for what the driver
    then finds, which is a part of the rows or none.
    """
    if setting(spark, "spark.master").startswith("local"):
        return
    name = str(file)

    def look(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        list(batches)
        if not os.path.exists(name):  # noqa: PTH110
            yield pa.record_batch([[socket.gethostname()]], ["host"])

    # A range has a partition for each slot.
    hosts = {row.host for row in spark.range(1 << 12).mapInArrow(look, "host string").collect()}
    if hosts:
        raise ConfigError(
            f"{file.parent} is on the driver's disk, which is not seen on "
            f"{', '.join(sorted(hosts))}; give a URI such as s3a://, or a path that every executor "
            "mounts"
        )
