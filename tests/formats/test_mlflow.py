"""Against a real tracking store: SQLite in a temporary folder."""

import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read when MLflow is imported

import mlflow
from mlflow.exceptions import MlflowException

import sparknorm
from sparknorm import nn
from sparknorm.errors import ConfigError, FormatError, ShapeError
from sparknorm.formats import mlflow as tracking
from tests.deployment.support import call
from tests.nn.layer_table import TABLE

HISTORY = [
    {"epoch": 1, "step": 10, "loss": 0.9, "rows_per_second": 100.0},
    {"epoch": 2, "step": 20, "loss": math.nan, "rows_per_second": 120.0},
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The store's URI. Artifacts go to the working directory, so that is moved there too."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield f"sqlite:///{folder}/mlflow.db"


@pytest.fixture
def active_store(store):
    mlflow.set_tracking_uri(store)
    yield store
    mlflow.set_tracking_uri(None)


def test_a_saved_model_predicts_and_enforces_its_signature(tmp_path):
    net, x = TABLE["residual"].sample()
    tracking.save(net, tmp_path / "model", x.shape[1:])
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    np.testing.assert_array_equal(model.predict(x), net.predict(x))
    signature = model.metadata.signature
    assert signature.inputs.inputs[0].shape == (-1, 4, 6, 5)
    assert model.metadata.metadata["output_shapes"] == {"output": [4, 6, 5]}
    with pytest.raises(MlflowException, match="Shape of input"):
        model.predict(x[:, :2])
    assert tracking.load(tmp_path / "model") == model.get_raw_model() == net
    files = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {
        *("MLmodel", "conda.yaml", "python_env.yaml", "requirements.txt", "module.safetensors"),
        f"sparknorm-{sparknorm.__version__}-py3-none-any.whl",
    }


@pytest.mark.slow
def test_a_saved_model_installs_where_sparknorm_is_on_no_index(tmp_path):
    tracking.save(nn.ReLU(), model := tmp_path / "model", (2,))
    (wheel,) = re.findall(r".*sparknorm.*", (model / "requirements.txt").read_text())
    pip = sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"
    call(*pip, "--target", tmp_path / "site", wheel, cwd=model)
    script = (
        "import importlib.metadata as m, sparknorm; print(m.requires('sparknorm'), sparknorm);"
        "print(sparknorm.load('data/module.safetensors').predict([[-1, 2]]))"
    )
    printed = call(sys.executable, "-c", script, cwd=model, PYTHONPATH=str(tmp_path / "site"))
    assert all(part in printed for part in ("numba", str(tmp_path / "site"), "[[0. 2.]]"))


def test_several_inputs_and_outputs_go_by_name(tmp_path):
    net, (a, b) = TABLE["two_in_two_out"].sample()
    tracking.save(net, tmp_path, [(4,), (2,)])
    model = mlflow.pyfunc.load_model(str(tmp_path))
    assert model.metadata.signature.outputs.input_names() == ["joined", "score"]
    np.testing.assert_equal(model.predict({"b": b, "a": a}), net.predict((a, b)))


def test_a_refused_save_writes_nothing(tmp_path):
    with pytest.raises(ShapeError, match="expected 4 features"):
        tracking.save(nn.Linear(4, 2), tmp_path / "model", (5,))
    assert not list(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="already exists"):
        tracking.save(nn.Linear(4, 2), tmp_path, (4,))
    with pytest.raises(FormatError, match="not an MLflow model of a sparknorm module"):
        tracking.load(tmp_path)


@pytest.mark.slow
def test_a_logged_model_runs_in_a_fresh_process_without_spark(active_store, tmp_path):
    net, x = TABLE["mlp"].sample()
    with mlflow.start_run():
        uri = tracking.log(net, (4,), registered_model_name="scorer")
    assert tracking.load(uri) == net
    np.save(tmp_path / "x.npy", x)
    code = f"""
import sys; sys.modules["pyspark"] = None
import mlflow, numpy
mlflow.set_tracking_uri({active_store!r})
numpy.save("y.npy", mlflow.pyfunc.load_model("models:/scorer/1").predict(numpy.load("x.npy")))
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), net.predict(x), atol=1e-6)


def test_a_run_holds_parameters_curves_and_the_model(store):
    net, _ = TABLE["mlp"].sample()
    params = {"batch_size": 64, "optimizer": {"type": "SGD", "lr": 0.1}}
    first, run_id = (
        tracking.log_run(params, HISTORY, net, (4,), tracking_uri=store, experiment="fits")
        for _ in range(2)
    )
    assert (mlflow.active_run(), mlflow.is_tracking_uri_set()) == (None, False)
    client = mlflow.MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("fits").experiment_id])
    assert {run.info.run_id: run.info.status for run in runs} == dict.fromkeys(
        [first, run_id], "FINISHED"
    )
    run = client.get_run(run_id)
    assert run.data.params == {"batch_size": "64", "optimizer.type": "SGD", "optimizer.lr": "0.1"}
    curve = [(point.step, point.value) for point in client.get_metric_history(run_id, "loss")]
    np.testing.assert_equal(sorted(curve), [(1, 0.9), (2, math.nan)])
    assert run.data.metrics.keys() == {"step", "loss", "rows_per_second"}
    assert tracking.load(f"{run.info.artifact_uri}/model") == net


def test_the_model_of_a_run_loads_by_its_uri(active_store):
    net, x = TABLE["mlp"].sample()
    uri = f"runs:/{tracking.log_run({}, [], net, (4,))}/model"
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(uri).predict(x), net.predict(x))
    assert tracking.load(uri) == net


def test_a_run_that_the_store_rejects_is_marked_failed(store):
    with pytest.raises(MlflowException, match="Invalid value"):
        tracking.log_run({"a?": 1}, [], nn.ReLU(), (4,), tracking_uri=store, experiment="bad")
    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("bad").experiment_id])
    assert run.info.status == "FAILED"


def test_a_missing_package_names_the_extra():
    code = "import sys; sys.modules['mlflow'] = None; from sparknorm.formats import mlflow"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'sparknorm[mlflow]'" in result.stderr
