"""`predict --incremental` scores just the partitions whose output would change."""

import shutil

import pandas as pd
import pytest

from sparknorm import nn

pytestmark = pytest.mark.usefixtures("spark")

ODD = ["01", "1", "1.10", "__HIVE_DEFAULT_PARTITION__", "M%C3%BCnchen", "a b", "10%3A15", "9:30"]


@pytest.fixture
def nightly(run, tmp_path):
    nn.MulConstant(2).save("m.safetensors")
    places = "--input", tmp_path / "in", "--output", tmp_path / "out"
    flags = "--model", "m.safetensors", "--columns", "x", "--handle-invalid", "skip"
    return lambda *more, by="dt", code=0: run(
        "predict", *places, *flags, "--partition-by", by, "--incremental", *more, code=code
    )


def put(folder, x, ending="parquet"):
    folder.mkdir(parents=True, exist_ok=True)
    getattr(pd.DataFrame({"x": x}), f"to_{ending}")(folder / f"rows.{ending}", index=False)


def scores(table):
    return {
        folder.name: [y[0] for part in folder.glob("part-*") for y in pd.read_parquet(part).output]
        for folder in table.glob("*=*")
    }


def versions(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def test_only_new_and_changed_partitions_are_scored(nightly, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    for x, value in enumerate(ODD):
        put(source / f"dt={value}", [float(x)])
    nightly()
    expected = {f"dt={value}": [2 * x] for x, value in enumerate(ODD)}
    assert scores(out) == expected
    before, untouched = versions(out), versions(out / "dt=01")
    assert "0 to score, 8 up to date" in nightly(by="DT")
    assert versions(out) == before

    put(source / "dt=M%C3%BCnchen", [10.0])
    put(source / "dt=1.10", [float("nan")])
    put(source / "dt=new", [20.0])
    shutil.rmtree(source / "dt=a b")
    printed = nightly()
    assert "3 to score, 5 up to date" in printed
    assert "the input lacks them: 1" in printed
    assert scores(out) == expected | {"dt=M%C3%BCnchen": [20], "dt=1.10": [], "dt=new": [40]}
    assert versions(out / "dt=01") == untouched

    nn.MulConstant(3).save("m.safetensors")
    assert "8 to score" in nightly()
    assert scores(out)["dt=new"] == [60]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "m.safetensors", "out"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_other_settings_and_unknown_partitions(nightly, tmp_path, ending):
    source, out = tmp_path / "in", tmp_path / "out"
    for shop, day in ["a1", "b1", "a2"]:
        put(source / f"shop={shop}/dt={day}", [int(day) + 0.5], ending)
    assert "folders named x=" in nightly(by="x", code=1)
    nightly()
    put(source / "shop=c/dt=2", [7], ending)
    assert "1 to score" in nightly()
    assert {k: sorted(v) for k, v in scores(out).items()} == {"dt=1": [3, 3], "dt=2": [5, 14]}
    assert "2 to score" in nightly("--missing", "-999")
    assert "not partitioned by shop" in nightly(by="shop", code=1)
    (out / "dt=1/_made_from").unlink()
    assert "give --overwrite" in nightly(code=1)
    assert "2 to score" in nightly("--overwrite")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_model_may_read_the_partition_column(nightly, run, tmp_path, ending):
    source, out = tmp_path / "in", tmp_path / "out"
    put(source / "dt=01", [1.0, 3.0], ending)
    put(source / "dt=02", [10.0, 30.0], ending)
    nightly("--columns", "dt,x")
    assert scores(out) == {"dt=01": [2, 2], "dt=02": [4, 4]}
    scaler = "--groups", "dt", "--method", "minmax", "--save", "m.safetensors", "--overwrite"
    run("fit", "--input", source, "--columns", "x", *scaler)
    nightly()
    assert sorted(path.name for path in out.glob("dt=*")) == ["dt=01", "dt=02"]
    assert pd.read_parquet(out).x_scaled.tolist() == [0, 1, 0, 1]
