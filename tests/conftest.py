import os
import shlex
import uuid
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import sparknorm

pytest_plugins = ["sparknorm.testing.fixtures"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

JAVA_OPTIONS = [
    # The JVM's optimizing compiler costs more than it saves on tables as small as the tests'.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Dspark.python.daemon.module=warm_daemon",
    f"-Dspark.executorEnv.PYTHONPATH={Path(__file__).with_name('daemon')}",
]
os.environ.setdefault("SPARK_SUBMIT_OPTS", shlex.join(JAVA_OPTIONS))


def pytest_itemcollected(item):
    """Keep the tests that need Spark in one process, so that they share one session."""
    if "spark" in item.fixturenames and item.config.pluginmanager.hasplugin("xdist"):
        item.add_marker(pytest.mark.xdist_group("spark"))


@pytest.fixture(autouse=True)
def _same_initial_weights():
    sparknorm.seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["numba", "numpy"])
def engine(request):
    with sparknorm.engine(request.param):
        yield request.param


@pytest.fixture
def store(spark, tmp_path):
    """A URI for `tmp_path` that Python cannot open, and only this session's settings explain."""
    table = f"t{uuid.uuid4().hex}"
    spark.conf.set(mount := f"fs.viewfs.mounttable.{table}.link./data", tmp_path.as_uri())
    yield f"viewfs://{table}/data"
    spark.conf.unset(mount)
