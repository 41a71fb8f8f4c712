"""Job files, and the commands and mistakes that need no JVM."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sparknorm
from sparknorm import Model, nn
from sparknorm.cli.io.catalog import open_model, save_model
from sparknorm.cli.io.inputs import tensor_inputs
from sparknorm.cli.io.reading import Table
from sparknorm.cli.job import config, flags, nets, session
from sparknorm.core.tensor_file import model_bytes
from sparknorm.errors import ConfigError, FormatError
from sparknorm.frames.inputs import Inputs
from sparknorm.models.tasks import Classification, FeatureExtraction

ROOT = Path(__file__).parents[2]
CAFFE = ROOT / "tests/data/caffe"
DEPLOY = [CAFFE / "fmnist_bn_deploy.prototxt", "--weights", CAFFE / "fmnist_bn_iter600.caffemodel"]


def build_net(layers, shape):
    return nets.build_net(config.Model(layers=layers), shape)


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.toml")), ids=lambda p: p.name)
def test_each_example_describes_a_net(path):
    job = config.load_job(path, {})
    assert build_net(job.model.layers, job.input.shape or (64,)).parameters()


def test_a_job_file_from_windows_with_flags_over_it(tmp_path):
    text = '\ufeff[input]\r\npath = "a"\r\nformat = "CSV"\r\n[spark.conf]\r\nspark.a.b = true\r\n'
    (path := tmp_path / "job.toml").write_text(text, encoding="utf-8")
    job = config.load_job(path, {"input.path": "b"})
    assert (job.input.path, job.input.format, job.spark.settings()) == (
        "b",
        "csv",
        {"spark.a.b": "true"},
    )


def test_an_image_flag_leaves_the_files_other_image_options(tmp_path):
    (path := tmp_path / "job.toml").write_text("[input.image]\nsize = 8\nmean = 1")
    assert config.load_job(path, {"input.image.mean": 2}).input.image == {"size": 8, "mean": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[inptu]", "unknown section [inptu]; did you mean 'input'?"),
        ("[input]\nColums = []", "unknown key 'Colums'; did you mean 'columns'?"),
        ("[train]\nbatch_size = '5'", "batch_size must be an integer"),
        ("[train]\noptimizer = { type = 'Adamm' }", "did you mean 'Adam'?"),
        ("[input\n", "line 1"),
        ("", "give --input, or [input] path"),
    ],
)
def test_a_mistake_in_a_job_file_is_one_line(run, text, message):
    Path("job.toml").write_text(text)
    assert message in run("train", "job.toml", code=1)


def test_layers_can_be_wired_by_name_and_mistakes_give_their_position():
    layers = [
        {"type": "linear", "out_features": 3, "name": "h"},
        {"type": "Add", "inputs": ["input", "h"]},
    ]
    net = build_net(layers, (3,))
    assert_allclose(net.predict(np.eye(3)), np.eye(3) + net["h"].predict(np.eye(3)))
    with pytest.raises(ConfigError, match=r"layer 3: .*did you mean 'BatchNorm'"):
        build_net([*layers, {"type": "BatchNrom"}], (3,))


def test_the_parts_of_a_slice_go_to_the_layers_after_it():
    cut = {"type": "Slice", "sections": [1], "outputs": ["head", "rest"]}
    x = np.array([[-1.0, -2.0, 3.0]])
    rejoined = [{"type": "ReLU", "inputs": "rest", "name": "r"}]
    rejoined += [{"type": "Concat", "inputs": ["r", "head"]}]
    assert build_net([cut, *rejoined], (3,)).predict(x).tolist() == [[0, 3, -1]]
    assert_allclose(build_net([cut, {"type": "Concat"}], (3,)).predict(x), x)
    with pytest.raises(ConfigError, match=r"layer 2: .*takes one input, but would get head, rest"):
        build_net([cut, {"type": "ReLU"}], (3,))


def test_each_key_of_the_input_has_a_flag():
    keys = {f"input.{field.name}" for field in dataclasses.fields(config.Input)}
    assert keys - {flag.key for flag in flags.READING} == {"input.image"}


@pytest.mark.parametrize(
    ("shape", "channels_last"), [((3, 8, 6), False), ((8, 6, 3), True), ((8, 6, 1), True)]
)
def test_images_take_the_layout_of_the_nets_input(shape, channels_last):
    table = Table(None, ["content"], "images")
    image = tensor_inputs(table, config.Input(), Inputs(shape=shape)).image
    assert (image.shape, image.channels_last) == (shape, channels_last)


@pytest.mark.parametrize("name", ["m.safetensors", "m.prototxt"])
def test_a_model_that_another_run_saved_meanwhile_stays(tmp_path, name):
    (path := tmp_path / name).write_text("theirs")
    net = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(ConfigError, match="appeared during this run") as caught:
        save_model(Model(net), path, overwrite=False)
    assert [file.read_text() for file in tmp_path.glob("m.*")] == ["theirs"]
    ours = open_model(Path(str(caught.value).rpartition(" is in ")[2])).module
    assert_allclose(ours.predict(np.eye(2)), net.predict(np.eye(2)))


@pytest.mark.parametrize(
    ("master", "size", "quick"),
    [("local[2]", 9, True), ("local[2]", 2 << 20, False), ("yarn", 9, False)],
)
def test_only_a_small_local_job_goes_without_the_optimizing_compiler(tmp_path, master, size, quick):
    (path := tmp_path / "t.csv").write_bytes(bytes(size))
    with (
        mock.patch.object(session, "SparkSession") as spark,
        mock.patch.object(session, "start_spark") as start,
    ):
        spark.getActiveSession.return_value = None
        session.open_session(config.Spark(master), input_path=str(path))
    assert (
        "TieredStopAtLevel" in start.call_args.args[1]["spark.driver.extraJavaOptions"]
    ) == quick


def test_inspect_shows_shapes_counts_and_health(run):
    net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm(4, weight_init=[1, 0, 1, 1], name="[red]bn"))
    net[1].running_var = [1, 1, 0, np.nan]
    net.save("net.safetensors")
    found = json.loads(run("inspect", "net.safetensors", "--json"))
    assert found["parameters"] == 20
    assert found["layers"][1]["output_shapes"] == [[4]]
    assert found["layers"][1]["health"] == {"dead": [1], "constant": [2], "non-finite": [3]}
    assert "[red]bn" in run("inspect", "net.safetensors")


def test_convert_through_every_format(run, rng):
    pytest.importorskip("onnx")
    run("convert", *DEPLOY, "a.safetensors")
    run("convert", "a.safetensors", "b.prototxt")
    run("convert", "b.caffemodel", "c.onnx")
    run("convert", "c.onnx", "d.safetensors")
    x = rng.random((2, 1, 28, 28))
    assert_allclose(
        sparknorm.load("d.safetensors").predict(x),
        sparknorm.load("a.safetensors").predict(x),
        atol=1e-5,
    )
    assert "--overwrite" in run("convert", "a.safetensors", "b.prototxt", code=1)
    bigdl = ROOT / "tests/data/bigdl"
    assert "BatchNorm" in run(
        "inspect", bigdl / "mlp_split.bigdl", "--weights", bigdl / "mlp_split.bin"
    )


def test_audit_exits_by_its_verdict(run):
    run("convert", *DEPLOY, "net.safetensors")
    assert "matches" in run("audit", "net.safetensors", DEPLOY[0])
    net = sparknorm.load("net.safetensors")
    next(layer for layer in net if isinstance(layer, nn.BatchNorm)).eps = 0.5
    net.save("net.safetensors")
    assert "eps" in run("audit", "net.safetensors", DEPLOY[0], code=1)
    assert json.loads(run("audit", "net.safetensors", DEPLOY[0], "--json", code=1))["ok"] is False


@pytest.mark.parametrize(
    ("banner", "message"), [(None, "no Java in JAVA_HOME"), ("1.7.0_80", "is Java 7")]
)
def test_a_missing_or_old_java_is_one_line(tmp_path, banner, message):
    if banner:
        (java := tmp_path / "bin/java").parent.mkdir()
        java.write_text(f"#!/bin/sh\necho 'java version \"{banner}\"' >&2\n")
        java.chmod(0o755)
    environment = os.environ | {"JAVA_HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "sparknorm", "demo"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert message in done.stderr


@pytest.mark.parametrize("notes", [{"job": 1}, {"input_shape": "wide"}])
def test_a_model_with_unusable_notes_is_a_format_error(tmp_path, notes):
    (path := tmp_path / "m.safetensors").write_bytes(model_bytes(nn.ReLU(), **notes))
    with pytest.raises(FormatError, match=r"m\.safetensors"):
        open_model(path)


def test_a_saved_stage_tells_how_to_read_its_input_and_output(tmp_path):
    released = next((ROOT / "tests/data/format1/pipeline/stages").glob("1_*"))
    assert open_model(released).threshold is None
    stage = shutil.copytree(released, tmp_path / "tuned/bestModel/stages/0_NNClassifier")
    part = next((stage / "metadata").glob("part-*"))
    metadata = json.loads(part.read_text())
    image = {"type": "ImageOptions", "size": [2, 2]}
    params = {"threshold": 0.0, "criterion": nn.MSE().to_json(), "image": image}
    part.write_text(json.dumps(metadata | {"paramMap": metadata["paramMap"] | params}))
    model = open_model(tmp_path / "tuned")
    assert (model.threshold, model.task.criterion, model.inputs.image.size) == (0, nn.MSE(), (2, 2))
    part.write_text("{")
    with pytest.raises(FormatError, match="metadata is damaged"):
        open_model(stage)


def test_a_net_saved_alone_gives_its_output_and_a_model_its_predictions(run):
    net = nn.Sequential(nn.Linear(2, 2))
    net.class_names = ["no", "yes"]
    net.save("net.safetensors")
    assert open_model(Path("net.safetensors")).task == FeatureExtraction()
    model = Model(net, Classification("y", threshold=0.2), Inputs(["a", "b"]))
    model.save("model.safetensors")
    run("convert", "model.safetensors", "copy.safetensors")
    assert open_model(Path("copy.safetensors")).fingerprint() == model.fingerprint()


def test_each_option_of_a_fit_has_a_flag(run, monkeypatch):
    assert {f"train.{key}" for key in config.TRAINING_KEYS} <= {f.key for f in flags.TRAINING}
    monkeypatch.setattr("sparknorm.cli.commands.train.run", (jobs := []).append)
    optimizer = "--optimizer", '{type = "SGD", lr = 0.5}'
    run("train", *optimizer, "--weight", "2024", "--learning-rate", "1e-3", "--precise-statistics")
    train = jobs[0].train
    assert (train.optimizer.lr, train.weight, train.learning_rate) == (0.5, "2024", 0.001)
    assert train.precise_statistics
    assert "batch_size must be an integer" in run("train", "--batch-size", "1.5", code=1)


@pytest.mark.parametrize("flag", ["--plot", "--html"])
def test_a_report_never_replaces_the_model(run, flag):
    nn.ReLU().save(name := "m.safetensors")
    assert "stays as it is" in run("evaluate", "--model", name, flag, name, "--overwrite", code=1)
