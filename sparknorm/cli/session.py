"""The Spark session of a command."""

import logging
import os
from importlib.resources import files
from pathlib import Path

from pyspark.sql import SparkSession

from sparknorm.cli import config, terminal
from sparknorm.spark.internals import submitted_settings
from sparknorm.spark.local import start_spark


def open_session(section: config.Spark, local_master: str = "local[*]") -> SparkSession:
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
    if not config.is_verbose() and not master.startswith("sc://"):
        quiet = Path(str(files("sparknorm") / "data" / "quiet-log4j2.properties"))
        settings["spark.driver.extraJavaOptions"] = f"-Dlog4j2.configurationFile={quiet.as_uri()}"
    with terminal.working("starting Spark"):
        return start_spark(master, settings | section.settings())
