"""The Spark session of a command."""

import logging
import os
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from pyspark.sql import SparkSession

from sparknorm.cli.job import config, terminal
from sparknorm.spark.internals import submitted_settings
from sparknorm.spark.local import start_spark

_SMALL_INPUT_BYTES = 1 << 20
# A job of seconds ends before the JVM's optimizing compiler has repaid the time that it takes.
_QUICK_COMPILER_ONLY = "-XX:TieredStopAtLevel=1"


def open_session(
    section: config.Spark, local_master: str = "local[*]", *, input_path: str | None = None
) -> SparkSession:
    """The session that is running, the one that spark-submit set up, or else a new one."""
    if (active := SparkSession.getActiveSession()) is not None:
        return active
    # Lets --encoding name any character set, as it could before Spark 4.
    settings = {"spark.sql.legacy.javaCharsets": "true"}
    master = section.master or os.environ.get("SPARK_REMOTE") or local_master
    if not config.is_verbose():
        for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger", "py4j"):
            logging.getLogger(name).disabled = True
    if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit, whose own flags come first
        submitted = submitted_settings()
        master = submitted.get("spark.master", master)
        settings |= {} if config.is_verbose() else {"spark.log.level": "FATAL"}
        return start_spark(master, settings | section.settings() | submitted)
    if not master.startswith("sc://") and (options := list(_java_options(master, input_path))):
        settings["spark.driver.extraJavaOptions"] = " ".join(options)
    with terminal.working("starting Spark"):
        return start_spark(master, settings | section.settings())


def _java_options(master: str, input_path: str | None) -> Iterator[str]:
    if not config.is_verbose():
        quiet = Path(str(files("sparknorm") / "data" / "quiet-log4j2.properties"))
        yield f"-Dlog4j2.configurationFile={quiet.as_uri()}"
    if master.startswith("local") and input_path and _is_small_file(Path(input_path)):
        yield _QUICK_COMPILER_ONLY


def _is_small_file(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size <= _SMALL_INPUT_BYTES
    except OSError:  # Spark's reader will say what is wrong with the path.
        return False
