import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import ConfigError, FormatError
from sparknorm.ml import (
    BatchNormEstimator,
    ModuleTransformer,
    NNClassificationModel,
    NNClassifier,
    NNRegressor,
    Scaler,
    ScalerModel,
)
from sparknorm.spark import ImageOptions
from tests.deployment.support import ENVIRONMENT
from tests.optim.support import blobs, mlp
from tests.spark.support import column, scaler, table

X, Y = blobs(60)
FORMAT_1 = Path(__file__).parents[1] / "data/format1"

FRESH_PROCESS = """
import json, sys
from pyspark.ml import Pipeline
from pyspark.ml.tuning import CrossValidatorModel
from sparknorm.spark.local import start_spark

spark = start_spark("local[1]")
df = spark.read.parquet(sys.argv[1] + "/data")
model = CrossValidatorModel.load(sys.argv[1] + "/model")
rows = model.transform(df).orderBy("id").collect()
print(json.dumps({
    "probability": [row.probability.tolist() for row in rows],
    "estimate": [row.estimate for row in rows],
    "modules": [stage.getModule().fingerprint() for stage in model.getEstimator().getStages()],
    "history": model.bestModel.stages[-1].history,
    "grid": [list(params.values()) for params in model.getEstimatorParamMaps()],
}))
"""


@pytest.mark.slow
def test_every_stage_round_trips_in_a_cross_validator_to_a_fresh_process(spark, tmp_path):
    df = table(spark, X, label=Y)
    classifier = NNClassifier(module=mlp(), featuresCol="x", maxEpochs=8, batchSize=8)
    stages = [
        BatchNormEstimator(module=nn.BatchNorm(4), inputCol="x", outputCol="scaled"),
        ModuleTransformer(module=nn.Normalize(), inputCol="x", outputCol="unit"),
        NNRegressor(module=nn.Linear(4, 1), featuresCol="x", predictionCol="estimate", maxEpochs=1),
        classifier,
    ]
    grid = ParamGridBuilder().addGrid(classifier.optimizer, [optim.SGD(0), optim.SGD(0.2)]).build()
    evaluator = MulticlassClassificationEvaluator(metricName="logLoss")
    validator = CrossValidator(
        estimator=Pipeline(stages=stages),
        estimatorParamMaps=grid,
        evaluator=evaluator,
        numFolds=2,
        seed=0,
    )
    model = validator.fit(df)
    assert model.avgMetrics[1] < model.avgMetrics[0]
    model.save(str(tmp_path / "model"))
    df.write.parquet(str(tmp_path / "data"))

    command = [sys.executable, "-c", FRESH_PROCESS, tmp_path]
    fresh = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
    out = model.transform(df)
    assert_allclose(fresh["probability"], column(out, "probability"))
    assert_allclose(fresh["estimate"], column(out, "estimate"), rtol=1e-5)
    assert fresh["modules"] == [stage.getModule().fingerprint() for stage in stages]
    assert fresh["history"] == model.bestModel.stages[-1].history
    assert [optim.Optimizer.parse(value) for (value,) in fresh["grid"]] == [
        optim.SGD(0),
        optim.SGD(0.2),
    ]


def test_a_stage_is_overwritten_only_when_asked_and_opens_without_spark(spark, tmp_path):
    path = str(tmp_path / "my stage [1]")
    ModuleTransformer(module=nn.ReLU(), inputCol="x").save(path)
    stage = ModuleTransformer(
        module=scaler(), inputCol="x", image=ImageOptions(8), inputShape=(3, 8, 8)
    )
    with pytest.raises(Exception, match="already exists"):
        stage.save(path)
    assert sparknorm.load(path) == nn.ReLU()
    stage.write().overwrite().save(path)
    loaded = ModuleTransformer.load(path)
    assert (loaded.uid, loaded.module) == (stage.uid, scaler())
    assert loaded.extractParamMap() == stage.extractParamMap()
    with pytest.raises(FormatError, match=r"holds a sparknorm\.ml\.ModuleTransformer"):
        NNClassifier.load(path)

    script = "import sys, sparknorm\n"
    script += "print(sparknorm.load(sys.argv[1]).fingerprint(), 'pyspark' in sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True
    ).stdout
    assert printed.split() == [scaler().fingerprint(), "False"]


@pytest.mark.connect
def test_a_failed_overwrite_leaves_the_old_stage(spark, tmp_path, monkeypatch):
    ModuleTransformer(module=nn.ReLU(), inputCol="x").save(path := str(tmp_path / "stage"))

    def full_disk(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(type(spark.range(1).write), "parquet", full_disk)
    with pytest.raises(OSError, match="No space"):
        ModuleTransformer(module=scaler(), inputCol="x").write().overwrite().save(path)
    assert ModuleTransformer.load(path).module == nn.ReLU()
    assert [entry.name for entry in tmp_path.iterdir()] == ["stage"]


@pytest.mark.connect
def test_an_update_does_not_replace_another_jobs(spark, tmp_path):
    rows, path = spark.range(4, numPartitions=1), str(tmp_path / "scaler")
    Scaler(inputCols=["id"], outputCols=["z"]).fit(rows).save(path)
    ours, theirs = ScalerModel.load(path), ScalerModel.load(path)
    for _ in range(2):
        theirs = theirs.update(rows)
        theirs.write().overwrite().save(path)
    with pytest.raises(ConfigError, match="another job changed"):
        ours.update(rows).write().overwrite().save(path)
    assert sparknorm.load(path) == theirs.module
    ours.write().overwrite().save(path)  # Going back to what was loaded is no update.
    assert sparknorm.load(path) == ours.module


@pytest.mark.parametrize("part", ["metadata", "module"])
def test_a_stage_that_lost_a_part_is_refused(spark, tmp_path, part):
    (stage,) = FORMAT_1.glob("pipeline/stages/1_*")
    shutil.copytree(stage, tmp_path / "stage", ignore=shutil.ignore_patterns(part))
    with pytest.raises(FormatError, match=f"whole.*stage/{part}|damaged"):
        NNClassificationModel.load(str(tmp_path / "stage"))


@pytest.mark.oldest
def test_a_pipeline_saved_in_format_1_opens(spark):
    recorded = np.load(FORMAT_1 / "expected.npz")
    out = PipelineModel.load(str(FORMAT_1 / "pipeline")).transform(table(spark, recorded["rows"]))
    assert_allclose(column(out, "probability"), recorded["probability"], atol=1e-6)
