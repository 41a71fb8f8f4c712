"""What the running Spark offers a barrier job. Only here does a classic session know more."""

import re
import time
import warnings

from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from sparknorm.errors import ConfigError, SparknormWarning
from sparknorm.spark.internals import classic_context, setting, task_slots
from sparknorm.spark.training.addresses import LOOPBACK, resolve
from sparknorm.spark.training.channel import PORTS_SETTING, Credentials
from sparknorm.spark.training.meeting import Network

_SECONDS_FOR_EXECUTORS = 10
_ENCRYPTION_SETTINGS = (
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.ssl.rpc.enabled",
)


def _setting(spark: SparkSession, name: str) -> str:
    return setting(spark, name).lower()


def _in_one_jvm(spark: SparkSession) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", _setting(spark, "spark.master")))


def slots(spark: SparkSession) -> int:
    """How many tasks can run at once."""
    if (known := task_slots(spark)) is not None:
        return known
    # A range gets one partition for each core.
    parts = spark.range(1 << 20).select(sf.spark_partition_id().alias("part"))
    last = parts.select(sf.max("part")).collect()[0][0]
    return max(int(last + 1) // int(_setting(spark, "spark.task.cpus") or 1), 1)


def settled_slots(spark: SparkSession, wanted: int) -> int:
    """`slots`, after giving the executors of a new application a moment to register."""
    deadline = time.monotonic() + (0 if _in_one_jvm(spark) else _SECONDS_FOR_EXECUTORS)
    while (available := slots(spark)) < wanted and time.monotonic() < deadline:
        time.sleep(0.25)
    return available


def allocates_dynamically(spark: SparkSession) -> bool:
    return _setting(spark, "spark.dynamicAllocation.enabled") == "true"


def usable_workers(spark: SparkSession, wanted: int) -> int:
    """As many as Spark can start together. Fewer give the same model, only later."""
    if wanted == 1:
        return 1
    if allocates_dynamically(spark):
        available, reason = 1, "barrier stages cannot run with spark.dynamicAllocation.enabled"
    else:
        available = settled_slots(spark, wanted)
        reason = f"Spark has {available} task slots"
    if available < wanted:
        warnings.warn(
            f"numWorkers is {wanted}, but {reason}; training the same model on {max(available, 1)}",
            SparknormWarning,
            stacklevel=2,
        )
    return max(min(wanted, available), 1)


def network_of(spark: SparkSession, timeout: float) -> Network:
    encrypt = any(_setting(spark, name) == "true" for name in _ENCRYPTION_SETTINGS)
    ports = None
    if text := _setting(spark, PORTS_SETTING):
        ends = re.fullmatch(r"(\d+) *- *(\d+)", text)
        if not ends or not 0 < int(ends[1]) <= int(ends[2]) < 65536:
            raise ConfigError(f"{PORTS_SETTING} must be a range such as 41000-41099, got {text!r}")
        ports = range(int(ends[1]), int(ends[2]) + 1)
    local = _setting(spark, "spark.master").startswith("local")
    return Network(Credentials(encrypt), local, ports, timeout)


def driver_address(spark: SparkSession, network: Network) -> str | None:
    """Where executors can reach this process. A Spark Connect client has no such address."""
    if classic_context(spark) is None:
        return None
    if network.local:
        return LOOPBACK
    host = _setting(spark, "spark.driver.host")
    # Behind a port mapping only Spark's own ports are forwarded.
    bound = _setting(spark, "spark.driver.bindAddress")
    return resolve(host) if bound in ("", "0.0.0.0") or resolve(bound) == resolve(host) else None
