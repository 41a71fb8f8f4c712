"""Killed drivers and full disks."""

import json
import subprocess
import sys

import pandas as pd
import pytest

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import TrainingError
from tests.deployment.support import call, running, wait_for
from tests.optim.support import blobs, mlp

pytestmark = pytest.mark.slow


def test_a_killed_driver_resumes_to_the_same_weights(tmp_path):
    train = "sparknorm", "train", "conf/digits_train.toml", "--epochs", 60, "--master", "local[2]"
    call(*train, "--save", tmp_path / "unbroken.safetensors")
    resumable = (
        *train,
        "--checkpoint",
        tmp_path / "state",
        "--save",
        tmp_path / "resumed.safetensors",
    )
    with running(*resumable):
        wait_for((tmp_path / "state/checkpoint.safetensors").exists)
    assert not (tmp_path / "resumed.safetensors").exists()
    checkpoint = (tmp_path / "state/checkpoint.safetensors").read_bytes()
    call(*resumable)
    first_epoch = json.loads((tmp_path / "resumed.history.json").read_text())[0]
    assert repr(first_epoch["seconds"]).encode() in checkpoint  # It did not run again.
    assert sparknorm.load(tmp_path / "resumed.safetensors") == sparknorm.load(
        tmp_path / "unbroken.safetensors"
    )


def test_a_killed_stream_writes_each_row_once(spark, tmp_path):
    source, state, out = (tmp_path / name for name in ("in", "state", "out"))
    source.mkdir()
    nn.MulConstant(2).save(model := tmp_path / "m.safetensors")

    def arrive(batch):
        ids = range(1000 * batch, 1000 * batch + 1000)
        pd.DataFrame({"id": ids, "x": [[float(i)] for i in ids]}).to_parquet(tmp_path / "draft")
        (tmp_path / "draft").rename(source / f"{batch}.parquet")

    command = (
        "sparknorm",
        "predict",
        "--model",
        model,
        "--input",
        source,
        "--output",
        out,
        "--stream",
        state,
    )
    arrive(0)
    with running(*command, "--interval", 0):
        wait_for((state / "commits/0").exists)
        written = len(list(out.glob("part-*")))
        arrive(1)
        wait_for(lambda: len(list(out.glob("part-*"))) > written)  # so the kill is within a batch
    arrive(2)
    call(*command, "--once")
    rows = sorted((row.id, row.output[0]) for row in spark.read.parquet(str(out)).collect())
    assert rows == [(i, 2 * i) for i in range(3000)]


def test_a_kill_during_a_save_leaves_a_whole_file(tmp_path):
    path = tmp_path / "m.safetensors"
    script = "import sys; from sparknorm import nn\nm = nn.Linear(3000, 3000)\n"
    script += "while True: m.save(sys.argv[1])"
    with running(sys.executable, "-c", script, path):
        wait_for(lambda: path.exists() and any(tmp_path.glob(".*.tmp")))
    assert sparknorm.load(path) == nn.Linear(3000, 3000)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_keeps_the_last_model_and_checkpoint(small_disk):
    net, data = mlp(), blobs(100)
    options = {"optimizer": optim.SGD(0.1), "criterion": nn.CrossEntropy(), "batch_size": 10}
    net.save(model := small_disk / "m.safetensors")
    optim.fit(net, *data, max_epochs=1, checkpoint_dir=small_disk, **options)
    with pytest.raises(OSError, match="No space left"):
        (small_disk / "filler").write_bytes(bytes(1 << 16))
    with pytest.raises(OSError, match="No space left"):
        nn.Linear(9, 9).save(model)
    with pytest.raises(TrainingError, match=r"cannot write the checkpoint .* No space left"):
        optim.fit(net, *data, max_epochs=3, checkpoint_dir=small_disk, num_workers=2, **options)
    (small_disk / "filler").unlink()
    resumed = optim.fit(net, *data, max_epochs=3, checkpoint_dir=small_disk, **options)
    assert resumed.module == optim.fit(net, *data, max_epochs=3, **options).module
    assert sparknorm.load(model) == net
