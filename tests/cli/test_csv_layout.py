import pytest

from sparknorm.cli.csv_layout import CsvLayout
from sparknorm.errors import DataError

NAMES = ["id", "a b", "c.d"]


def layout(text, separator=None, skip_lines=None):
    return CsvLayout.of(text.split("\n"), separator, skip_lines)


@pytest.mark.parametrize(
    ("text", "separator", "mark"),
    [
        ("id,a b,c.d\n007,1.5,2\n008,3,4", ",", "."),
        ("\ufeffid, a b , c.d\n007,1.5,2\n008,3,4", ",", "."),
        ("id;a b;c.d\n007;1,5;2,5\n008;3,5;4,5", ";", ","),
        ("id\ta b\tc.d\n007\t1,5\t2\n008\t3\t4", "\t", ","),
        ('id,a b,c.d\n007,"1,5",2\n008,3,4', ",", ","),
        ("sep=;\nid;a b;c.d\n007;1.5;2\n008;3;4", ";", "."),
        ("Sales, by region\n\nid|a b|c.d\n007|1.5|2\n008|3|4", "|", "."),
        ("Sales, by region\nid,a b,c.d\n007,1.5,2\n008,3,4", ",", "."),
        ("Report;;\n;;\nid;a b;c.d\n007;1,5;\n;;\n008;3;4", ";", ","),
        ("id;a b;c.d\n007;1,234;2\n008;3;4", ";", "."),  # then an error for that cell
    ],
)
def test_files_as_people_save_them(text, separator, mark):
    found = layout(text)
    assert (found.names, found.separator, found.decimal_mark(NAMES[1:])) == (NAMES, separator, mark)


def test_one_column_an_unnamed_index_and_numbered_columns():
    single = layout("value\n1,5\n2,5", separator=";")
    assert (single.names, single.decimal_mark(["value"])) == (["value"], ",")
    assert layout(",0,1\n0,5,7\n1,9,2").names == ["_c0", "0", "1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("1.5,2.5\n3,4", "header should name"),
        ("a,A\n1,2", "2 columns are named 'a'"),
        ("a\0,\0b", "UTF-16"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(DataError, match=message):
        layout(text)


def test_a_separator_at_the_end_of_each_line_is_no_column():
    assert CsvLayout.of(["a, b;c;", "1,5;2;", "2,5;3;"], None, None).names == ["a, b", "c"]
