"""A pipeline with our stages goes through `mlflow.spark`, in a real local tracking store."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler

from sparknorm import nn, optim
from sparknorm.ml import BatchNormEstimator, ModuleTransformer, NNClassifier

SCORE = """
import json, sys
import mlflow
from sparknorm.spark.local import start_spark

with start_spark("local[1]") as spark:
    model = mlflow.spark.load_model(sys.argv[1])
    df = spark.createDataFrame(json.load(sys.stdin), "a double, b double, label double")
    scores = [row.probability.toArray().tolist() for row in model.transform(df).collect()]
    classes = [type(stage).__name__ for stage in model.stages]
print(json.dumps([classes, scores]))
"""


@pytest.mark.slow
@mock.patch.dict(os.environ)
def test_a_logged_pipeline_scores_in_a_fresh_process(spark, tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
    os.environ["MLFLOW_DFS_TMP"] = str(tmp_path / "dfs")
    import mlflow

    rows = [[a, b, float(a > b)] for a, b in rng.normal(50, 10, (64, 2)).tolist()]
    df = spark.createDataFrame(rows, "a double, b double, label double")
    stages = [
        VectorAssembler(inputCols=["a", "b"], outputCol="raw"),
        BatchNormEstimator(module=nn.BatchNorm(2), inputCol="raw", outputCol="scaled"),
        ModuleTransformer(module=nn.Normalize(), inputCol="scaled", outputCol="features"),
        NNClassifier(
            module=nn.Linear(2, 2), optimizer=optim.SGD(lr=0.5), maxEpochs=3, numWorkers=1
        ),
    ]
    model = Pipeline(stages=stages).fit(df)
    with mlflow.start_run():
        uri = mlflow.spark.log_model(model, "pipeline", pip_requirements=["sparknorm"]).model_uri

    fresh = subprocess.run(
        [sys.executable, "-c", SCORE, uri],
        input=json.dumps(rows),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    classes, scores = json.loads(fresh.stdout.splitlines()[-1])
    assert classes == ["VectorAssembler", *["ModuleTransformer"] * 2, "NNClassificationModel"]
    expected = [row.probability.toArray() for row in model.transform(df).collect()]
    np.testing.assert_allclose(scores, expected, atol=1e-7)
