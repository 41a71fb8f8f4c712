from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparknorm
from sparknorm import nn, optim
from sparknorm.cli.commands import scalers
from sparknorm.ml import Scaler
from tests.cli.test_public_tables import FOLDER

FIT = ("fit", "--columns", "sales,price", "--groups", "store")


@pytest.fixture
def run(run):
    """The shared session has another working folder than the test."""
    return lambda *words, **how: run(
        *(Path(word).absolute() if str(word).endswith(".csv") else word for word in words), **how
    )


@pytest.fixture
def frame(spark, run, rng):
    sales, price = rng.normal(10, 2, (2, 80))
    frame = pd.DataFrame({"store": ["007", "a b"] * 40, "sales": sales, "price": price})
    frame.loc[3, "price"] = np.nan
    parts = {"all": frame, "old": frame[:50], "new": frame[50:]}
    for name, rows in (parts | {"moved": frame.assign(price=price + 9)}).items():
        rows.to_csv(f"{name}.csv", index=False)
    return frame


def written(folder):
    return pd.concat(pd.read_csv(part, dtype={"store": str}) for part in Path(folder).glob("*.csv"))


def test_a_scaler_is_fitted_updated_and_watched(run, frame):
    run(*FIT, "--input", "old.csv", "--save", "m.safetensors")
    run("fit", "--input", "new.csv", "--update", "m.safetensors", "--batch-id", 1)
    by_store = frame.groupby("store")[["sales", "price"]]
    expected = by_store.transform(lambda values: (values - values.mean()) / values.std())
    assert_allclose(sparknorm.load("m.safetensors").predict(frame), expected, atol=1e-13)

    drift = ("drift", "--model", "m.safetensors", "--input", "moved.csv", "--threshold", 0.25)
    printed = run(*drift, code=3)
    assert printed.rindex("price") < printed.index("sales")
    assert "2 of 4 are past a limit" in printed
    assert Path("m.drift.png").read_bytes().startswith(b"\x89PNG")
    assert "too few" not in printed
    assert "not an earlier output" in run(*drift, "--plot", "m.safetensors", code=1)
    frame[:2].to_csv("moved.csv", index=False)
    assert "4 of 4 have too few values" in run(*drift)


def test_an_update_that_another_overtook_fails(run, frame, monkeypatch):
    run(*FIT, "--input", "old.csv", "--save", "m.safetensors")
    updated = scalers._updated

    def overtaken(*arguments):
        result = updated(*arguments)
        nn.ReLU().save("m.safetensors")
        return result

    monkeypatch.setattr(scalers, "_updated", overtaken)
    update = ("fit", "--input", "new.csv", "--update", "m.safetensors")
    assert "another job changed" in run(*update, code=1)
    assert sparknorm.load("m.safetensors") == nn.ReLU()


@pytest.mark.slow
def test_a_stream_refuses_the_output_of_another_that_came_as_far(run, frame, tmp_path):
    run(*FIT, "--input", "old.csv", "--save", "m.safetensors")
    (source := tmp_path / "in").mkdir()
    Path("new.csv").rename(source / "new.csv")

    def stream(state, output, code=0):
        places = "--input", source, "--stream", tmp_path / state, "--output", tmp_path / output
        return run("predict", "--model", "m.safetensors", "--once", *places, code=code)

    stream("state1", "out1")
    stream("state2", "out2")
    (tmp_path / "state2/commits/0").unlink()  # Spark would skip the batch that it now repeats.
    assert "choose a new folder" in stream("state2", "out1", code=1)


@pytest.mark.slow
def test_drift_from_the_job_file_of_a_fit_leaves_its_table_alone(run, frame):
    table = Path("out.csv").absolute()
    Path("job.toml").write_text(f"[output]\nmodel='m.safetensors'\npath='{table}'\noverwrite=true")
    run(*FIT, "job.toml", "--input", "all.csv")
    run("drift", "job.toml", "--input", "moved.csv")
    assert "sales_scaled" in written("out.csv")
    run("drift", "job.toml", "--input", "moved.csv", "--output", "report.csv")
    assert "psi" in written("report.csv")


