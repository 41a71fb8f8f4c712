"""A pytest plugin: put `pytest_plugins = ["sparknorm.testing.fixtures"]` in your conftest.py."""

import os
from collections.abc import Iterator

import pytest
from pyspark.sql import SparkSession

from sparknorm.spark.local import start_spark

__all__ = ["spark"]


@pytest.fixture(scope="session")
def spark(tmp_path_factory: pytest.TempPathFactory) -> Iterator[SparkSession]:
    """One session for all tests, with four slots on loopback and one retry for a task.

    The variable SPARKNORM_TEST_MASTER names another master, or a Spark Connect URL.
    """
    master = os.environ.get("SPARKNORM_TEST_MASTER", "local[4,2]")
    settings = {"spark.sql.shuffle.partitions": "4", "spark.sql.session.timeZone": "UTC"}
    if not master.startswith("sc://"):
        settings["spark.sql.warehouse.dir"] = str(tmp_path_factory.mktemp("warehouse"))
    session = start_spark(master, settings)
    yield session
    session.stop()
