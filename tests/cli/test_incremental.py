"""`predict --incremental` scores just the partitions whose output would change."""

import shutil

import pandas as pd
import pytest

import sparknorm
from sparknorm import nn
from sparknorm.ml import ModuleTransformer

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


def test_a_new_partition_gets_the_types_of_the_table(nightly, spark, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    put(source / "dt=1", [1])
    nightly()
    put(source / "dt=2", [2, None])
    assert "1 to score" in nightly()
    table = spark.read.parquet(str(out))
    assert dict(table.dtypes)["x"] == "bigint"
    assert sorted(row.x for row in table.collect()) == [1, 2]
    put(source / "dt=3", [2.5])
    assert "'x' holds double values that do not fit the bigint" in nightly(code=1)
    assert scores(out) == {"dt=1": [2], "dt=2": [4]}
    stage = ModuleTransformer(module=nn.ReLU(), inputCol="x", outputType="array<float>")
    for x, dt in (1, "a"), (2.0, "b"):
        df = spark.createDataFrame([(x, dt)], ["x", "dt"])
        stage.transformToParquet(df, tmp_path / "own", partitionBy="dt", replacePartitions=True)
    assert sorted(row.x for row in spark.read.parquet(str(tmp_path / "own")).collect()) == [1, 2]


def test_durations_are_scored_as_in_memory(run, tmp_path):
    waits = pd.to_timedelta([*range(-5, 54), None], "h")
    rows = pd.DataFrame({"wait": waits, "brief": waits.as_unit("ms"), "y": range(60)})
    (tmp_path / "in/dt=1").mkdir(parents=True)
    rows.to_parquet("in/dt=1/rows.parquet")
    # The second has learned bare counts, which is how Spark reads such a file.
    for table in rows, rows.assign(wait=[*waits[:-1].asi8, None]):
        model = sparknorm.fit(table, "y", max_epochs=1)
        model.save("m.safetensors")
        places = (
            "--model",
            "m.safetensors",
            "--input",
            tmp_path / "in",
            "--output",
            tmp_path / "out",
        )
        run("predict", *places, "--partition-by", "dt", "--incremental")
        found = pd.read_parquet("out").sort_values("y")
        assert found.prediction.tolist() == model.predict(table).prediction.tolist()


@pytest.mark.slow
def test_durations_train_as_in_memory(run, tmp_path):
    rows = pd.DataFrame({"wait": pd.to_timedelta([*range(59), None], "h"), "y": range(60)})
    rows.to_parquet("rows.parquet")
    flags = "--label", "y", "--epochs", "1", "--save", "m.safetensors"
    run("train", "--input", tmp_path / "rows.parquet", *flags)
    expected = sparknorm.fit(rows, "y", max_epochs=1)
    assert sparknorm.Model.load("m.safetensors").fingerprint() == expected.fingerprint()
