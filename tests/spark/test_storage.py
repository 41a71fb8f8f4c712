"""Every path takes a URI that only the session's Hadoop file systems can open."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparknorm
from sparknorm import nn
from sparknorm.errors import ConfigError, FormatError, TrainingError
from sparknorm.formats.hub.repository import Repository
from sparknorm.ml import ModuleTransformer, persistence
from sparknorm.spark import internals
from sparknorm.spark.training import cluster, driver
from tests.optim.support import mlp
from tests.spark.support import is_classic, needs_classic, no_jobs, table
from tests.spark.test_training import X, Y, classifier, on_arrays

DATA = Path(__file__).parents[1] / "data"


def visible(folder):
    return sorted(file.name for file in folder.iterdir() if file.suffix != ".crc")


@pytest.mark.oldest
def test_a_model_file_is_replaced_and_read(spark, store, tmp_path):
    needs_classic(spark)
    uri = f"{store}/new 100% [é]/net.safetensors"
    for net in (nn.ReLU(), mlp()):
        net.save(uri)
        assert sparknorm.load(uri) == net
    assert visible(tmp_path / "new 100% [é]") == ["net.safetensors"]
    with pytest.raises(FileNotFoundError, match=f"{store}/none"):
        sparknorm.load(f"{store}/none")
    with pytest.raises(OSError, match=r"net\.safetensors/within'"):
        net.save(f"{uri}/within")


@pytest.mark.connect
def test_without_the_jvm_files_are_read_but_not_written(spark, store, tmp_path, monkeypatch):
    monkeypatch.setattr(internals, "classic_context", lambda spark: None)
    shutil.copytree(DATA / "format1/pipeline/stages", tmp_path / "model[1]/stages")
    (stage,) = (tmp_path / "model[1]/stages").glob("1_*")
    with pytest.raises(FormatError, match=f"{store}/model.1./stages/{stage.name}"):
        sparknorm.load(f"{store}/model[1]")
    (net := sparknorm.load(stage)).save(tmp_path / "net")
    assert sparknorm.load(f"{store}/net") == net
    with pytest.raises(ConfigError, match="as under Spark Connect"):
        net.save(f"{store}/net")


@pytest.mark.oldest
@pytest.mark.connect
def test_a_stage_of_several_files(store, tmp_path, monkeypatch):
    monkeypatch.setattr(persistence, "_CHUNK_BYTES", 10_000)
    monkeypatch.setattr(persistence, "_FILE_BYTES", 20_000)
    ModuleTransformer(module=(net := nn.Linear(80, 80)), inputCol="x").save(f"{store}/stage")
    assert len(list(tmp_path.glob("stage/module/*.parquet"))) == 2
    assert ModuleTransformer.load(f"{store}/stage").module == net
    assert sparknorm.load(f"{store}/stage") == net


@pytest.mark.oldest
@pytest.mark.connect
def test_an_unknown_scheme_is_an_error_before_any_job(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    df, stage = table(spark, X, label=Y), ModuleTransformer(module=nn.ReLU(), inputCol="x")
    attempts = [nn.ReLU().save, sparknorm.load, stage.write().overwrite().save]
    attempts.append(lambda path: stage.transformToParquet(df, path))
    if is_classic(spark):  # Spark Connect refuses every URI for checkpoints.
        attempts.append(lambda path: classifier(mlp(), numWorkers=1, checkpointDir=path).fit(df))
    for attempt in attempts:
        with pytest.raises(ConfigError, match=r"cannot reach nowhere:/.*check the scheme"):
            attempt("nowhere:/folder")
    with no_jobs(spark), pytest.raises(ConfigError, match="cannot reach"):
        on_arrays(mlp(), checkpoint_dir="nowhere:/folder")
    assert list(tmp_path.iterdir()) == []


def test_a_uri_without_a_session_says_so(monkeypatch):
    monkeypatch.setattr(internals, "active_session", lambda: None)
    with pytest.raises(ConfigError, match="start a SparkSession first"):
        sparknorm.load("nowhere:/model")


@pytest.mark.oldest
def test_a_fit_goes_on_from_a_checkpoint_at_a_uri(spark, store, tmp_path):
    needs_classic(spark)
    net, df, epochs = mlp(), table(spark, X, label=Y), set()
    on_arrays(net, max_epochs=1, checkpoint_dir=f"{store}/run")
    estimator = classifier(net, maxEpochs=3, checkpointDir=f"{store}/run", checkpointInterval=4)
    model = estimator.setProgressCallback(lambda record: epochs.add(record["epoch"])).fit(df)
    assert model.module == on_arrays(net, max_epochs=3).module
    assert epochs == {2, 3}
    assert visible(tmp_path / "run") == ["checkpoint.safetensors"]
    assert on_arrays(net, max_epochs=3, checkpoint_dir=tmp_path / "run").history == model.history


def test_a_folder_that_cannot_take_checkpoints_is_refused(spark, store, tmp_path, monkeypatch):
    needs_classic(spark)
    (tmp_path / "file").touch()
    estimator = classifier(mlp(), numWorkers=1, checkpointDir=f"{store}/file/run")
    with pytest.raises(TrainingError, match=f"cannot use {store}/file/run: "):
        estimator.fit(df := table(spark, X, label=Y))
    monkeypatch.setattr(cluster, "driver_address", lambda spark, local: None)
    with pytest.raises(ConfigError, match="a folder that every executor mounts"):
        estimator.fit(df)


@pytest.mark.slow
@pytest.mark.parametrize("reachable", [True, False])
def test_a_large_trained_model_returns_with_or_without_the_link(spark, reachable, monkeypatch):
    listeners = []

    class Watched(driver.Listener):
        def serve_until(self, outcome):
            listeners.append(self)
            super().serve_until(outcome) if reachable else outcome.result()

    monkeypatch.setattr(driver, "Listener", Watched)
    net = nn.Sequential(nn.Linear(4, 2100), nn.Linear(2100, 2100), nn.Linear(2100, 3))
    model = classifier(net, numWorkers=1, maxSteps=1, timeout=20 if reachable else 1)
    assert model.fit(table(spark, X, label=Y)).module == on_arrays(net, max_steps=1).module
    assert bool(listeners[0].model) == (reachable and is_classic(spark))


def test_caffe_and_bigdl_files(spark, store, tmp_path):
    needs_classic(spark)
    from sparknorm.formats import bigdl, caffe

    shutil.copytree(DATA, tmp_path, dirs_exist_ok=True)
    split = ["bigdl/mlp_split.bigdl", "bigdl/mlp_split.bin"]
    net = bigdl.load(*(f"{store}/{name}" for name in split))
    assert net == bigdl.load(*(DATA / name for name in split))
    pair = f"{store}/net.prototxt", f"{store}/net.caffemodel"
    caffe.save(net := nn.Linear(2, 3), *pair, input_shape=(2,))
    assert_allclose(caffe.load(*pair).predict(np.eye(2)), net.predict(np.eye(2)), 1e-6)
    solver = caffe.load_solver(f"{store}/caffe/fmnist_bn_solver.prototxt")
    assert str(solver.net) == f"{store}/caffe/fmnist_bn_train.prototxt"


def test_onnx_files_with_external_data(spark, store, tmp_path):
    needs_classic(spark)
    library = pytest.importorskip("onnx")
    from sparknorm.formats import onnx

    onnx.save(nn.Linear(30, 30), f"{store}/net.onnx", (30,))
    model = library.load(tmp_path / "net.onnx")
    library.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="weights")
    assert (tmp_path / "weights").exists()
    assert onnx.load(f"{store}/split.onnx") == onnx.load(tmp_path / "net.onnx")
    assert onnx.wrap(f"{store}/split.onnx") == onnx.wrap(tmp_path / "split.onnx")


@pytest.mark.slow
def test_a_pretrained_models_folder_is_copied_and_kept_current(spark, store, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "model/onnx").mkdir(parents=True)
    for name in ("config.json", "old.json", "onnx/model.onnx", "pytorch_model.bin"):
        (tmp_path / "model" / name).write_text("{}")
    Repository.of(f"{store}/model", None, None)
    (tmp_path / "model/old.json").unlink()
    (tmp_path / "model/onnx/model.onnx").write_text("new")
    found = Repository.of(f"{store}/model", None, None)
    assert found.onnx_file.read_text() == "new"
    assert visible(found.folder) == ["config.json", "onnx"]


@pytest.mark.slow
def test_an_mlflow_model(spark, store):
    needs_classic(spark)
    from sparknorm.formats import mlflow

    mlflow.save(net := nn.Linear(2, 3).evaluate(), f"{store}/model", (2,))
    assert mlflow.load(f"{store}/model") == net
    with pytest.raises(ConfigError, match="already exists"):
        mlflow.save(net, f"{store}/model", (2,))
