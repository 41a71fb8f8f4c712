import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from pyspark import TaskContext
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import (
    CommunicationError,
    ConfigError,
    DataError,
    SchemaError,
    SparknormWarning,
    TrainingError,
)
from sparknorm.ml import NNClassificationModel, NNClassifier, NNRegressor
from sparknorm.optim.data.row_hash import row_hashes
from tests.optim.support import assert_same_weights, blobs, mlp
from tests.spark.support import ROUTES, column, no_jobs, table, with_empty_partitions

SGD = optim.SGD(0.05, momentum=0.9)
X, Y = blobs(200)


@pytest.fixture
def df(spark):
    return table(spark, X, label=Y)


def classifier(net, **params):
    defaults = {"featuresCol": "x", "batchSize": 20, "maxEpochs": 2, "numWorkers": 2, "seed": 7}
    return NNClassifier(module=net, optimizer=SGD, **defaults | params)


def on_arrays(net, x=X, y=Y, **options):
    defaults = {"batch_size": 20, "max_epochs": 2, "seed": 7, "criterion": nn.CrossEntropy()}
    return optim.fit(net, x, y, optimizer=SGD, **defaults | options)


def test_our_row_hash_is_sparks(spark):
    x = np.array([[1.5, -0.0], [1e-40, 3e30]], np.float32)
    found = table(spark, x, "array<float>", label=[2.0, -0.0]).select(sf.xxhash64("x", "label"))
    assert [row[0] for row in found.collect()] == row_hashes(x, np.array([2.0, 0.0])).tolist()


@pytest.mark.parametrize(
    ("workers", "layout"),
    [
        (1, lambda df: df.repartition(3).coalesce(2)),
        (2, lambda df: df.where("id < 2").union(df.where("id >= 2")).orderBy(sf.desc("label"))),
        (2, lambda df: df.repartition(200).limit(200).withColumn("x", array_to_vector("x"))),
        (4, with_empty_partitions),
    ],
    ids=["coalesce", "skewed union", "limit of vectors", "empty partitions"],
)
def test_100_steps_give_the_same_weights_on_any_workers_and_layout(df, workers, layout):
    net = mlp()
    model = classifier(net, numWorkers=workers, maxEpochs=10, preciseStatistics=True).fit(
        layout(df)
    )
    expected = on_arrays(net, max_epochs=10, precise_statistics=True)
    assert model.history[-1]["step"] == 100
    assert_same_weights(model.module, expected.module)
    assert_allclose([h["loss"] for h in model.history], [h["loss"] for h in expected.history])


@pytest.mark.parametrize(("rows", "batch"), [(3, 7), (15, 7)])
def test_fewer_rows_than_workers_in_a_batch(df, rows, batch):
    net = mlp()
    model = classifier(net, numWorkers=4, batchSize=batch).fit(df.where(f"id < {rows}"))
    assert_same_weights(model.module, on_arrays(net, X[:rows], Y[:rows], batch_size=batch).module)


def test_weights_validation_spilling_and_progress(spark, rng):
    weights, held_out = rng.uniform(0, 2, 200), np.arange(200) == 5
    df = table(spark, X, label=Y, w=weights, v=held_out)
    net, reports = mlp(), []
    params = {"weightCol": "w", "validationIndicatorCol": "v", "memoryBudgetMB": 0.001}
    estimator = classifier(net, patience=1, maxEpochs=30, **params)
    model = estimator.setProgressCallback(reports.append).fit(df)
    expected = on_arrays(net, weights=weights, is_validation=held_out, patience=1, max_epochs=30)
    assert_same_weights(model.module, expected.module)
    assert len(model.history) == len(expected.history) < 30
    assert reports[-1].items() >= model.history[-1].items()


@pytest.mark.parametrize("route", ROUTES)
def test_prediction_columns(df, route):
    model = classifier(mlp(), numWorkers=1, route=route).fit(df)
    out = model.transform(df).cache()
    scores = model.module.predict(X)
    assert_allclose(column(out, "rawPrediction"), scores)
    assert_allclose(column(out, "probability"), nn.Softmax().predict(scores))
    assert (column(out, "prediction") == Y).mean() > 0.9
    assert model.setProbabilityCol("").transform(df).columns[-2:] == ["rawPrediction", "prediction"]


def test_one_output_is_a_binary_classifier_of_scalar_columns(df):
    df = df.select(
        "id", (df.label == 0).alias("label"), *(df.x[i].alias(f"f{i}") for i in range(4))
    )
    estimator = NNClassifier(module=nn.Linear(4, 1), featuresCols=df.columns[2:], learningRate=0.2)
    out = estimator.fit(df).transform(df).cache()
    assert (column(out, "prediction") == (Y == 0)).mean() > 0.9
    assert_allclose(column(out, "probability").sum(axis=1), 1)
    assert_allclose(column(out, "rawPrediction").sum(axis=1), 0)


