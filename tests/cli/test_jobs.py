"""The commands that use Spark, on the shared session. Its JVM has a working folder of its own."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import sparknorm
from sparknorm import nn
from tests.optim.support import blobs

pytestmark = pytest.mark.usefixtures("spark")

CAFFE = Path(__file__).parents[1] / "data/caffe"
CLEAN = 'id,note,a,b\n007,"x, ""y""",1.5,10\n008, pad ,2.5,30\n009,,5,20\n'
AS_SAVED = (
    '\ufeffQuarterly report;;;\r\n\r\nid;note; A ;B\r\n007;"x, ""y""";1,5;10\r\n;;;\r\n'
    "008; pad ;2,5; 30\r\n009;;5;20\r\n"
)


def read_csv(folder):
    parts = [pd.read_csv(part, dtype=str, keep_default_na=False) for part in folder.glob("part-*")]
    return pd.concat(parts)


@pytest.mark.parametrize("text", [CLEAN, AS_SAVED], ids=["clean", "as saved"])
def test_fit_on_a_csv_passes_other_columns_along(run, tmp_path, text):
    (folder := tmp_path / "my data").mkdir()
    (folder / "t.csv").write_bytes(text.encode())
    run(
        "fit",
        "--input",
        folder,
        "--columns",
        "a,b",
        "--save",
        "m.safetensors",
        "--output",
        tmp_path / "out.csv",
    )
    assert sparknorm.load("m.safetensors")[0].running_var.tolist() == [3.25, 100]
    out = read_csv(tmp_path / "out.csv")
    assert out[["id", "note"]].to_numpy().tolist() == [
        ["007", 'x, "y"'],
        ["008", " pad "],
        ["009", ""],
    ]
    assert_allclose(out["output_1"].astype(float), [-1, 1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"a;b\n1,234;2\n3;4\n",
            "column 'a' needs numbers with the --decimal mark '.', but holds: 1,234",
        ),
        (b"a,b\n1,2\n3,5d\n", "column 'b' needs numbers"),
        (b"a,b\n1,2\n1,2\n3,4,5\n", "more cells than the header"),
        (b"a,b,c\n1,2,caf\xe9\n", "give --encoding"),
        (b"a,b\n1,NA\n3,4\n", "column 'b' has a null .* give --handle-invalid skip"),
        (b"id,a,b\nx,1,2\ny,3,4.5\nTotal,4,6.5\n", "has a row of totals"),
        (b"aa,b\n1,2\n", "no column 'a'; did you mean 'aa'"),
    ],
)
def test_a_csv_that_cannot_be_read_names_the_cause(run, tmp_path, content, message):
    (path := tmp_path / "t.csv").write_bytes(content)
    printed = run("fit", "--input", path, "--columns", "a,b", "--save", "m.safetensors", code=1)
    assert re.search(message, printed)
    assert not Path("m.safetensors").exists()


@pytest.mark.parametrize("rows", ["cat,1,\ntotal,2,\ndog,6,", "summer,2,\nsummer,4,\nx,3,\nx,3,"])
def test_rows_that_are_only_named_like_totals_are_data(run, tmp_path, rows):
    (path := tmp_path / "t.csv").write_text(f"word,a,\n{rows}\n")
    run("fit", "--input", path, "--columns", "[!w]*", "--save", "m.safetensors")
    assert sparknorm.load("m.safetensors")[0].running_mean.tolist() == [3]


def test_a_first_row_that_may_be_data_is_refused(run, tmp_path):
    (path := tmp_path / "t.csv").write_text("1,2\n3,5\n7,9\n")
    fit = "fit", "--input", path, "--save", "m.safetensors", "--overwrite", "--columns"
    assert "could be names or data" in run(*fit, "*", code=1)
    path.write_text("0,1\n3.5,5\n6.5,9\n")
    run(*fit, "*")
    assert sparknorm.load("m.safetensors")[0].running_mean.tolist() == [5, 7]


def test_output_is_replaced_only_when_asked_and_only_by_a_whole_result(run, tmp_path):
    good, bad, out = (tmp_path / name for name in ("good.parquet", "bad.parquet", "out"))
    pd.DataFrame({"x": [[1.0, 2.0]]}).to_parquet(good)
    pd.DataFrame({"x": [[1.0, 2.0], None]}).to_parquet(bad)
    nn.MulConstant(2).save("m.safetensors")

    def predict(source, target, *flags, code=1):
        return run(
            "predict",
            "--model",
            "m.safetensors",
            "--input",
            source,
            "--output",
            target,
            *flags,
            code=code,
        )

    predict(good, out, code=0)
    assert "give --overwrite" in predict(good, out)
    assert "null row" in predict(bad, out, "--overwrite")
    assert "would replace" in predict(good, tmp_path, "--overwrite")
    assert "does not exist" in predict(tmp_path / "missing.parquet", out, "--overwrite")
    assert pd.read_parquet(out).output[0].tolist() == [2, 4]
    assert {path.name for path in tmp_path.glob("[!.]*")} == {
        good.name,
        bad.name,
        "out",
        "m.safetensors",
    }


