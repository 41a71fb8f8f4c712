"""Integers, text, free lengths and several inputs, from Spark's schema to the net and back."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pyspark import cloudpickle
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator
from pyspark.sql import functions as sf

from sparknorm import nn, optim
from sparknorm.errors import ConfigError, SchemaError
from sparknorm.formats import onnx
from sparknorm.ml import (
    BatchNormEstimator,
    ModuleTransformer,
    NNClassificationModel,
    NNClassifier,
)
from sparknorm.spark import ImageOptions, module_udf
from tests.formats.onnx.models import run

# The executors of a cluster cannot import this file.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Length(nn.Module):
    """The number of characters or bytes in a row."""

    kind: str = nn.config()

    @property
    def input_type(self):
        return nn.TensorType(self.kind)

    def apply(self, x, ctx):
        return np.array([len(row) for row in x], "f4").reshape(-1, 1), lambda g: x


def mixed_net():
    net = nn.Graph(["city", "tags", "note", "blob", "numbers"])
    net.add(nn.Embedding(None, 3), "city", "a").add(nn.Embedding(6, 2, "sum"), "tags", "b")
    net.add(Length("text"), "note", "c").add(Length("bytes"), "blob", "d")
    net.add(nn.Concat(), ["a", "b", "c", "d", "numbers"])
    return net.add(nn.BatchNorm(None)).add(nn.GELU()).add(nn.Linear(None, 2))


def test_five_kinds_of_input_train_to_the_bits_of_a_fit_on_arrays(spark, tmp_path, rng):
    x = {
        "city": rng.integers(0, 5, 60).tolist(),
        "tags": [rng.integers(0, 6, i % 4).tolist() for i in range(60)],
        "note": ["é" * (i % 7) for i in range(60)],
        "blob": [bytes(i % 3) for i in range(60)],
        "numbers": rng.normal(size=(60, 2)).tolist(),
    }
    labels = [int(city > 2) for city in x["city"]]
    rows = [(*row[:4], *row[4], row[5]) for row in zip(*x.values(), labels, strict=True)]
    schema = "city int, tags array<bigint>, note string, blob binary, u double, v double, label int"
    df = spark.createDataFrame([*rows, (1, [None], "", b"", 0.0, 0.0, 0)], schema)
    columns = {name: name for name in x} | {"numbers": ["u", "v"]}
    net = mixed_net()
    estimator = NNClassifier(
        module=net, inputMap=columns, numWorkers=2, batchSize=16, handleInvalid="skip"
    )
    Pipeline(stages=[estimator]).fit(df).save(str(tmp_path / "model"))
    (model,) = PipelineModel.load(str(tmp_path / "model")).stages
    options = {"optimizer": optim.Adam(), "criterion": nn.CrossEntropy(), "batch_size": 16}
    assert model.module.fingerprint() == optim.fit(net, x, labels, **options).module.fingerprint()
    expected = model.module.predict(x | {"numbers": np.array(x["numbers"], "f4")}).astype("f8")
    for route in ("auto", "pandas"):
        scored = model.setRoute(route).transform(df).collect()
        assert_array_equal([row.rawPrediction[1] for row in scored], np.diff(expected)[:, 0])


def test_ids_beside_floats_transform_alike_everywhere_and_export(spark, tmp_path, rng):
    net = nn.Graph(["ids", "x"]).add(nn.Embedding(9, 2), "ids", "e").add(nn.Concat(), ["e", "x"])
    net.add(nn.BatchNorm(None))
    ids, x = rng.integers(0, 9, 20), rng.normal(size=(20, 3)).astype("f4")
    rows = list(zip(ids.astype(float).tolist(), x.tolist(), strict=True))
    df = spark.createDataFrame(rows, "i double, x array<float>")
    model = BatchNormEstimator(module=net, inputMap={"x": "x", "ids": "i"}).fit(df)
    expected = model.module.predict((ids, x))
    assert_allclose(expected.std(axis=0, ddof=1), 1, rtol=1e-4)
    as_udf = module_udf(model.module, output_type="array<float>")("i", "x")
    for row, y in zip(
        model.transform(df).select("output", as_udf).collect(), expected, strict=True
    ):
        assert row[0] == row[1] == y.tolist()
    onnx.save(model.module, tmp_path / "net.onnx", {"ids": (), "x": (3,)})
    assert_allclose(run(tmp_path / "net.onnx", ids, x)[0], expected, atol=1e-5)


@pytest.mark.parametrize("route", ["arrow", "pandas"])
def test_integers_and_free_lengths_come_back_exactly(spark, route):
    types = {"one": nn.TensorType("integer", ()), "many": nn.TensorType("integer", (None,))}
    net = nn.Graph(["one", "many"], ["a", "b"], input_types=types)
    net.add(nn.Identity(), "one", "a").add(nn.Identity(), "many", "b")
    rows = [(2**63 - 1, [-(2**53) - 1, 7]), (None, [1]), (3, []), (4, [None])]
    df = spark.createDataFrame(rows, "one bigint, many array<bigint>").coalesce(1)
    stage = ModuleTransformer(
        module=net, inputMap={"one": "one", "many": "many"}, handleInvalid="keep", route=route
    )
    found = [row.output and tuple(row.output) for row in stage.transform(df).collect()]
    assert found == [rows[0], None, rows[2], None]


def test_wrong_inputs_are_named_before_any_job(spark):
    df = spark.createDataFrame([(1, "a")], "n int, s string")
    net = nn.Graph(["a", "b"]).add(nn.Add(), ["a", "b"])
    for module, params, error, message in [
        (net, {"inputCol": "n"}, ConfigError, r"set inputMap to a column for each \(a, b\)"),
        (net, {"inputMap": {"a": "n"}}, ConfigError, "names the inputs a, but Graph has a, b"),
        (net, {"inputMap": {"a": "n", "b": "s"}}, SchemaError, "column 's' has the type string"),
        (Length("text"), {"inputCol": "n"}, SchemaError, "expected one string column"),
        (nn.Embedding(3, 2), {"inputCol": "s"}, SchemaError, "'s' holds text, .* into ids first"),
        (nn.Linear(None, 2), {"inputCol": "n"}, ConfigError, "waits for data"),
    ]:
        with pytest.raises(error, match=message):
            ModuleTransformer(module=module, **params).transform(df)


def test_text_in_place_of_ids_is_named_where_there_is_no_schema():
    model = NNClassificationModel(module=nn.Embedding(3, 2), featuresCol="town")
    with pytest.raises(SchemaError, match="'town' holds text, but the net takes integers"):
        model.predict(pd.DataFrame({"town": ["Oslo"]}))


def test_an_image_beside_numbers_scores_alike_in_pandas_and_on_spark(spark):
    Image.new("RGB", (2, 2), (9, 80, 200)).save(file := io.BytesIO(), "PNG")
    frame = pd.DataFrame({"photo": [file.getvalue()], "age": [3.0]})
    net = nn.Graph(["photo", "age"]).add(nn.Flatten(), "photo", "pixels")
    net.add(nn.Concat(), ["pixels", "age"]).add(nn.Linear(13, 2))
    model = NNClassificationModel(
        module=net, inputMap={name: name for name in frame}, image=ImageOptions(size=(2, 2))
    )
    expected = model.transform(spark.createDataFrame(frame)).first().rawPrediction
    assert_array_equal(model.predict(frame).rawPrediction[0], expected.toArray())


def test_a_wrapped_net_that_gives_probabilities_is_not_squashed_again(spark):
    net = nn.Sequential(nn.Linear(1, 1, weight_init=3.0, bias_init=0.0), nn.Sigmoid(), nn.Flatten())
    df = spark.range(1).select(sf.array(sf.lit(1.0)).alias("features"))
    row = NNClassificationModel(module=net).transform(df).first()
    assert (row.probability[1], row.prediction) == (pytest.approx(0.9526, abs=1e-4), 1)


@pytest.mark.slow
def test_each_fit_of_a_cross_validator_has_its_own_checkpoint(spark, tmp_path):
    df = spark.range(24).selectExpr(
        "array(id / 24) AS features", "double(id > 11) AS label", "int(id % 2) AS fold"
    )
    estimator = NNClassifier(module=nn.Linear(None, 1), maxEpochs=1, checkpointDir=tmp_path)
    evaluator = MulticlassClassificationEvaluator()
    best = (
        CrossValidator(
            estimator=estimator,
            estimatorParamMaps=[{}],
            evaluator=evaluator,
            numFolds=2,
            foldCol="fold",
        )
        .fit(df)
        .bestModel
    )
    assert len(list(tmp_path.rglob("checkpoint.safetensors"))) == 3
    assert best.getCriterion() == nn.BinaryCrossEntropy().to_json()
