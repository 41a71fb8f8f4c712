"""`onnx.wrap`, against onnxruntime and scikit-learn."""

import pickle
from pathlib import Path

import numpy as np
import onnx as onnx_package
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import (
    ConfigError,
    DataError,
    FormatError,
    ShapeError,
    SparknormWarning,
    StateError,
)
from sparknorm.formats import onnx
from tests.formats.onnx.models import assert_same, model_of, node, run, written

pytestmark = pytest.mark.filterwarnings("error::sparknorm.errors.SparknormWarning")

WEIGHT = np.arange(12, dtype="f4").reshape(4, 3) / 10


def parsed(folder, signature, body, constants=""):
    text = f'<ir_version: 9, opset_import: ["" : 17]> test {signature} {constants} {{ {body} }}'
    return written(folder, onnx_package.parser.parse_model(text))


def cosine_model(batch="N"):
    nodes = [node("Cos", ["x"], ["c"]), node("MatMul", ["c", "w"], ["y"])]
    return model_of(nodes, shape=(batch, 4), w=WEIGHT)


def test_it_saves_compares_and_composes_like_any_module(tmp_path, rng):
    net, x = onnx.wrap(path := written(tmp_path, cosine_model())), rng.normal(size=(5, 4))
    (expected,) = run(path, x.astype("f4"))
    path.unlink()
    assert not net.row_by_row
    net.save(tmp_path / "net.safetensors")
    copies = sparknorm.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net))
    for copy in (net.clone(), *copies):
        assert (copy, hash(copy), copy.fingerprint()) == (net, hash(net), net.fingerprint())
        assert_same(copy.predict(x), expected, 0)
    assert net.clone().files is net.files
    both = nn.Sequential(nn.Scale(4), net, nn.ReLU())
    assert_same(both.predict(x), np.maximum(expected, 0), 0)
    assert both.predict(x[:0]).shape == (0, 3)
    assert_same(sparknorm.without_head(net).predict(x), np.cos(x))
    with pytest.raises(StateError, match="passes no gradient"):
        both.backward(x, both.forward(x))
    with pytest.raises(ShapeError, match=r"rows of shape \(4,\), not \(3,\)"):
        net.predict(x[:, :3])


def test_a_fit_refuses_a_wrapped_model_that_was_unfrozen(rng):
    stored = sparknorm.load(Path(__file__).parents[2] / "data" / "wrapped.safetensors")
    net, x, y = nn.Sequential(stored, nn.Linear(3, 1)), rng.normal(size=(8, 4)), np.ones(8)
    options = {"criterion": nn.MSE(), "optimizer": optim.SGD(0.1), "max_epochs": 1}
    trained = optim.fit(net, x, y, **options).module
    assert trained[1] != net[1]
    for copy in (net.unfreeze(), net.clone(), pickle.loads(pickle.dumps(net))):
        with pytest.raises(ConfigError, match="OnnxModel was unfrozen, but a wrapped model"):
            optim.fit(copy, x, y, **options)
    stored.freeze()
    assert optim.fit(net, x, y, **options).module == trained


def test_a_stored_model_still_opens():
    net = sparknorm.load(Path(__file__).parents[2] / "data" / "wrapped.safetensors")
    assert_same(net.predict(np.zeros((2, 4))), np.ones((2, 4)) @ WEIGHT)


@pytest.mark.parametrize("batch", [1, 3])
def test_a_fixed_batch_takes_any_number_of_rows(batch, tmp_path, rng):
    x = rng.normal(size=(7, 4)).astype("f4")
    assert_same(onnx.wrap(written(tmp_path, cosine_model(batch))).predict(x), np.cos(x) @ WEIGHT)


@pytest.mark.parametrize("batch", ["N", "4"])
@pytest.mark.parametrize(
    ("body", "alone"),
    [
        ("m = ReduceMean<axes = [0]>(x)  y = Add(x, m)", lambda x: 2 * x),
        ("t = Transpose(x)  g = MatMul(t, x)  y = MatMul(x, g)", lambda x: x * (x @ x)),
    ],
)
def test_a_model_that_mixes_rows_runs_row_by_row(body, alone, batch, tmp_path, rng):
    path = parsed(tmp_path, f"(float[{batch}, 3] x) => (float[{batch}, 3] y)", body)
    with pytest.warns(SparknormWarning, match="mixes the rows"):
        net = onnx.wrap(path)
    x = rng.normal(size=(6, 3)).astype("f4")
    assert_same(net.predict(x), np.concatenate([net.predict(row[None]) for row in x]), 0)
    if batch == "N":
        assert_same(net.predict(x), np.stack([alone(row) for row in x]))


