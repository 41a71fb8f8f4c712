"""Protobuf's text format, read without a schema so that every fork's spelling parses."""

import io
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from sparknorm.errors import ConfigError, FormatError
from sparknorm.files import PathLike, located, write_atomically
from sparknorm.formats.caffe.message import Entry, Message, SourceText, Word

MAX_CHARACTERS = 1 << 22
MAX_DEPTH = 32

_SPACE = re.compile(r"(?:\s+|#[^\n]*)*+")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Colons and backslashes are allowed for MyCaffe, which leaves Windows paths unquoted.
_WORD = re.compile(r"""[^\s{}<>\[\],;#"':][^\s{}<>\[\],;#"']*""")
_QUOTED = re.compile(r""""((?:[^"\\\n]|\\.)*+)"|'((?:[^'\\\n]|\\.)*+)'""")
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2}|[0-7]{1,2})|x([0-9A-Fa-f]{1,2})|(.))")
_ESCAPED = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_QUOTING = {code: f"\\{code:03o}" for code in range(32)} | {ord('"'): '\\"', ord("\\"): "\\\\"}
_CLOSERS = {"{": "}", "<": ">"}


def read_prototxt(path: PathLike) -> dict[str, list[Any]]:
    """Any prototxt as a dict from each field's name to the list of its values.

    A value is such a dict for a block, a `str` if it was quoted, and otherwise a `Word`.
    """
    return read(path).plain()


def write_prototxt(fields: Mapping[str, Any], path: PathLike) -> None:
    """Write what `read_prototxt` gives, atomically. Numbers, flags and lone values work too."""
    write_atomically(path, to_text(fields).encode())


def read(path: PathLike) -> Message:
    # Comments come in every legacy encoding, and Caffe never decodes them.
    with io.TextIOWrapper(located(path).open("rb"), "utf-8-sig", errors="replace") as file:
        return parse(file.read(MAX_CHARACTERS + 1), str(path))


def parse(text: str, name: str = "<text>") -> Message:
    if "\0" in text:
        raise FormatError(f"{name}: not a prototxt: it is binary, or text that is not UTF-8")
    if len(text) > MAX_CHARACTERS:
        raise FormatError(f"{name}: a prototxt may have at most {MAX_CHARACTERS:,} characters")
    root = Message(SourceText(text, name))
    _Parser(root.source).fields(root, "", 0)
    return root


class _Parser:
    def __init__(self, source: SourceText) -> None:
        self._source = source
        self._text = source.text
        self._at = 0
        self._move_to(0)

    def fields(self, message: Message, closer: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise message.error(f"blocks are nested more than {MAX_DEPTH} deep")
        while self._next() != closer:
            if not self._next():
                raise message.error(f"the file ends before the {closer!r} of this {message.name}")
            start = self._at
            if not (name := self._match(_NAME)):
                raise self._expected("a field name" + (f" or {closer!r}" if closer else ""))
            if not self._take(":") and self._next() not in ("{", "<", "["):
                raise self._expected(f"':' or '{{' after {name[0]!r:.40}")
            for value in self._values(name[0], start, depth):
                message.entries.setdefault(name[0], []).append(Entry(value, start))
            self._take(",", ";")
        self._take(closer)

    def _values(self, name: str, start: int, depth: int) -> list[str | Message]:
        if not self._take("["):
            return [self._value(name, start, depth)]
        values: list[str | Message] = []
        while not self._take("]"):
            if values and not self._take(","):
                raise self._expected("',' or ']'")
            values.append(self._value(name, start, depth))
        return values

    def _value(self, name: str, start: int, depth: int) -> str | Message:
        if closer := _CLOSERS.get(self._next()):
            self._move_to(self._at + 1)
            block = Message(self._source, name, start)
            self.fields(block, closer, depth + 1)
            return block
        parts = []
        while self._next() in ('"', "'"):
            if not (quoted := self._match(_QUOTED)):
                raise FormatError(f"{self._source.place(self._at)}: this string is never closed")
            parts.append(_ESCAPE.sub(_unescaped, quoted[0][1:-1].encode(errors="replace")))
        if parts:
            return b"".join(parts).decode(errors="replace")
        if not (word := self._match(_WORD)):
            raise self._expected(f"a value for {name!r:.40}")
        return Word(word[0])

    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _move_to(self, offset: int) -> None:
        space = _SPACE.match(self._text, offset)
        self._at = space.end() if space else offset

    def _take(self, *marks: str) -> bool:
        if found := self._next() in marks:
            self._move_to(self._at + 1)
        return found

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self._at):
            self._move_to(match.end())
        return match

    def _expected(self, wanted: str) -> FormatError:
        ahead = self._text[self._at : self._at + 20].split()
        got = repr(ahead[0]) if ahead else "the end of the file"
        return FormatError(f"{self._source.place(self._at)}: expected {wanted}, got {got}")


def _unescaped(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, letter = match.groups()
    if letter is None:
        return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])
    return bytes([_ESCAPED[letter[0]]]) if letter[0] in _ESCAPED else match[0]


def to_text(fields: Mapping[str, Any]) -> str:
    """The fields as prototxt. A list or tuple repeats its field, and None leaves it out."""
    return "".join(_lines(fields, 0))


def _lines(fields: Mapping[str, Any], depth: int) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise ConfigError(f"blocks are nested more than {MAX_DEPTH} deep")
    indent = "  " * depth
    for name, values in fields.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ConfigError(f"{name!r:.80} cannot be the name of a prototxt field")
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, Mapping):
                yield f"{indent}{name} {{\n"
                yield from _lines(value, depth + 1)
                yield f"{indent}}}\n"
            elif value is not None:
                yield f"{indent}{name}: {_scalar(name, value)}\n"


def _scalar(name: str, value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, Real) or (isinstance(value, Word) and _WORD.fullmatch(value)):
        return str(value)
    if isinstance(value, str):
        return f'"{value.translate(_QUOTING)}"'
    raise ConfigError(f"{name}: a prototxt cannot hold {value!r:.80}")
