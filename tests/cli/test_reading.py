"""Which rows a job's input gives. Each case is a Spark job, so a file holds several hazards."""

import datetime
import os
import re
import time

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sparknorm
from sparknorm import nn
from sparknorm.cli.csv.reading import CsvTyping
from sparknorm.cli.io.reading import read_table
from sparknorm.cli.job import config
from sparknorm.cli.job.failures import cause_of
from sparknorm.spark.internals import HadoopPath


@pytest.fixture
def put(tmp_path):
    def put(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return put


@pytest.fixture
def rows(spark):
    def rows(path, columns="a", **keys):
        source = config.Input(columns=columns.split(","), **keys)
        table = read_table(spark, source, str(path), to_learn_from=True)
        return sorted(map(tuple, table.df.collect()), key=repr)

    return rows


def refusal(read, *arguments, **keys):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        read(*arguments, **keys)
    return cause_of(caught.value)


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        pytest.param(
            'a\n"1,352  "\n"1,204,000.5"\n***\n?\n-999.0\n',
            {"thousands": ",", "missing": ["***", "?", -999]},
            [(1204000.5,), (1352,), (None,), (None,), (None,)],
            id="thousands and missing",
        ),
        pytest.param(
            "a;n\n1.352,5;x\n;\n2;\ufffd\n1354,5;Total\n",
            {"thousands": ".", "keep_totals": True, "keep_empty_rows": True, "encoding": "UTF-8"},
            [(1352.5, "x"), (1354.5, "Total"), (2, "\ufffd"), (None, None)],
            id="rows that only look wrong",
        ),
        pytest.param(
            '"x,1\n#y,2\n',
            {"names": ["n", "a"], "quote": "none"},
            [('"x', 1), ("#y", 2)],
            id="no header and no quotes",
        ),
        pytest.param(
            'a,n\r\n1,"two\nlines"\r\n2,5" tall\r\n3,"it\'s ""so"""',
            {},
            [(1, "two\nlines"), (2, '5" tall'), (3, 'it\'s "so"')],
            id="sound quotes",
        ),
    ],
)
def test_the_rows_of_a_csv_file(rows, put, text, keys, expected):
    assert rows(put("t.csv", text), **keys) == expected


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ('a,n\n1,"oops\n2,ok\n3,"fine"\n', {}, 't.csv: a quote is not closed.*1,"oops .*--quote'),
        ("a,n\r\n1,x\n2,\r\n", {}, "ends in another way .*1,x .*--no-multiline"),
        ('a,n\n"1,5",x\n', {"thousands": ","}, "holds: 1,5 .*--thousands or --decimal.*--missing"),
    ],
)
def test_a_row_that_would_be_misread_is_an_error(rows, put, text, keys, message):
    assert re.search(message, refusal(rows, put("t.csv", text), **keys))


def test_skip_does_not_hide_the_rows_behind_an_open_quote(spark, run, put, tmp_path):
    nn.MulConstant(1).save("m.safetensors")
    source = put("t.csv", 'n,a\nok,1\n"oops,2\nok,3\n')
    flags = "--columns", "a", "--handle-invalid", "skip", "--output", tmp_path / "out"
    printed = run("predict", "--model", "m.safetensors", "--input", source, *flags, code=1)
    assert "a quote is not closed" in printed


def test_a_header_of_numbers_goes_by_its_place_in_each_file(rows, put, tmp_path):
    put("in/1.csv", "A long title\n\n0,1,2\n5,5,5.5\n0,1,2\n")
    put("in/2.csv", "0,1,2\n0,1,2\n")
    assert rows(tmp_path / "in", "*") == [(0, 1, 2), (0, 1, 2), (5, 5, 5.5)]
    assert "could be names or data" in refusal(rows, tmp_path / "in/2.csv", "*")
    put("in/3.csv", "7,7,7\n")
    assert "3.csv lacks the header" in refusal(rows, tmp_path / "in", "*", header=True)


def test_partition_folders_are_columns_and_other_folders_are_not_left_out(rows, put, tmp_path):
    put("days/day=01/t.csv", "a\n1\n")
    put("days/day=mon/t.csv", "a\n2\n")
    assert rows(tmp_path / "days") == [(1, "01"), (2, "mon")]
    for name in ("top", "more/below"):
        (path := put(f"in/{name}.parquet", "")).unlink()
        pd.DataFrame({"a": [len(name)]}).to_parquet(path)
    assert "below.parquet would be left out; give --recursive" in refusal(rows, tmp_path / "in")
    assert rows(tmp_path / "in", recursive=True) == [(10,), (3,)]