@pytest.mark.oldest
def test_train_then_predict_from_one_job_file(run, tmp_path):
    x, y = blobs(120)
    frame = pd.DataFrame(x, columns=list("pqrs")).assign(Label=y, held=np.arange(120) < 20)
    frame.to_csv(tmp_path / "t.csv", index=False)
    Path("job.toml").write_text(f"""
        [input]
        path = "{tmp_path}/t.csv"
        columns = "*"
        [model]
        layers = [{{ type = "BatchNorm" }}, {{ type = "Linear", out_features = 3 }}]
        [train]
        validation = "held"
        test_path = "{tmp_path}/t.csv"
        optimizer = {{ type = "SGD", lr = 0.5 }}
        batch_size = 16
        [output]
        model = "net.safetensors"
    """)
    printed = run("train", "job.toml", "--epochs", 3)
    assert re.findall(r"epoch (\d)  loss", printed) == ["3"]
    assert "Test accuracy: 9" in printed or "Test accuracy: 100" in printed
    assert [record["epoch"] for record in json.loads(Path("net.history.json").read_text())] == [
        1,
        2,
        3,
    ]
    # The model knows its columns, so their order in another table does not matter.
    frame[frame.columns[::-1]].to_parquet(tmp_path / "t.parquet")
    run(
        "predict",
        "--model",
        "net.safetensors",
        "--input",
        tmp_path / "t.parquet",
        "--output",
        tmp_path / "out.csv",
    )
    out = read_csv(tmp_path / "out.csv")
    assert (out.prediction.astype(float) == y).mean() > 0.9
    assert list(out.columns[-3:]) == ["probability_0", "probability_1", "probability_2"]


@pytest.mark.slow
def test_a_caffe_model_fine_tunes_from_its_solver_and_reads_a_folder_of_images(run, tmp_path, rng):
    from sparknorm.formats import caffe

    pixels = rng.integers(0, 256, (8, 28, 28), np.uint8)
    (folder := tmp_path / "images").mkdir()
    Image.fromarray(pixels[0]).save(folder / "a.png")
    (folder / "b.png").write_text("not an image")
    net, weights = CAFFE / "fmnist_bn_deploy.prototxt", CAFFE / "fmnist_bn_iter600.caffemodel"
    command = (
        "predict",
        "--model",
        net,
        "--weights",
        weights,
        "--input",
        folder,
        "--output",
        tmp_path / "out",
    )
    assert "not a readable image" in run(*command, code=1)
    run(*command, "--scale", 1 / 255, "--handle-invalid", "skip")
    expected = caffe.load(net, weights).predict(pixels[:1, None] / 255)
    assert_allclose(np.stack(pd.read_parquet(tmp_path / "out").output), expected, atol=1e-5)

    pd.DataFrame({"x": list(pixels.reshape(8, -1) / 255), "label": range(8)}).to_parquet(
        tmp_path / "t.parquet"
    )
    run(
        "train",
        "--solver",
        CAFFE / "fmnist_bn_solver.prototxt",
        "--model",
        CAFFE / "fmnist_bn_train.prototxt",
        "--weights",
        weights,
        "--input",
        tmp_path / "t.parquet",
        "--epochs",
        20,
        "--save",
        "tuned.prototxt",
    )
    tuned = caffe.load("tuned.prototxt", "tuned.caffemodel")
    history = json.loads(Path("tuned.history.json").read_text())
    assert history[-1]["loss"] < history[0]["loss"] / 2
    assert tuned.predict(pixels[:, None] / 255).shape == (8, 10)


def test_a_hidden_image_is_scored_and_an_empty_one_is_invalid(run, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("L", (1, 1), 7).save(folder / "_DSC0001.png")
    (folder / "empty.png").touch()
    nn.GlobalAvgPool().save("m.safetensors")
    flags = "--input", folder, "--shape", "1,1,1", "--output", tmp_path / "out.csv"
    assert "not a readable image" in run("predict", "--model", "m.safetensors", *flags, code=1)
    run("predict", "--model", "m.safetensors", *flags, "--handle-invalid", "keep")
    assert read_csv(tmp_path / "out.csv").sort_values("path").output_0.tolist() == ["7.0", ""]


def test_fit_gives_unit_deviation_whatever_the_unit_of_a_column(run, tmp_path, rng):
    values = rng.normal(size=(30, 4)) * [1, 1e-3, 1e-6, 0] + [0, 0, 0, 0.1]
    pd.DataFrame(values, columns=list("abcd")).to_csv(tmp_path / "t.csv", index=False)
    flags = "--columns", "*", "--save", "m.safetensors", "--output", tmp_path / "at 10:15"
    run("fit", "--input", tmp_path / "t.csv", *flags)
    scaled = np.stack(pd.read_parquet(tmp_path / "at 10:15").output)
    assert_allclose(scaled[:, :3].std(axis=0, ddof=1), 1)
    assert not scaled[:, 3].any()


def test_a_small_csv_is_fitted_on_the_driver_as_on_the_executors(run, tmp_path, rng, monkeypatch):
    frame = pd.DataFrame(rng.normal(size=(200, 3)) * [1, 1e-3, 1e6] + 5, columns=["a", "b.c", "d"])
    frame.iloc[[3, 9], 1] = np.nan, np.inf
    frame.to_csv(tmp_path / "t.csv", index=False)
    nn.Sequential(nn.BatchNorm(3), nn.Linear(3, 2), nn.BatchNorm(2)).save("net.safetensors")

    def fingerprint(name):
        flags = "--columns", "*", "--handle-invalid", "skip", "--ddof", 0, "--save", name
        run("fit", "--model", "net.safetensors", "--input", tmp_path / "t.csv", *flags)
        return sparknorm.load(name).fingerprint()

    with monkeypatch.context() as patch:
        patch.delattr("sparknorm.cli.commands.fit.fit_statistics")
        on_driver = fingerprint("driver.safetensors")
    monkeypatch.setattr("sparknorm.cli.commands.fit.is_small", lambda features: False)
    assert on_driver == fingerprint("executors.safetensors")


@pytest.mark.slow
def test_doctor_finds_nothing_wrong(run):
    printed = run("doctor")
    assert "4 reach each other" in printed
    assert printed.count(" ok ") == 7
