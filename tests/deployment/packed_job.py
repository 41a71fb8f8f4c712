"""Submitted by test_two_hosts.py, to executors that share no disk. Prints how each trial ends."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession

import sparknorm
from sparknorm import nn
from sparknorm.ml import NNClassifier, as_stage
from sparknorm.spark import fit_statistics
from sparknorm.spark.training import cluster

folder = Path(sys.argv[1])
spark = SparkSession.builder.getOrCreate()
x = np.random.default_rng(0).normal(size=200)
frame = pd.DataFrame({"x": x, "kind": ["a", "b"] * 100, "label": (x > 0).astype(float)})
df = spark.createDataFrame(frame)
options = {"preset": "quick", "maxEpochs": 2, "numWorkers": 2}
expected = sparknorm.fit(frame, preset="quick", max_epochs=2)
trials = []


@trials.append
def isolation():
    paths = sparknorm.__file__, np.__file__, str(folder)

    def look(_):
        import sparknorm

        return "/environment/" in sparknorm.__file__, any(map(os.path.exists, paths))

    assert set(spark.sparkContext.range(8, numSlices=8).map(look).collect()) == {(True, False)}


@trials.append
def statistics():
    variance = fit_statistics(nn.BatchNorm(1), df, "x").running_var
    np.testing.assert_allclose(variance, [x.var(ddof=1)], rtol=1e-6)


@trials.append
def fit_and_transform():
    fitted = NNClassifier(**options).fit(df)
    assert fitted.model.fingerprint() == expected.fingerprint()
    found = [list(row.probability) for row in fitted.transform(df).collect()]
    assert found == [list(row) for row in expected.predict(frame)["probability"]]


@trials.append
def checkpoints_on_the_driver():
    estimator = NNClassifier(**options, checkpointDir=folder / "run")
    first = estimator.fit(df)
    assert (folder / "run/checkpoint.safetensors").exists()
    resumed = estimator.setParams(numWorkers=1).fit(df)
    assert resumed.history == first.history  # That holds each epoch's seconds.
    assert resumed.model.fingerprint() == expected.fingerprint()


def as_under_connect(estimator):
    with patch.object(cluster, "driver_address", lambda spark, local: None):
        return estimator.fit(df)


@trials.append
def meeting_on_an_executor():
    with patch.object(cluster, "allocates_dynamically", lambda spark: True):
        fitted = as_under_connect(NNClassifier(**options))
    assert fitted.model.fingerprint() == expected.fingerprint()


@trials.append
def checkpoints_without_the_driver():
    as_under_connect(NNClassifier(**options, checkpointDir=folder / "apart"))


@trials.append
def input_on_the_driver():
    frame.to_parquet(folder / "rows.parquet")
    rows = spark.read.schema(df.schema).parquet(str(folder / "rows.parquet"))
    fit_statistics(nn.BatchNorm(1), rows, "x")


@trials.append
def table_on_the_driver():
    as_stage(expected).transformToParquet(df, str(folder / "scored"))


@trials.append
def stage_on_the_driver():
    as_stage(expected).save(str(folder / "stage"))


for trial in trials:
    try:
        trial()
        print(f"{trial.__name__}: ok", flush=True)
    except Exception as error:
        print(f"{trial.__name__}: {type(error).__name__}: {error}", flush=True)
spark.stop()
