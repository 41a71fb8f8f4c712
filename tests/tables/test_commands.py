import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import sparknorm
from sparknorm import nn
from sparknorm.cli import main
from sparknorm.ml import NNClassifier, Scaler
from tests.tables.support import mixed


@pytest.fixture
def run(spark, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line):
        with pytest.raises(SystemExit) as ended:
            # The JVM has a working folder of its own.
            main(
                [
                    str(tmp_path / word) if word.endswith((".csv", ".parquet")) else word
                    for word in line.split()
                ]
            )
        shown = capsys.readouterr()
        return ended.value.code, shown.out, shown.err

    return command


def written(name, rows, seed):
    frame = mixed(rows, seed)[["size", "town", "day", "note", "is_new", "label"]]
    frame.assign(id=range(rows)).to_csv(name, index=False)
    return pd.read_csv(name, float_precision="round_trip")


def test_a_raw_csv_file_is_trained_on_evaluated_and_scored(run, spark, tmp_path):
    written("old.csv", 400, 0)
    new = written("new.csv", 60, 1)
    code, out, err = run("train --input old.csv --save m.safetensors --threshold 0.4")
    assert code == 0, err
    assert "Task: classification" in out
    assert "'id' (looks like an id)" in err
    chances = nn.CrossEntropy().probabilities(sparknorm.load("m.safetensors").predict(new))[:, 1]
    is_yes, said_yes = new.label == "yes", chances > 0.4

    more = "--html report.html --false-negative-cost 5"
    code, out, err = run("evaluate --model m.safetensors --input new.csv --json " + more)
    assert code == 0, err
    found = json.loads(out)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(is_yes, chances), abs=1e-3)
    assert found["f1"] == pytest.approx(metrics.f1_score(is_yes, said_yes))
    assert found["confusion"] == metrics.confusion_matrix(is_yes, said_yes).tolist()
    report = sparknorm.Model.load("m.safetensors").evaluate(new)
    assert found["best_threshold"] == report.best_threshold(false_negative_cost=5)
    page = (tmp_path / "report.html").read_text()
    assert f"<dd>{found['auc']:.4f}</dd>" in page
    assert "<td>town</td>" in page
    assert (tmp_path / "m.evaluation.png").read_bytes().startswith(b"\x89PNG")

    assert run("predict --model m.safetensors --input new.csv --output out.csv")[0] == 0
    scored = pd.concat(map(pd.read_csv, (tmp_path / "out.csv").glob("*.csv"))).sort_values("id")
    assert (scored.predictedLabel == "yes").tolist() == said_yes.tolist()
    assert "TableEncoder" in run("inspect m.safetensors")[1]


def test_train_gives_the_model_of_a_fit_without_spark(run, rng, tmp_path):
    x = rng.normal(size=60).round(3)
    frame = pd.DataFrame({"x": x, "y": 1 + (x > 0)}, index=rng.integers(5, size=60))
    frame.to_parquet("t.parquet")
    frame.to_csv("t.csv")
    expected = sparknorm.fit(pd.read_parquet("t.parquet"), label="y", max_epochs=2)
    for name in ("t.parquet", "t.csv"):
        flags = f"--input {name} --test {name} --output out_{name} --label y --epochs 2"
        code, _, err = run(f"train {flags} --save m.safetensors --overwrite")
        assert code == 0, err
        model = sparknorm.Model.load("m.safetensors")
        assert model.fingerprint() == expected.fingerprint()
        assert model.task.binary_classes == (1, 2)
    scored = pd.read_parquet("out_t.parquet")
    assert scored.prediction.tolist() == expected.predict(frame).prediction.tolist()
    assert run("predict --model m.safetensors --input t.csv --output out.csv")[0] == 0
    (part,) = (tmp_path / "out.csv").glob("*.csv")
    assert_allclose(pd.read_csv(part).probability_2, [p["values"][2] for p in scored.probability])


@pytest.mark.slow
def test_a_saved_stage_keeps_its_threshold(run, spark, tmp_path):
    old, new = written("old.csv", 200, 0), written("new.csv", 60, 1)
    rows = spark.createDataFrame(old[["size", "label"]].dropna())
    model = NNClassifier(maxEpochs=2).fit(rows)
    by_default = model.predict(new)
    model.setThreshold(float(np.quantile(np.stack(by_default.probability)[:, 1], 0.9)))
    expected = model.predict(new).predictedLabel
    assert (expected != by_default.predictedLabel).any()
    model.save(str(tmp_path / "stage"))

    assert run("predict --model stage --input new.csv --output out.csv")[0] == 0
    scored = pd.concat(map(pd.read_csv, (tmp_path / "out.csv").glob("*.csv"))).sort_values("id")
    assert scored.predictedLabel.tolist() == expected.tolist()
    found = json.loads(run("evaluate --model stage --input new.csv --json")[1])
    assert found["confusion"] == metrics.confusion_matrix(new.label, expected).tolist()


@pytest.mark.slow
def test_a_number_as_the_label_makes_a_regression(run):
    written("old.csv", 400, 0)
    new = written("new.csv", 60, 1).dropna(subset="size")
    train = "train --input old.csv --label size --treat note=drop --handle-invalid skip --save "
    assert "needs .safetensors" in run(train + "m.onnx")[2]
    assert "Task: regression" in run(train + "m.safetensors")[1]
    net = sparknorm.load("m.safetensors")
    assert "note" not in net[0].columns
    out = run("evaluate --model m.safetensors --input new.csv")[1]
    assert f"R²: {metrics.r2_score(new['size'], net.predict(new)[:, 0]):.4f}" in out
    assert f"MAE: {metrics.mean_absolute_error(new['size'], net.predict(new)[:, 0]):.6g}" in out


def test_evaluate_says_that_a_scaler_predicts_nothing(run, spark):
    scaler = Scaler(inputCol="id", outputCol="z").fit(spark.range(3))
    scaler.module.save("s.safetensors")
    code, _, err = run("evaluate --model s.safetensors --input new.csv")
    assert code == 1
    assert "is a scaler and predicts nothing" in err
