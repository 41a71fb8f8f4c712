"""A whole `sparknorm fit --output` on a small CSV file, where starting up is most of the work."""

import subprocess
import sys

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from benchmarks.harness import OURS, Result, interleaved

ROWS, COLUMNS = 200, 4
PEER = "a bare PySpark script"
# Its session has the settings that ours has, so that neither side pays for Spark's web pages.
BARE_SCRIPT = """
import os, sys
from pyspark.sql import SparkSession
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
settings = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "2g",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
spark = SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()
df = spark.read.csv(sys.argv[1], header=True, inferSchema=True)
df.groupBy().avg().collect()
df.write.parquet(sys.argv[2], mode="overwrite")
"""


def commands(scratch):
    """Each contestant's command, for a table that this writes to `scratch`."""
    table = scratch / "small.csv"
    values = np.random.default_rng(0).normal(size=(ROWS, COLUMNS))
    pd.DataFrame(values).add_prefix("x").to_csv(table, index=False)
    fit = ["fit", "--input", table, "--columns", "*", "--master", "local[2]", "--overwrite"]
    results = ["--save", scratch / "small.safetensors", "--output", scratch / "scaled"]
    return {
        OURS: [sys.executable, "-m", "sparknorm", *fit, *results],
        PEER: [sys.executable, "-c", BARE_SCRIPT, table, scratch / "copied"],
    }


def small_fit(scratch):
    contestants = {
        name: lambda command=command: subprocess.run(command, check=True, capture_output=True)
        for name, command in commands(scratch).items()
    }
    seconds = interleaved(contestants, rounds=5)
    given = pd.read_parquet(scratch / "copied")
    scaled = np.stack(pd.read_parquet(scratch / "scaled").output)
    assert_allclose(scaled, (given - given.mean()) / given.std(), atol=1e-9)
    # The target is to take at most 1.2 times as long.
    yield Result(f"`sparknorm fit --output`, CSV of {ROWS} rows", seconds, {PEER: 1 / 1.2})
