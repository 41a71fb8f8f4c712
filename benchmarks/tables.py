"""Training on a table as it is, and the cost of a step with many categories."""

import os
import sys
from pathlib import Path

import numpy as np
from pyspark.ml import Pipeline
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.sql import functions as sf

from benchmarks.harness import OURS, Result, interleaved
from sparknorm import nn, optim
from sparknorm.ml import NNClassifier
from sparknorm.nn.tables.profile import profiles_of

# A folder with UCI Adult's adult.data and adult.test, named adult-train.csv and adult-test.csv.
TABLES = "SPARKNORM_PUBLIC_TABLES"
ADULT = (
    "age int, workclass string, fnlwgt int, education string, education_num int, marital string, "
    "occupation string, relationship string, race string, sex string, capital_gain int, "
    "capital_loss int, hours int, country string, income string"
)


def _adult(spark, part):
    path = Path(os.environ[TABLES], f"adult-{part}.csv")
    df = spark.read.csv(str(path), ADULT, ignoreLeadingWhiteSpace=True, nullValue="?", comment="|")
    return df.withColumn("income", sf.regexp_replace("income", r"\.$", "")).repartition(2).cache()


def adult(spark, scratch):
    if TABLES not in os.environ:
        print(f"adult: set {TABLES} to the folder of adult-train.csv", file=sys.stderr)
        return
    train, test = _adult(spark, "train"), _adult(spark, "test")
    texts = [name for name, kind in train.dtypes if kind == "string" and name != "income"]
    numbers = [name for name, kind in train.dtypes if kind == "int"]
    indexes = [f"{name}_index" for name in texts]
    # Trees split on indexed categories directly, which is faster than one-hot columns.
    boosting = Pipeline(
        stages=[
            StringIndexer(inputCols=texts, outputCols=indexes, handleInvalid="keep"),
            StringIndexer(inputCol="income", outputCol="labelIndex"),
            VectorAssembler(inputCols=numbers + indexes, outputCol="features"),
            GBTClassifier(labelCol="labelIndex", maxBins=43),
        ]
    )
    estimators = {OURS: NNClassifier(labelCol="income"), "MLlib's GBTClassifier": boosting}
    models = {}
    fits = {
        name: lambda n=name: models.update({n: estimators[n].fit(train)}) for name in estimators
    }
    seconds = interleaved(fits, rounds=3)
    evaluator = BinaryClassificationEvaluator(labelCol="labelIndex", numBins=0)
    areas = {name: evaluator.evaluate(model.transform(test)) for name, model in models.items()}
    assert areas[OURS] >= 0.915, areas
    notes = ["Test AUC: " + ", ".join(f"{name} {area:.4f}" for name, area in areas.items())]
    yield Result("Adult, the whole fit", seconds, {"MLlib's GBTClassifier": 1.0}, notes=notes)


def categories():
    """Each contestant takes 50 steps of the same layers, on 256 rows drawn from its categories."""
    rng = np.random.default_rng(0)

    def steps(count):
        table = {"c": np.arange(count)}
        encoder = nn.TableEncoder({"c": "category"}, min_count=1, max_categories=count)
        profiles = profiles_of(table, None, encoder.treatments, count)
        encoder.choose_codings(encoder.treatments, profiles, seed=0)
        coder, learner = encoder.split()
        assert encoder.table_rows == count + 1
        batches = [coder.predict({"c": rng.integers(count, size=256)}) for _ in range(50)]
        # The default net would be wider for the larger table.
        hidden = nn.Linear(None, 128), nn.BatchNorm(None), nn.ReLU()
        net = nn.Sequential(learner, *hidden, nn.Linear(128, 2))
        trainer = optim.Trainer(net, optim.AdamW(), nn.CrossEntropy())
        labels = rng.integers(2, size=256)
        return lambda: [trainer.step(codes, labels) for codes in batches]

    seconds = interleaved({OURS: steps(1_000_000), "1,000 categories": steps(1000)}, rounds=9)
    yield Result("50 steps with 1,000,000 categories", seconds, {"1,000 categories": 0.8})