def test_mixing_that_only_rare_rows_show_is_prevented_too(tmp_path):
    body = "top = ReduceMax(x)  limit = Max(top, far)  y = Div(x, limit)"
    path = parsed(tmp_path, "(float[N, 2] x) => (float[N, 2] y)", body, "<float far = {1000000}>")
    assert onnx.wrap(path).predict([[1e6, 0], [4e6, 0]])[:, 0].tolist() == [1, 1]


def test_an_output_without_a_batch_axis_belongs_to_its_row(tmp_path):
    path = parsed(tmp_path, "(float[N, 3] x) => (int64[2, K] y)", "y = NonZero(x)")
    with pytest.warns(SparknormWarning, match="row by row"):
        net = onnx.wrap(path)
    assert [y[1].tolist() for y in net.predict([[0, 2, 0], [1, 0, 1]])] == [[1], [0, 2]]


def test_integers_of_any_length_beside_other_inputs(tmp_path):
    signature = "(int32[N, L] ids, double[N] weight) => (int32[N, L] twice, double[N] negated)"
    net = onnx.wrap(parsed(tmp_path, signature, "twice = Add(ids, ids)  negated = Neg(weight)"))
    assert net.signature().outputs == {
        "twice": nn.TensorType("integer", (None,)),
        "negated": nn.TensorType("float", ()),
    }
    y = net.predict({"weight": [0.1, 0.2, 0.3], "ids": [[1, 2], [3], [4, 5]]})
    assert [row.tolist() for row in y["twice"]] == [[2, 4], [6], [8, 10]]
    assert y["negated"].tolist() == [-0.1, -0.2, -0.3]
    with pytest.raises(DataError, match="int32, which cannot hold 4294967296"):
        net.predict(([[2**32]], [0.0]))


@pytest.mark.parametrize("open_file", [onnx.wrap, onnx.load])
def test_weights_linked_as_in_hugging_faces_cache(open_file, tmp_path, rng):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    model = model_of([node("MatMul", ["x", "w"], ["y"])], w=WEIGHT)
    onnx_package.save(
        model, blobs / "1", save_as_external_data=True, location="w", size_threshold=0
    )
    (blobs / "w").rename(blobs / "2")
    (snapshot / "model.onnx").symlink_to("../../blobs/1")
    (snapshot / "w").symlink_to("../../blobs/2")
    x = rng.normal(size=(2, 4)).astype("f4")
    assert_same(open_file(snapshot / "model.onnx").predict(x), x @ WEIGHT)
    (blobs / "2").rename(tmp_path / "elsewhere")
    (blobs / "2").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(FormatError, match="outside the model's folder"):
        open_file(snapshot / "model.onnx")


def test_what_onnxruntime_refuses_is_one_line(tmp_path):
    path = written(tmp_path, model_of([node("Invented", ["x"], ["y"])]))
    with pytest.raises(FormatError, match=r"model\.onnx: onnxruntime cannot run .*Invented[^\n]*$"):
        onnx.wrap(path)


def shop_pipeline(last):
    """A fitted pipeline over a text column and a number, its rows, and its ONNX model."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"shop": rng.choice(["north", "süd", "west"], 60), "price": rng.normal(50, 9, 60)}
    ).astype({"price": "f4"})
    target = rows.price + 9 * (rows.shop == "west")
    if not isinstance(last, RandomForestRegressor):
        target = np.array(["low", "mid", "high"])[np.digitize(target, [48, 57])]
    columns = make_column_transformer((OneHotEncoder(), ["shop"]), (StandardScaler(), ["price"]))
    pipeline = make_pipeline(columns, last).fit(rows, target)
    return pipeline, rows, to_onnx(pipeline, rows[:1], target_opset=17)


@pytest.mark.parametrize(
    "last",
    [
        RandomForestClassifier(5, random_state=0),
        LogisticRegression(),
        RandomForestRegressor(5, random_state=0),
    ],
    ids=lambda last: type(last).__name__,
)
def test_a_pipeline_of_scikit_learn(last, tmp_path):
    pipeline, rows, model = shop_pipeline(last)
    net = onnx.wrap(written(tmp_path, model))
    y = net.predict({"shop": rows.shop, "price": rows.price})
    if isinstance(last, RandomForestRegressor):
        assert_same(y[:, 0], pipeline.predict(rows), 1e-4)
        return
    assert y["output_label"].tolist() == pipeline.predict(rows).tolist()
    assert_same(y["output_probability"], pipeline.predict_proba(rows), 1e-4)
    assert (net.class_names, net.meaning) == (tuple(pipeline.classes_), "probabilities")