@pytest.mark.oldest
def test_two_logits_are_ranked_by_their_margin(spark):
    # The second logit alone ranks these rows backwards.
    logits = np.array([[9.0, 8.0], [7.0, 5.0], [0.0, 1.0], [-4.0, -1.0]])
    model = NNClassificationModel(module=nn.Identity(), featuresCol="x")
    out = model.transform(table(spark, logits, label=[0.0, 0.0, 1.0, 1.0]))
    assert column(out, "rawPrediction").tolist() == [[1, -1], [2, -2], [-1, 1], [-3, 3]]
    assert BinaryClassificationEvaluator().evaluate(out) == 1


def test_regression_of_a_number_and_of_an_array(df):
    def fit(outputs, label):
        data = df.withColumn("label", sf.expr(label))
        net = nn.Linear(4, outputs)
        model = NNRegressor(
            module=net, featuresCol="x", optimizer=optim.SGD(0.05, 0.8), maxEpochs=200
        ).fit(data)
        return column(model.transform(data), "prediction")

    assert_allclose(fit(1, "2 * x[0] + 1"), 2 * X[:, 0] + 1, atol=1e-2)
    assert_allclose(fit(2, "array(x[1], -x[2])"), X[:, 1:3] * [1, -1], atol=1e-2)


def test_bad_input_is_a_clear_error(spark, df):
    with pytest.raises(DataError, match=r"^column 'label': label 3 is out of range.* 0 to 2"):
        classifier(mlp()).fit(df.withColumn("label", sf.expr("if(id = 9, 3, label)")))
    with pytest.raises(DataError, match="no valid rows"):
        classifier(mlp()).fit(df.where("id < 0"))
    with no_jobs(spark):
        with pytest.raises(SchemaError, match="must be boolean"):
            classifier(mlp(), validationIndicatorCol="id").fit(df)
        with pytest.raises(ConfigError, match="ends in Softmax"):
            classifier(mlp().add(nn.Softmax())).fit(df)
        with pytest.raises(ConfigError, match="did you mean 'maxEpochs'"):
            classifier(mlp(), maxEpoch=3)


def test_invalid_rows_can_be_skipped(spark, df):
    spoilt = spark.createDataFrame(
        [(200, None, 1), (201, [1.0] * 4, None)], "id long, x array<double>, label long"
    )
    net = mlp()
    model = classifier(net, handleInvalid="skip", numWorkers=1).fit(df.union(spoilt))
    assert_same_weights(model.module, on_arrays(net).module)


def test_more_workers_than_slots_are_reduced(spark, df):
    net = mlp()
    with pytest.warns(SparknormWarning, match=r"numWorkers is 50, but Spark has \d+ task slots"):
        model = classifier(net, numWorkers=50).fit(df)
    assert_same_weights(model.module, on_arrays(net).module)


def test_a_checkpoint_in_format_1_of_a_net_with_a_frozen_trunk_resumes(spark, tmp_path):
    stored, (x, y) = Path(__file__).parents[1] / "data/format1_frozen_trunk", blobs(40)
    shutil.copy(stored / "checkpoint.safetensors", tmp_path)
    estimator = NNClassifier(
        module=sparknorm.load(stored / "start.safetensors"),
        optimizer=optim.Adam(0.01),
        featuresCol="x",
        batchSize=20,
        maxEpochs=3,
        checkpointDir=tmp_path,
    )
    module = estimator.fit(table(spark, x, label=y)).module
    assert_allclose(module.predict(x), np.load(stored / "resumed.npy"), atol=1e-6)


def saboteur(marker, act):
    """A layer that calls `act` once, on worker 1 at its 13th step."""

    class Saboteur(nn.Module):
        calls = nn.transient()

        def apply(self, x, ctx):
            if ctx.collective.rank == 1 and TaskContext.get() and not marker.exists():
                self.calls = (self.calls or 0) + 1
                if self.calls == 13:
                    marker.write_text(str(os.getpid()))
                    act()
            return x, lambda g: g

    return Saboteur()


@pytest.mark.oldest
@pytest.mark.connect
def test_a_workers_own_error_ends_the_fit_and_the_session_fits_again(df, tmp_path):
    def fail():
        raise ValueError("first\n\n  second")

    net = mlp().add(saboteur(tmp_path / "struck", fail))
    with pytest.raises(TrainingError, match=r"^worker 1 failed: ValueError: first\n\n  second\Z"):
        classifier(net).fit(df)
    assert_same_weights(classifier(net).fit(df).module, on_arrays(net).module)


def test_a_killed_worker_ends_the_fit_or_it_resumes(df, tmp_path):
    marker = tmp_path / "struck"
    net = mlp().add(saboteur(marker, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    with pytest.raises(CommunicationError, match=r"a worker was lost \(worker 1 of 2, in stage"):
        classifier(net).fit(df)
    marker.unlink()
    with pytest.warns(SparknormWarning, match="resuming from the checkpoint"):
        model = classifier(net, checkpointDir=tmp_path / "state", checkpointInterval=4).fit(df)
    assert_same_weights(model.module, on_arrays(net).module)
    assert [h["step"] for h in model.history] == [10, 20]