def test_an_existing_path_is_taken_literally(rows, put, tmp_path):
    put("t1.csv", "a\n1\n")
    assert rows(put("t[1].csv", "a\n2\n")) == [(2,)]
    assert rows(tmp_path / "t[0-9].csv") == [(1,)]
    assert rows(put("{x} 10:15/100%25 at 10:15.csv", "a\n3\n")) == [(3,)]
    assert "among names with a colon" in refusal(rows, tmp_path / "*.csv")


def test_executors_read_what_the_driver_reads(rows, put, tmp_path, monkeypatch):
    put(
        "in/day=01/1.csv", '\ufeffA title\r\n\r\nn;a;b\r\nNA;1,5;x\r\n;;\r\n"p\nq";NA;\r\nn;a;b\r\n'
    )
    put("in/day=02/2.csv", "B;n;A;\n007;é;-inf;\n")
    expected = [
        ("NA", 1.5, "x", "01"),
        ("p\nq", None, None, "01"),
        ("é", -float("inf"), "007", "02"),
    ]
    assert rows(tmp_path / "in") == expected
    monkeypatch.setattr("sparknorm.cli.csv.reading._SMALL_CHARACTERS", 0)
    assert rows(tmp_path / "in") == expected


@pytest.mark.parametrize("place", [0, 1500])
def test_the_place_of_an_odd_row_does_not_matter(spark, put, place):
    lines = ["1;2;3;4;0;1"] * 1500
    lines.insert(place, "?;007;2,5;9007199254740993;1;NA")
    path = put("t.csv", "\n".join(["odd;code;comma;id;label;gap", *lines]))
    source, csv_typing = config.Input(columns=["*"]), CsvTyping("label", features=None)
    df = read_table(spark, source, str(path), csv_typing=csv_typing, to_learn_from=True).df
    assert set(map(repr, map(tuple, df.collect()))) == {
        "('1', '2', 3.0, '4', 0, 1.0)",
        "('?', '007', 2.5, '9007199254740993', 1, None)",
    }


def test_a_table_model_gets_its_categories_and_digits_as_written(spark, put):
    def read(text):
        source, csv_typing = config.Input(columns=["*"]), CsvTyping("label", ["land"], "numeral")
        table = read_table(spark, source, str(put("t.csv", text)), csv_typing=csv_typing)
        return list(map(tuple, table.df.collect()))

    assert read("land,x,label\nNA,1.10,NA\nDE,-,EU\n") == [("NA", "1.10", "NA"), ("DE", None, "EU")]
    assert "holds: 52,300.00 (give --thousands" in refusal(read, 'land,x,label\nDE,"52,300.00",a')


@pytest.mark.slow
def test_train_and_predict_keep_what_a_table_says(spark, run, put, tmp_path):
    lines = [
        f"{i % 50 or '?'},{['1.1', '1.10'][i % 2]},{['NA', 'EU'][i % 3 > 0]},${i}.50,{i % 2}"
        for i in range(200)
    ]
    path = put("t.csv", "\n".join(["age,version,region,pay,label", *lines]))
    flags = "--save", "m.safetensors", "--epochs", 1, "--output", tmp_path / "out.csv"
    run("train", "--input", path, *flags)
    codings = {c.column: c for c in sparknorm.load("m.safetensors")[0].codings}
    assert codings["age"].reading == codings["pay"].reading == "number"
    assert len(codings["version"].keys) == len(codings["region"].keys) == 2
    written = next((tmp_path / "out.csv").glob("*.csv")).read_text().splitlines()[1:]
    assert [",".join(line.split(",")[:5]) for line in written] == lines


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_files_must_have_the_same_columns(rows, tmp_path, ending):
    def save(name, **columns):
        getattr(pd.DataFrame(columns), f"to_{ending}")(tmp_path / f"{name}.{ending}", index=False)

    save("1", a=[1], b=["long enough to be read first"])
    save("2", b=["y"], a=[2.5])
    assert rows(tmp_path) == [(1, "long enough to be read first"), (2.5, "y")]
    save("3", a=[3])
    assert f"3.{ending} lacks the column 'b'" in refusal(rows, tmp_path)
    save("3", a=[3], b=["z"], c=["new"])
    assert "the column 'c'" in refusal(rows, tmp_path)
    assert [row[2] for row in rows(tmp_path, allow_missing_columns=True)] == [None, None, "new"]
    (tmp_path / f"_old.{ending}").mkdir()
    save(f"_old.{ending}/part", z=[0])
    assert len(rows(tmp_path, allow_missing_columns=True)) == 3
    save("_4", a=[4], b=["z"])
    for path in tmp_path, tmp_path / f"_4.{ending}":
        assert f"cannot read {tmp_path}/_4.{ending}" in re.sub("file:/*/", "/", refusal(rows, path))


