"""Our models go through `mlflow.pyfunc.spark_udf`, and our stages through `mlflow.spark`."""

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
from tests.spark.support import column, needs_classic, table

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


def one_number():
    return nn.Sequential(nn.Linear(4, 1), nn.Reshape(()))


def two_outputs():
    net = nn.Graph(outputs=["scores", "pairs"]).add(nn.Linear(4, 6), outputs="scores")
    return net.add(nn.Reshape((3, 2)), outputs="pairs")


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [lambda: nn.Linear(4, 3), lambda: nn.Reshape((2, 2)), one_number, two_outputs],
    ids=["vector", "matrix", "number", "two outputs"],
)
def test_spark_udf_finds_its_result_type(spark, build, tmp_path, rng, monkeypatch):
    needs_classic(spark)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    mlflow = pytest.importorskip("mlflow")
    from sparknorm.formats import mlflow as tracking

    net, x = build(), rng.normal(size=(5, 4))
    tracking.save(net, tmp_path / "model", (4,))
    score, df = mlflow.pyfunc.spark_udf(spark, str(tmp_path / "model")), table(spark, x)
    out = df.withColumn("y", score(df.x.cast("array<float>")))
    expected = net.predict(x.astype(np.float32))
    named = isinstance(expected, dict)
    for name, values in expected.items() if named else [("y", expected)]:
        found = column(out, f"y.{name}" if named else name)
        assert found.shape == values.shape
        np.testing.assert_allclose(found, values, atol=1e-6)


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
