"""What kind of Spark is running."""

from typing import Any

from pyspark.sql import SparkSession


def classic_context(spark: SparkSession) -> Any:
    """The SparkContext, or None under Spark Connect."""
    return None if type(spark).__module__.startswith("pyspark.sql.connect") else spark.sparkContext


def spark_version(spark: SparkSession) -> tuple[int, ...]:
    return tuple(int(part) for part in spark.version.split(".")[:2])