@pytest.mark.oldest
@pytest.mark.parametrize("reach", ["local", "hadoop", "no JVM"])
def test_parquet_as_pandas_and_arrow_save_it(spark, rows, tmp_path, store, reach, monkeypatch):
    def save(day, **columns):
        (tmp_path / f"in/day={day}").mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"a": [day], **columns}), tmp_path / f"in/day={day}/t.parquet")

    def times(value, unit):
        types = {"local": pa.timestamp(unit), "zoned": pa.timestamp(unit, "Asia/Tokyo")}
        return {name: pa.array([value], kind) for name, kind in types.items()}

    if reach == "no JVM":
        monkeypatch.setattr(HadoopPath, "of", lambda *arguments: None)
    folder = f"{store if reach == 'hadoop' else tmp_path}/in"
    save(1, **times(-1, "ns"), note=[None])
    save(2, **times(1_700_000_000_000_001, "us"), note=["x"])
    df = read_table(spark, config.Input(columns=["a"]), folder).df
    assert sorted(df.selectExpr("day", "local", "unix_micros(zoned)", "note").collect()) == [
        (1, datetime.datetime(1969, 12, 31, 23, 59, 59, 999999), -1, None),
        (2, datetime.datetime(2023, 11, 14, 22, 13, 20, 1), 1_700_000_000_000_001, "x"),
    ]
    save(1, **times(0, "us"), note=[None])
    assert [row[3] for row in rows(folder)] == [None, "x"]
    save(3, **times(0, "us"), note=[1])
    assert "day=3/t.parquet holds the column 'note' as bigint" in refusal(rows, folder)
    save(3, **times(0, "us"), note=[datetime.time(1)])
    assert "cannot read the column 'note' of time64" in refusal(rows, folder)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_a_stream_checks_the_files_that_come_later(spark, tmp_path, ending):
    def save(name, **columns):
        getattr(pd.DataFrame(columns), f"to_{ending}")(folder / f"{name}.{ending}", index=False)

    (folder := tmp_path / "in").mkdir()
    save("1", a=[1.0], b=[2.0])
    df = read_table(spark, config.Input(columns=["a", "b"]), str(folder), stream=True).df
    writer = df.writeStream.option("checkpointLocation", str(tmp_path / "state"))
    query = writer.start(str(tmp_path / "out"))
    try:
        query.processAllAvailable()
        save("../2", b=[4.0], a=[3.0])
        (tmp_path / f"2.{ending}").rename(folder / f"2.{ending}")
        query.processAllAvailable()
        assert sorted(spark.read.parquet(str(tmp_path / "out")).collect()) == [(1, 2), (3, 4)]
        save("../3", a=[5.0])
        (tmp_path / f"3.{ending}").rename(folder / f"3.{ending}")
        assert f"3.{ending} lacks the column 'b'" in refusal(query.processAllAvailable)
    finally:
        query.stop()


@pytest.mark.slow
def test_a_stream_reads_what_a_batch_reads_and_goes_on(spark, run, put, tmp_path):
    nn.MulConstant(2).save("m.safetensors")
    source = tmp_path / "in [1]"

    def stream(*more, state="state", output=tmp_path / "out", code=0):
        flags = "--columns", "v", "--once", "--stream", tmp_path / state, "--output", output, *more
        return run("predict", "--model", "m.safetensors", "--input", source, *flags, code=code)

    put("in [1]/1.csv", "id,v\n01,1\n")
    stream()
    old = put("in [1]/later/at 10:15.csv", "id,v\n02,2\n")
    os.utime(old, (time.time() - 8 * 86400,) * 2)
    assert "would be left out; give --recursive" in stream(code=1)
    stream("--recursive")
    written = spark.read.parquet(str(tmp_path / "out")).collect()
    assert sorted(map(tuple, written)) == [("01", 1, [2]), ("02", 2, [4])]
    (tmp_path / "empty").mkdir()
    assert "choose a new folder" in stream("--recursive", state="empty", code=1)
    assert "rows would be missing" in stream("--recursive", output=tmp_path / "new", code=1)
    assert "would read what it writes" in stream("--recursive", output=source / "out", code=1)
