import re

import pytest
from google.protobuf import descriptor_pb2, text_format
from hypothesis import given, settings
from hypothesis import strategies as st

from sparknorm.errors import ConfigError, FormatError
from sparknorm.formats import caffe
from sparknorm.formats.caffe import prototxt
from tests.formats.caffe.support import DATA, public

NAMES = st.from_regex(r"[A-Za-z_][A-Za-z0-9_]{0,5}", fullmatch=True)
WORDS = st.from_regex(r"[-+A-Za-z0-9_.][A-Za-z0-9_.:/\\-]{0,6}", fullmatch=True).map(caffe.Word)
TREES = st.recursive(
    st.just({}),
    lambda inner: st.dictionaries(
        NAMES, st.lists(WORDS | st.text(max_size=6) | inner, min_size=1, max_size=3), max_size=3
    ),
    max_leaves=8,
)
PIECES = [*"{}<>[]:,;#\"'\\\n\t -.é", "a", "1e3", "layer", "\\x", "\\777", "\ufeff"]


def parsed(text):
    return prototxt.parse(text).plain()


def test_every_spelling():
    text = r"""
        a: 1, b { c: 'x' "y"; d: [1, -2.5e3f] e: [] }  # b { not this
        b: < c: "#\"\n\101\x42\303\251" > f: [{g: True}, {}]
        path: C:\Data\test.txt quoted: "C:\Data\sets"
    """
    assert parsed(text) == {
        "a": ["1"],
        "b": [{"c": ["xy"], "d": ["1", "-2.5e3f"]}, {"c": ['#"\nABé']}],
        "f": [{"g": ["True"]}, {}],
        "path": [r"C:\Data\test.txt"],
        "quoted": [r"C:\Data\sets"],
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: content.replace(b"\n", b" # note\r"),
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: "# 网络\n".encode("gbk") + content,
        lambda content: content.replace(b"{", b"\n{\n").replace(b'"', b"'"),
    ],
)
def test_files_as_they_are_saved(change, write):
    clean = DATA / "fmnist_bn_deploy.prototxt"
    assert caffe.read_prototxt(write(change(clean.read_bytes()))) == caffe.read_prototxt(clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nlayer {\n b: 2", "2:1: the file ends before the '}' of this layer"),
        ("a: 1\n  }", "2:3: expected a field name, got '}'"),
        ('a {\r\n  b: "x\r\n}', "2:6: this string is never closed"),
        ("a 1", "1:3: expected ':' or '{' after 'a', got '1'"),
        ("a { b: }", "1:8: expected a value for 'b'"),
        ("a: [1 2]", "1:7: expected ',' or ']'"),
        ("a { b: 1 >", "1:10: expected a field name or '}'"),
        ("eps: 0,001", "1:8: expected a field name, got '001'"),
    ],
)
def test_errors_give_file_line_and_column(text, message, write):
    path = write(text)
    with pytest.raises(FormatError, match=re.escape(f"{path}:{message}")):
        caffe.read_prototxt(path)


def test_binary_and_utf16_are_named(write):
    for path in (DATA / "fmnist_bn_iter0.caffemodel", write("a: 1".encode("utf-16"))):
        with pytest.raises(FormatError, match="binary, or text that is not UTF-8"):
            caffe.read_prototxt(path)


def test_limits(write):
    assert parsed("a{" * 32 + "}" * 32)
    with pytest.raises(FormatError, match="1:65: blocks are nested more than 32 deep"):
        parsed("a{" * 100_000)
    assert caffe.read_prototxt(write(" " * prototxt.MAX_CHARACTERS)) == {}
    with pytest.raises(FormatError, match="at most 4,194,304 characters"):
        caffe.read_prototxt(write(" " * (prototxt.MAX_CHARACTERS + 1)))


@given(TREES)
def test_what_is_written_reads_back(tree):
    text = prototxt.to_text(tree)
    assert parsed(text) == tree
    assert prototxt.to_text(parsed(text)) == text


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join) | st.text(max_size=20))
def test_any_text_parses_or_gives_a_place(text):
    outcome = None
    try:
        tree = parsed(text.replace("\0", ""))
    except FormatError as error:
        outcome = str(error)
    if outcome is None:
        assert parsed(prototxt.to_text(tree)) == tree
    else:
        line, column = map(int, re.match(r"<text>:(\d+):(\d+): ", outcome).groups())
        assert column <= len(text.split("\n")[line - 1]) + 1


@given(st.text(), st.lists(st.text(), min_size=1, max_size=3), st.booleans())
def test_strings_agree_with_protobuf(name, dependencies, one_line):
    message = descriptor_pb2.FileDescriptorProto(name=name, dependency=dependencies)
    text = text_format.MessageToString(message, as_utf8=False, as_one_line=one_line)
    assert parsed(text) == {"name": [name], "dependency": dependencies}
    assert text_format.Parse(prototxt.to_text(parsed(text)), type(message)()) == message


def test_writing_plain_values(tmp_path):
    path = tmp_path / "a.prototxt"
    caffe.write_prototxt(
        {"a": {"n": (1, 0.5), "on": True, "no": None, "e": caffe.Word("MAX")}}, path
    )
    expected = "a {\n  n: 1\n  n: 0.5\n  on: true\n  e: MAX\n}\n"
    assert path.read_text() == expected
    for bad in ({"a b": 1}, {"a": [[1]]}):
        with pytest.raises(ConfigError, match="prototxt"):
            caffe.write_prototxt(bad, path)
    assert path.read_text() == expected


def test_every_public_file_parses_and_round_trips(tmp_path):
    paths = sorted(public("").glob("*/*.prototxt"))
    assert len(paths) >= 39
    for path in paths:
        fields = caffe.read_prototxt(path)
        blocks = re.findall(r"^\s*layers?\s*\{", path.read_text(), re.MULTILINE)
        found = fields.get("layer", []) + fields.get("layers", [])
        assert len(found) * (2 if path.stem == "v0_lenet" else 1) == len(blocks), path
        caffe.write_prototxt(fields, tmp_path / "copy")
        assert caffe.read_prototxt(tmp_path / "copy") == fields
