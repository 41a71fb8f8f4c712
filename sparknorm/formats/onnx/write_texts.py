"""Trimming texts and reading their numbers, with the few string operators that ONNX has."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from sparknorm.formats.onnx.builder import Builder
from sparknorm.formats.onnx.terms import Term, side_by_side

# What Arrow trims besides the space, which is the only one that onnxruntime knows.
_BLANKS = [c for c in map(chr, range(0x3001)) if c.isspace() and c != " "]
_IS_UNTRIMMED = "(?s)[{0}].*|.*[{0}]".format("".join(_BLANKS))
# Unicode keeps these from ever being characters.
_END = "\uffff\ufffe"


def trimmed(out: Builder, inputs: Sequence[str]) -> dict[str, Term]:
    """These inputs without white space around their texts. They share one loop, which is long."""
    if not inputs:
        return {}
    out.require_opset(20)
    columns = side_by_side(*(Term(out, name, object).rows_of(1) for name in inputs))
    # A further text keeps the axis of pieces, should all others be empty.
    texts = _without_spaces(columns.along("Reshape", [-1]).node("Concat", ["x"], axis=0))
    table = _without_blanks(texts).rows(0, -1).rows_of(len(inputs))
    return {name: table.columns(place) for place, name in enumerate(inputs)}


def parsed(texts: Term, pattern: str, dtype: type[np.number], otherwise: str) -> Term:
    """The value of each text that matches. A cast of any other would stop the run."""
    kept = texts.replaced(texts.test("RegexFullMatch", pattern=pattern).test("Not"), otherwise)
    if dtype is np.int64:
        kept = _pieces(kept.node("Concat", ["x"], axis=0), ".").columns(0).rows(0, -1)
    return kept.cast(dtype)


def _without_spaces(texts: Term) -> Term:
    return texts.node("StringSplit", maxsplit=0).columns(0)


def _pieces(texts: Term, delimiter: str) -> Term:
    return texts.node("StringSplit", delimiter=delimiter, maxsplit=1)


def _any_untrimmed(texts: Term) -> Term:
    found = texts.test("RegexFullMatch", pattern=_IS_UNTRIMMED).cast(np.float32)
    return found.along("ReduceMax", [0], keepdims=0).cast(np.bool_)


def _without_blanks(texts: Term) -> Term:
    """A round takes each blank once from both ends. Usual batches need no round."""
    out, start = texts.out, len(texts.out.nodes)
    given = [out.fresh_name(role) for role in ("round", "goes_on", "texts")]
    shorter = Term(out, given[2], object)
    end, nothing = texts.constant([_END], object), texts.constant([""], object)
    first, second = texts.constant(0, np.int64), texts.constant(1, np.int64)
    for blank in _BLANKS:
        marked = shorter.node("StringConcat", end)
        # A blank after the mark gives every text a second piece, and goes when the mark does.
        pieces = _pieces(marked.node("StringConcat", [blank]), blank)
        head, rest = (pieces.node("Gather", place, axis=1) for place in (first, second))
        shorter = marked.replaced(head.test("Equal", nothing), rest)
        shorter = _pieces(shorter, blank + _END).node("Gather", first, axis=1)
        shorter = _pieces(shorter, _END).node("Gather", first, axis=1)
    shorter = _without_spaces(shorter)
    results = [_any_untrimmed(shorter).name, shorter.name]
    types = [(TensorProto.INT64, []), (TensorProto.BOOL, []), (TensorProto.STRING, [None])]
    body = helper.make_graph(
        out.nodes[start:],
        "trimming",
        [helper.make_tensor_value_info(x, *kind) for x, kind in zip(given, types, strict=True)],
        [helper.make_tensor_value_info(y, *k) for y, k in zip(results, types[1:], strict=True)],
    )
    del out.nodes[start:]
    return Term(
        out, out.node("Loop", "", _any_untrimmed(texts).name, texts.name, body=body), object
    )