@pytest.mark.slow
def test_a_small_group_still_counts_if_it_is_unseen_or_emptied(run, frame):
    run(*FIT, "--input", "all.csv", "--save", "m.safetensors")
    frame[:3].assign(store="new", price=np.nan).to_csv("few.csv", index=False)
    drift = ("drift", "--model", "m.safetensors", "--input", "few.csv")
    assert "1 of 2 are past a limit" in run(*drift, "--threshold", 0.25, code=3)
    assert "2 of 2 are past a limit" in run(*drift, "--max-unseen-share", 0, code=3)
    run(*drift)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["m.safetensors", "folder"])
def test_updates_count_once_and_scaling_is_undone(run, frame, model):
    model = Path(model).absolute()
    run(*FIT, "--input", "all.csv", "--save", "once.safetensors", "--method", "robust")
    run(*FIT, "--input", "old.csv", "--save", model, "--method", "robust")
    update = ("fit", "--input", "new.csv", "--update", model)
    run(*update, "--batch-id", 1)
    assert "already counted" in run(*update, "--batch-id", 1)
    other = ("fit", "--input", "old.csv", "--update", model, "--batch-id", 1)
    assert "has other rows" in run(*other, code=1)
    assert "also needs the column 'price'" in run(*update, "--columns", "sales", code=1)
    assert "fitted with robust" in run(*update, "--method", "minmax", code=1)
    assert sparknorm.load(model) == sparknorm.load("once.safetensors")

    run("predict", "--model", model, "--input", "all.csv", "--output", "scaled.csv")
    written("scaled.csv").drop(columns=["sales", "price"]).to_csv("only.csv", index=False)
    run("predict", "--model", model, "--input", "only.csv", "--output", "back.csv", "--inverse")
    assert_allclose(written("back.csv")[["sales", "price"]], frame[["sales", "price"]])
    run("drift", "--model", model, "--input", "all.csv", "--threshold", 0, "--output", "drift.csv")
    assert written("drift.csv").psi.tolist() == [0] * 4


@pytest.mark.slow
def test_a_trained_model_tells_of_unseen_categories(run, frame):
    net = nn.Sequential(nn.TableEncoder(), nn.Linear(None, 1))
    sized = optim.fit(
        net, frame, np.zeros((80, 1)), optimizer=optim.SGD(0.01), criterion=nn.MSE(), max_steps=1
    )
    sized.module.save("net.safetensors")
    frame.assign(store=["007", "new"] * 40).to_csv("other.csv", index=False)
    drift = ("drift", "--model", "net.safetensors", "--input", "other.csv")
    printed = run(*drift, "--max-unseen-share", 0.1, code=3)
    assert "50.0%" in printed
    assert "1 of 3 are past a limit" in printed


@pytest.mark.slow
def test_texan_houses_year_by_year(spark, run):
    if not (path := FOLDER / "txhousing.csv").exists():
        pytest.skip(f"needs {path}")
    frame, names = pd.read_csv(path), ["sales", "volume", "median", "listings"]
    frame[frame.year <= 2010].to_csv("early.csv", index=False)
    how = ("--columns", ",".join(names), "--groups", "city")
    run("fit", "--input", "early.csv", *how, "--save", "m.safetensors")
    run("drift", "--model", "m.safetensors", "--input", path, "--max-shift", 0.5, code=3)
    for year in range(2011, 2016):
        frame[frame.year == year].to_csv(f"{year}.csv", index=False)
        run("fit", "--input", f"{year}.csv", "--update", "m.safetensors")

    df = spark.read.csv(str(path), header=True, inferSchema=True)
    model = Scaler(inputCols=names, outputCols=names, groupCols=["city"]).fit(df)
    assert model.module == sparknorm.load("m.safetensors")
    expected = frame.groupby("city")[names].transform(lambda x: (x - x.mean()) / x.std())
    assert_allclose(model.transform(df).toPandas()[names], expected, atol=1e-12)
    assert_allclose(model.inverse(model.transform(df)).toPandas()[names], frame[names], atol=1e-6)
