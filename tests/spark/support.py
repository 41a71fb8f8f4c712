"""Small tables and nets for the Spark tests."""

import contextlib
import uuid

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as sf

from sparknorm import nn
from sparknorm.spark.internals import classic_context, spark_version

ROUTES = ["auto", "pandas"]


def table(spark, x, kind="array<double>", **extra):
    """Columns id, x and one for each keyword, in one partition."""
    types = {"f": "double", "i": "long", "b": "boolean"}
    schema = [f"{name} {types[np.asarray(v).dtype.kind]}" for name, v in extra.items()]
    # From pandas, Spark 4 makes a table without starting Python workers.
    frame = pd.DataFrame({"id": range(len(x)), "x": x.tolist(), **extra})
    return spark.createDataFrame(frame, ", ".join(["id long", f"x {kind}", *schema])).coalesce(1)


def column(df, name="y"):
    """A column as an array, in the order of the ids."""
    rows = sorted(df.select("id", name).collect(), key=lambda row: row[0])
    return np.array([row[1].toArray() if hasattr(row[1], "toArray") else row[1] for row in rows])


def with_empty_partitions(df):
    return df.repartition(7, sf.col("id") % 2)


def scaler(features=3):
    layer = nn.BatchNorm(features)
    layer.running_mean, layer.running_var = np.arange(features), np.arange(1, features + 1)
    return nn.Sequential(nn.MulConstant(2.0), layer, nn.Normalize())


def is_classic(spark):
    return classic_context(spark) is not None


def needs_classic(spark):
    if not is_classic(spark):
        pytest.skip("inspects the SparkContext, which Spark Connect lacks")


def needs_spark(spark, *version):
    if spark_version(spark) < version:
        pytest.skip(f"needs Spark {version}")


@contextlib.contextmanager
def no_jobs(spark):
    """Fails if the block starts a Spark job. Spark Connect cannot tell, and lets it pass."""
    if not is_classic(spark):
        yield
        return
    group = uuid.uuid4().hex
    spark.sparkContext.setJobGroup(group, "no job expected")
    try:
        yield
    finally:
        spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)
    assert spark.sparkContext.statusTracker().getJobIdsForGroup(group) == []


@contextlib.contextmanager
def setting(spark, name, value):
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.unset(name)
