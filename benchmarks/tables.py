"""Training on a table as it is, and the cost of a step with many categories."""

import os
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from pyspark.ml import Pipeline
from pyspark.ml.classification import GBTClassifier
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.sql import functions as sf

from benchmarks import data
from benchmarks.harness import OURS, Result, interleaved
from sparknorm import nn, optim
from sparknorm.ml import NNClassifier
from sparknorm.nn.tables.profile import profiles_of

# A folder with UCI Adult's adult.data and adult.test, named adult-train.csv and adult-test.csv.
TABLES = "SPARKNORM_PUBLIC_TABLES"
XGBOOST = "xgboost.spark"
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


def _raw_columns(rng, rows):
    """Like a table of customers: 7 numbers, 8 categories and a label that depends on them."""
    numbers = {f"x{i}": rng.lognormal(3, 1, rows).round(i % 3) for i in range(7)}
    slots = [rng.integers(size, size=rows) for size in (2, 2, 2, 3, 3, 4, 12, 12)]
    score = np.log(numbers["x0"] / (numbers["x1"] + 1) + 0.1) + np.sin(slots[6] * slots[5])
    texts = {f"c{i}": np.char.add("value ", slot.astype(str)) for i, slot in enumerate(slots)}
    return numbers | texts | {"label": (score + rng.logistic(size=rows) > 0).astype(int)}


def raw_rows(spark, scratch):
    if find_spec("xgboost") is None:
        print("raw-rows: install xgboost-cpu", file=sys.stderr)
        return
    from xgboost.spark import SparkXGBClassifier

    df = spark.read.parquet(data.write(scratch / "raw-rows", 1_000_000, _raw_columns, 250_000))
    train, new = df.where("id < 40000").drop("id"), df.drop("label")
    texts = [name for name, kind in train.dtypes if kind == "string"]
    numbers = [name for name, kind in train.dtypes if kind == "double"]
    indexes = [f"{name}_index" for name in texts]
    stages = [
        StringIndexer(inputCols=texts, outputCols=indexes, handleInvalid="keep"),
        VectorAssembler(inputCols=numbers + indexes, outputCol="features"),
        SparkXGBClassifier(),
    ]
    fitted, trees = NNClassifier().fit(train), Pipeline(stages=stages).fit(train)
    ours = fitted.transform(new)
    theirs = trees.transform(new).select(ours.columns)
    writers = {
        OURS: partial(fitted.transformToParquet, new, overwrite=True),
        XGBOOST: partial(theirs.write.parquet, mode="overwrite"),
        "sparknorm, Spark's writer": partial(ours.write.parquet, mode="overwrite"),
    }
    paths = {name: str(scratch / f"raw-rows-{i}") for i, name in enumerate(writers)}
    seconds = interleaved({n: partial(write, paths[n]) for n, write in writers.items()}, rounds=5)
    labels = df.where("id >= 980000").select("id", "label")
    areas = {
        name: BinaryClassificationEvaluator().evaluate(spark.read.parquet(path).join(labels, "id"))
        for name, path in paths.items()
    }
    assert areas[OURS] > areas[XGBOOST] - 0.005, areas
    yield Result("1,000,000 raw rows, Parquet to Parquet", seconds, {XGBOOST: 1.5})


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
