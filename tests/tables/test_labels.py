import inspect
import io

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.sql import functions as sf
from rich.console import Console

import sparknorm
from sparknorm import ml, nn, optim
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.ml import NNClassificationModel, NNClassifier
from sparknorm.models.tasks import Regression
from sparknorm.models.training import Training
from sparknorm.nn.criteria.classification import class_names_of
from sparknorm.optim.fitting import reporting
from sparknorm.optim.fitting.labels import class_numbers
from sparknorm.optim.fitting.planner import plan_fit
from sparknorm.spark.columns import labels
from sparknorm.spark.training.rows import SparkRows


@pytest.fixture(scope="module")
def pets(spark):
    x = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"x": x, "the `pet`.": np.where(x > 0.5, "it's a dog", "cat")})
    return frame, spark.createDataFrame(frame).coalesce(1)


def test_text_labels_train_as_their_numbers_and_come_back_by_name(pets, spark, tmp_path):
    frame, df = pets
    net, adam = nn.Linear(1, 2), optim.Adam(0.2)
    model = NNClassifier(
        module=net, optimizer=adam, featuresCol="x", labelCol="the `pet`.", classWeights="balanced"
    ).fit(df)
    assert model.labels == ["cat", "it's a dog"]
    is_dog = (frame.x > 0.5).to_numpy()
    weights = 100 / np.where(is_dog, is_dog.sum(), (~is_dog).sum())
    plain = optim.fit(
        net, frame[["x"]], is_dog, weights=weights, optimizer=adam, criterion=nn.CrossEntropy()
    )
    np.testing.assert_array_equal(model.module.weight, plain.module.weight)

    scored = model.transform(df)
    assert BinaryClassificationEvaluator(labelCol="labelIndex").evaluate(scored) > 0.99
    assert MulticlassClassificationEvaluator(labelCol="labelIndex").evaluate(scored) > 0.9

    model.module.save(tmp_path / "net.safetensors")
    again = NNClassificationModel(
        module=sparknorm.load(tmp_path / "net.safetensors"), featuresCol="x", predictionCol=""
    )
    new = spark.createDataFrame(
        [(-3.0, "cat"), (0.7, "eel"), (3.0, None)], "x double, label string"
    )
    rows = again.transform(new).select("predictedLabel", "labelIndex").collect()
    assert rows == [("cat", 0), ("it's a dog", 2), ("it's a dog", None)]
    strict = again.setThreshold(0.99).transform(new.drop("label"))
    assert [row.predictedLabel for row in strict.collect()] == ["cat", "cat", "it's a dog"]
    assert "labelIndex" not in strict.columns


def test_labels_that_cannot_be_used_are_named(pets):
    df = pets[1].withColumn("label", sf.when(sf.col("x") > 0, "a").otherwise("b"))
    common = {"module": nn.Linear(1, 2), "featuresCol": "x"}
    with pytest.raises(ConfigError, match="no row has the label 'c'"):
        NNClassifier(classWeights={"c": 2}, **common).fit(df)
    with pytest.raises(SchemaError, match="'predictedLabel' already exists"):
        NNClassifier(**common).fit(df.withColumn("predictedLabel", sf.lit(1)))
    with pytest.raises(DataError, match="use a regressor"):
        NNClassifier(labelCol="x").fit(df)


@pytest.mark.parametrize("kind", [NNClassifier, ml.NNRegressor])
@pytest.mark.parametrize("missing", [None, np.nan])
def test_a_missing_label_is_named_before_the_columns_are_profiled(pets, kind, missing, monkeypatch):
    monkeypatch.setattr(SparkRows, "profiles", lambda *_: pytest.fail("a further pass was made"))
    label = sf.when(sf.col("x") > 1, sf.lit(missing)).otherwise((sf.col("x") > 0).cast("double"))
    with pytest.raises(DataError, match=r"^column 'label' .* set handleInvalid"):
        kind().fit(pets[1].withColumn("label", label))


@pytest.mark.parametrize("form", ["x", "array(x, 2 * x)"])
def test_skipped_labels_do_not_move_the_scale(pets, form):
    df = pets[1].selectExpr("x", f"IF(x < 1, {form}, NULL) AS label")
    training = Training.of(Regression, None, {"handleInvalid": "skip"})
    scale = plan_fit(training.request, SparkRows(df, training.roles)).target.scale
    kept = pets[0].x[pets[0].x < 1]
    assert scale.mean[0] == pytest.approx(kept.mean())


@pytest.mark.parametrize(
    ("given", "classes"), [([True, False], ("False", "True")), ([1.0, 0.0], (False, True))]
)
def test_a_boolean_label_counts_as_a_number_in_pandas_as_on_spark(spark, given, classes):
    df = spark.createDataFrame(frame := pd.DataFrame({"label": given}))
    on_spark = [index for (index,) in df.select(labels.label_index(df, "label", classes)).collect()]
    assert class_numbers(frame.label.to_numpy(), classes).tolist() == on_spark == [1, 0]


def test_class_names_are_found_behind_layers_that_keep_the_scores():
    net = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 2))
    unnamed = net.fingerprint()
    net.class_names = ["a", "b"]
    assert net.fingerprint() != unnamed
    assert class_names_of(nn.Sequential(nn.Identity(), net.clone(), nn.Softmax())) == ("a", "b")
    assert class_names_of(nn.Sequential(net, nn.Linear(2, 2))) is None
    assert class_names_of(net[:1]) is None


@pytest.mark.parametrize("name", sorted(set(ml.__all__) - {"as_stage"}))
def test_a_stage_shows_every_param_in_its_signature_and_docstring(name):
    stage = getattr(ml, name)
    for param in stage().params:
        assert f"\n    {param.name}: " in stage.__doc__
        shown = inspect.signature(stage).parameters[param.name]
        assert shown.default == getattr(stage(), f"get{param.name[0].upper()}{param.name[1:]}")()


def test_a_fit_draws_a_bar_on_a_terminal(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(reporting, "Console", lambda **_: Console(file=screen, force_terminal=True))
    with reporting.reporters(None) as report:
        report({"epoch": 2, "step": 5, "total_steps": 9, "loss": 0.25, "rows_per_second": 10})
    assert "epoch 2  loss 0.2500" in screen.getvalue()
