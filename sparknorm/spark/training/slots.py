"""Counting the tasks that Spark can run at once.

The count must never be too high: Spark waits ten minutes before it refuses a barrier job that
does not fit. One that is too low only makes a fit slower.
"""

import math
from collections.abc import Iterator
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from sparknorm.spark.internals import setting, task_slots

# Each of these, when it is set, breaks the rule that a range has a partition for each slot.
_OVERRIDES = (
    "spark.default.parallelism",
    "spark.sql.leafNodeDefaultParallelism",
    "spark.task.resource.gpu.amount",
)
_SECONDS_IN_A_TRIAL_TASK = 1.0


def slots(spark: SparkSession, enough: float = math.inf) -> int:
    """How many tasks can run at once. Where counting takes time, it may stop at `enough`."""
    if (known := task_slots(spark)) is not None:
        return known
    if _has_a_partition_for_each_slot(spark):
        parts = spark.range(1 << 20).select(sf.spark_partition_id().alias("part"))
        cores = int(parts.select(sf.max("part")).collect()[0][0]) + 1
        # A cluster of one core, or of none, also makes two partitions.
        if cores != 2:
            return cores
    found, tasks = 0, 4
    while found < enough and (seen := _seen_together(spark, int(min(tasks, enough)))) > found:
        found, tasks = seen, 2 * seen
    return found


def _has_a_partition_for_each_slot(spark: SparkSession) -> bool:
    cpus = setting(spark, "spark.task.cpus", "1", hidden="unknown")
    return cpus == "1" and not any(setting(spark, name, hidden="set") for name in _OVERRIDES)


def _seen_together(spark: SparkSession, tasks: int) -> int:
    """Run `tasks` tasks that only wait, and count how many of them ran at the same time."""
    seconds = _SECONDS_IN_A_TRIAL_TASK

    def idle(batches: Iterator[Any]) -> Iterator[Any]:
        import socket
        import time

        import pyarrow as pa

        list(batches)
        start = time.time()
        time.sleep(seconds)
        yield pa.table({"host": [socket.gethostname()], "start": [start]}).to_batches()[0]

    trial = spark.range(tasks, numPartitions=tasks).mapInArrow(idle, "host string, start double")
    starts: dict[str, list[float]] = {}
    for host, start in trial.collect():
        starts.setdefault(host, []).append(start)
    # Hosts are counted one by one, as their clocks may differ.
    return sum(
        max(sum(first <= other < first + seconds for other in times) for first in times)
        for times in starts.values()
    )
