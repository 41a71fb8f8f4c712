"""Which rows a job's input gives. Each case is a Spark job, so a file holds several hazards."""

import os
import re
import time

import pandas as pd
import pytest

from sparknorm import nn
from sparknorm.cli.io.reading import read_table
from sparknorm.cli.job import config
from sparknorm.cli.job.failures import cause_of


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


def test_a_header_of_numbers_goes_by_its_place_in_each_file(rows, put, tmp_path, capsys):
    put("in/1.csv", "A long title\n\n0,1,2\n5,5,5\n0,1,2\n")
    put("in/2.csv", "0,1,2\n0,1,2\n")
    assert rows(tmp_path / "in", "*") == [(0, 1, 2), (0, 1, 2), (5, 5, 5)]
    assert "--no-header if it is data" in capsys.readouterr().err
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
