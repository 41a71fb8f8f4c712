"""What the running Spark offers a fit: workers, and a network between them."""

import math
import re
import time

from pyspark.sql import SparkSession

from sparknorm.errors import ConfigError
from sparknorm.spark.internals import classic_context, setting
from sparknorm.spark.training.addresses import LOOPBACK
from sparknorm.spark.training.channel import PORTS_SETTING, Credentials
from sparknorm.spark.training.meeting import Network
from sparknorm.spark.training.slots import slots

SHARED_MEMORY_SETTING = "spark.sparknorm.sharedMemory"

_SECONDS_FOR_EXECUTORS = 10
_ENCRYPTION_SETTINGS = (
    "spark.io.encryption.enabled",
    "spark.network.crypto.enabled",
    "spark.authenticate.enableSaslEncryption",
    "spark.ssl.rpc.enabled",
)


def _setting(spark: SparkSession, name: str, hidden: str = "") -> str:
    return setting(spark, name, hidden=hidden).lower()


def in_one_jvm(spark: SparkSession) -> bool:
    """Whether tasks run in the driver's own JVM, so that there are no executors to wait for."""
    return bool(re.fullmatch(r"local(\[.*\])?", _setting(spark, "spark.master")))


def settled_slots(spark: SparkSession, wanted: int, enough: float = math.inf) -> int:
    """Count the `slots`, giving a new application's executors a moment to offer `wanted`."""
    deadline = time.monotonic() + (0 if in_one_jvm(spark) else _SECONDS_FOR_EXECUTORS)
    while (available := slots(spark, enough)) < wanted and time.monotonic() < deadline:
        time.sleep(0.25)
    return available


def allocates_dynamically(spark: SparkSession) -> bool:
    return _setting(spark, "spark.dynamicAllocation.enabled") == "true"


def most_workers(spark: SparkSession, wanted: int, at_barrier: bool) -> tuple[int, str]:
    """How many of the `wanted` workers are worth asking Spark for, and if fewer, why."""
    if wanted == 1 or not at_barrier:
        return wanted, ""
    available = settled_slots(spark, wanted, enough=wanted)
    return max(min(wanted, available), 1), f"Spark has {available} task slots"


def network_of(spark: SparkSession, timeout: float) -> Network:
    """The network of one fit. It is encrypted if Spark's is, or if the platform will not say."""
    encrypt = any(_setting(spark, name, hidden="true") == "true" for name in _ENCRYPTION_SETTINGS)
    ports = None
    if text := _setting(spark, PORTS_SETTING):
        ends = re.fullmatch(r"(\d+) *- *(\d+)", text)
        if not ends or not 0 < int(ends[1]) <= int(ends[2]) < 65536:
            raise ConfigError(f"{PORTS_SETTING} must be a range such as 41000-41099, got {text!r}")
        ports = range(int(ends[1]), int(ends[2]) + 1)
    local = _setting(spark, "spark.master").startswith("local")
    if (shares := _setting(spark, SHARED_MEMORY_SETTING)) not in ("", "true", "false"):
        raise ConfigError(f"{SHARED_MEMORY_SETTING} must be true or false, got {shares!r}")
    # Shared memory would hold gradients in the clear.
    shares_memory = shares != "false" and not encrypt
    binds = "" if local else _setting(spark, "spark.driver.bindAddress")
    host = driver_address(spark, local)
    return Network(Credentials(encrypt), local, ports, timeout, shares_memory, host, binds)


def driver_address(spark: SparkSession, local: bool) -> str | None:
    """The name by which executors reach this process, or None if they cannot, as under Connect."""
    if classic_context(spark) is None:
        return None
    return LOOPBACK if local else _setting(spark, "spark.driver.host") or None
