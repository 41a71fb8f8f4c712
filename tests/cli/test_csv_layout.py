import pytest

from sparknorm.cli.csv.layout import CsvLayout
from sparknorm.cli.job import config
from sparknorm.errors import DataError

NAMES = ["id", "a b", "c.d"]


def layout(text, **keys):
    return CsvLayout.of(text.split("\n"), config.Input(**keys))


@pytest.mark.parametrize(
    ("text", "separator"),
    [
        ("id,a b,c.d\n007,1.5,2\n008,3,4", ","),
        ("\ufeffid, a b , c.d\n007,1.5,2\n008,3,4", ","),
        ("id;a b;c.d\n007;1,5;2,5\n008;3,5;4,5", ";"),
        ("id\ta b\tc.d\n007\t1,5\t2\n008\t3\t4", "\t"),
        ('id,a b,c.d\n007,"1,5",2\n008,3,4', ","),
        ("sep=;\nid;a b;c.d\n007;1.5;2\n008;3;4", ";"),
        ("Sales, by region\n\nid|a b|c.d\n007|1.5|2\n008|3|4", "|"),
        ("Sales, by region\nid,a b,c.d\n007,1.5,2\n008,3,4", ","),
        ("Report;;\n;;\nid;a b;c.d\n007;1,5;\n;;\n008;3;4", ";"),
        ("id;a b;c.d\n007;1,234;2\n008;3;4", ";"),
        ("id,a b,c.d\n007,x,y,\n008,z,w,", ","),
    ],
)
def test_files_as_people_save_them(text, separator):
    found = layout(text)
    assert (found.names, found.separator) == (NAMES, separator)


def test_one_column_an_unnamed_index_and_numbered_columns():
    single = layout("value\n1,5\n2,5", separator=";")
    assert single.names == ["value"]
    assert layout(",0,1\n0,5,7\n1,9,2").names == ["_c0", "0", "1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("1.5,2.5\n3,4", "header should name.*--header.*--no-header or --names"),
        ("a,A\n1,2", "2 columns are named 'a'; give --names"),
        ("a\0,\0b", "UTF-16"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(DataError, match=message):
        layout(text)


def test_a_separator_at_the_end_of_each_line_is_no_column():
    assert layout("a, b;c;\n1,5;2;\n2,5;3;").names == ["a, b", "c"]


@pytest.mark.parametrize(
    ("text", "keys", "names", "rows"),
    [
        ("v,2005,2010\na|b|c|d,1,2\na|b|c|e,3,4", {"header": True}, ["v", "2005", "2010"], 2),
        ("x,1\ny,2", {"header": False}, ["_c0", "_c1"], 2),
        ("1;2\n3;4", {"names": ["p", "q"]}, ["p", "q"], 2),
        ("a,A\n1,2", {"names": ["p", "q"], "header": True}, ["p", "q"], 1),
        ("a,b,\n1,2,", {"names": ["p", "q", "r"], "header": True}, ["p", "q", "r"], 1),
        ("m,kg\na,b\n1,2", {"skip_lines": 1}, ["a", "b"], 1),
        ("Title\n1,2\n3,4", {"skip_lines": 1, "header": False}, ["_c0", "_c1"], 2),
        (",,,a\nx,y,z,1\nx,y,z,2", {"skip_lines": 0}, ["_c0", "_c1", "_c2", "a"], 2),
        ("a:b,c\n1:2,5", {"separator": ":"}, ["a", "b,c"], 1),
        ("a,b\n1,x\0", {"encoding": "UTF-8"}, ["a", "b"], 1),
        ('a,b\n"x,1\ny,2', {"quote": "none"}, ["a", "b"], 2),
    ],
)
def test_each_guess_can_be_overruled(text, keys, names, rows):
    found = layout(text, **keys)
    assert (found.names, len(found.rows)) == (names, rows)


def test_a_cell_may_hold_a_whole_document():
    assert layout('id,text\n1,"' + "a, b " * 40_000 + '"').rows == [["1", "a, b " * 40_000]]


def test_the_wrong_number_of_names_is_refused():
    with pytest.raises(DataError, match="3 names for the 2 columns"):
        layout("1,2\n3,4", names=["p", "q", "r"])
