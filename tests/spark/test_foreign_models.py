"""Wrapped and pretrained models on Spark and from the command line, on tiny stand-ins."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sparknorm
from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.formats import onnx
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import read_images
from tests.cli.conftest import run  # noqa: F401

pytest.importorskip("skl2onnx")

from tests.formats.onnx.test_wrap import LogisticRegression, shop_pipeline
from tests.formats.tiny_models import image_folder, text_folder

COLOURS = {"rosé 100%": (230, 20, 20), "sky": (20, 20, 230)}


def png(colour):
    Image.new("RGB", (12, 9), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def rows_of(folder):
    parts = sorted(Path(folder).glob("*.csv"))
    return [row for part in parts for row in csv.DictReader(part.read_text().splitlines())]


@pytest.mark.parametrize("route", ["auto", "pandas"])
def test_texts_keep_their_order_and_their_bits(route, spark, tmp_path):
    net = sparknorm.pretrained(text_folder(tmp_path))
    texts = ["a good film", None, "", "bad " * 99, "a bad film", "good"]
    df = spark.createDataFrame([(text,) for text in texts], "text string")
    stage = ModuleTransformer(module=net, inputCol="text", handleInvalid="keep", route=route)
    wanted = [None if text is None else net.predict([text])[0].tolist() for text in texts]
    assert [row.output for row in stage.transform(df).collect()] == wanted
    with pytest.raises(ConfigError, match="gives embeddings"):
        stage.setTopK(2).transform(df)


def test_top_k_names_the_classes_and_passes_over_a_bad_file(spark, tmp_path):
    net, files = sparknorm.pretrained(image_folder(tmp_path)), list(map(png, COLOURS.values()))
    df = spark.createDataFrame([(files[0],), (b"no image",), (None,), (files[1],)], "file binary")
    stage = ModuleTransformer(module=net, inputCol="file", topK=2, handleInvalid="keep")
    red, bad, null, blue = (row.output for row in stage.transform(df.coalesce(1)).collect())
    assert (bad, null) == (None, None)
    assert [best.label for best in (*red, *blue)] == ["red", "green", "blue", "red"]
    wanted = nn.Softmax().predict(net.predict(files))[0, :2]
    np.testing.assert_allclose([best.probability for best in red], wanted, rtol=1e-5)
    with pytest.raises(Exception, match="column 'file' holds a file that is not a readable image"):
        stage.setHandleInvalid("error").transform(df.dropna()).collect()


def test_one_command_embeds_a_csv_column(run, spark, tmp_path):  # noqa: F811
    Path("in.csv").write_text('id,review\n007,"a good, bad film"\n8,12\n')
    folder = text_folder(tmp_path)
    run(
        "predict",
        "--model",
        folder,
        "--input",
        Path("in.csv").resolve(),
        "--columns",
        "review",
        "--output",
        Path("o.csv").resolve(),
    )
    rows = rows_of("o.csv")
    assert [row["id"] for row in rows] == ["007", "8"]
    found = [[np.float32(row[f"output_{i}"]) for i in range(4)] for row in rows]
    assert np.array_equal(found, sparknorm.pretrained(folder).predict(["a good, bad film", "12"]))


@pytest.mark.slow
def test_the_command_wraps_a_pipeline_of_scikit_learn(run, spark):  # noqa: F811
    pipeline, table, model = shop_pipeline(LogisticRegression())
    Path("m.onnx").write_bytes(model.SerializeToString())
    table.to_csv("in.csv", index=False)
    said = run(
        "predict",
        "--model",
        "m.onnx",
        "--input",
        Path("in.csv").resolve(),
        "--output",
        Path("o.csv").resolve(),
    )
    assert "will run in onnxruntime" in said
    assert [row["output_label"] for row in rows_of("o.csv")] == pipeline.predict(table).tolist()

    net, wanted = onnx.wrap("m.onnx"), pipeline.predict(table).tolist()
    assert net.predict(table)["output_label"].tolist() == wanted
    scored = ModuleTransformer(module=net).transform(spark.createDataFrame(table))
    assert [row.output.output_label for row in scored.collect()] == wanted


@pytest.mark.slow
def test_one_command_trains_a_head_from_class_folders(run, spark, tmp_path):  # noqa: F811
    for name, colour in COLOURS.items():
        Path("photos", name).mkdir(parents=True)
        for index in range(3):
            Path("photos", name, f"{index}.png").write_bytes(png(tuple(np.add(colour, 8 * index))))
    Path("photos/loose.png").write_bytes(png("red"))
    Path("photos/sky/notes.txt").write_text("no image")
    labelled = read_images(spark, str(tmp_path / "photos"), labels=True)
    assert {row.label for row in labelled.select("label").collect()} == {*COLOURS, None}
    common = "--input", tmp_path / "photos", "--handle-invalid", "skip"
    run("train", "--model", image_folder(tmp_path), *common, "--save", "m.safetensors")
    assert sparknorm.load("m.safetensors").class_names == tuple(COLOURS)
    run(
        "predict", "--model", "m.safetensors", *common, "--top-k", 3, "--output", tmp_path / "o.csv"
    )
    rows = rows_of("o.csv")
    assert list(rows[0]) == ["path", "label_1", "probability_1", "label_2", "probability_2"]
    assert len(rows) == 7
    assert all((row["label_1"] == "sky") == ("/sky/" in row["path"]) for row in rows)
