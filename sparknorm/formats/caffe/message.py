"""A parsed prototxt block, with typed access that remembers which fields nobody asked for."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from sparknorm.core.checks import ExpectedError, suggestion
from sparknorm.errors import FormatError

T = TypeVar("T")
D = TypeVar("D")

_MAX_LISTED = 50
_INTEGER = re.compile(r"[-+]?[0-9]{1,20}")
_NUMBER = re.compile(r"([-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)[fF]?")
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Word(str):
    """A value without quotes: a number, a flag, or an enum's name such as MAX."""

    __slots__ = ()


class SourceText:
    """A text, and the name that errors give it."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def place(self, offset: int) -> str:
        line = bisect_right(self._line_starts, offset)
        return f"{self.name}:{line}:{offset - self._line_starts[line - 1] + 1}"


class Entry(NamedTuple):
    value: str | Message
    offset: int


def integer(text: str) -> int:
    if not _INTEGER.fullmatch(text) or not -(2**31) <= int(text) < 2**31:
        raise ExpectedError("an integer within 32 bits")
    return int(text)


def long(text: str) -> int:
    if not _INTEGER.fullmatch(text):
        raise ExpectedError("an integer")
    return int(text)


def positive(text: str) -> int:
    if integer(text) < 1:
        raise ExpectedError("at least 1")
    return int(text)


def number(text: str) -> float:
    match = _NUMBER.fullmatch(text)
    if not match or math.isinf(float(match[1])):
        raise ExpectedError("a finite number")
    return float(match[1])


def flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ExpectedError("true or false")
    return _FLAGS[text.lower()]


def enum(*names: str, first: int = 0) -> Callable[[str], str]:
    """Reads one of `names`, or its number counted from `first`."""
    known = {key: name for i, name in enumerate(names, first) for key in (name, str(i))}

    def read(text: str) -> str:
        if text.upper() not in known:
            raise ExpectedError("one of " + ", ".join(names))
        return known[text.upper()]

    return read


class Message:
    """The fields between two braces, or those of a whole file."""

    def __init__(self, source: SourceText, name: str = "the file", offset: int = 0) -> None:
        self.source = source
        self.name = name
        self.offset = offset
        self.entries: dict[str, list[Entry]] = {}
        self._asked: set[str] = set()
        self._ignored: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def place(self, name: str = "") -> str:
        """file:line:column of a field, or of the block where it lacks that field."""
        return self.source.place(self.entries[name][0].offset if name in self else self.offset)

    def error(self, problem: str, name: str = "") -> FormatError:
        return FormatError(f"{self.place(name)}: {problem}")

    def all(self, name: str, kind: Callable[[str], T]) -> list[T]:
        values = []
        for value, offset in self._ask(name):
            if isinstance(value, Message):
                raise self._error_at(offset, f"{name} must be a value, not a block")
            try:
                values.append(kind(value))
            except ExpectedError as wanted:
                problem = f"{name} must be {wanted}, got {value!r:.80}"
                raise self._error_at(offset, problem) from None
        return values

    def get(self, name: str, kind: Callable[[str], T], default: D) -> T | D:
        self._check_single(name)
        return next(iter(self.all(name, kind)), default)

    def require(self, name: str, kind: Callable[[str], T]) -> T:
        if (value := self.get(name, kind, None)) is None:
            raise self.missing(name)
        return value

    def missing(self, name: str) -> FormatError:
        """The error for a field that is needed, pointing at its misspelling if there is one."""
        for other in self.entries.keys() - self._asked:
            if (hint := suggestion(other[:80], [name])).endswith("?"):
                return self.error(f"{self.name} lacks {name} but has {other!r}; {hint}", other)
        return self.error(f"{self.name} lacks {name}")

    def children(self, name: str) -> list[Message]:
        blocks = []
        for value, offset in self._ask(name):
            if not isinstance(value, Message):
                raise self._error_at(offset, f"{name} must be a block in braces")
            blocks.append(value)
        return blocks

    def child(self, name: str) -> Message:
        """The block of that name, or an empty one."""
        self._check_single(name)
        return next(iter(self.children(name)), None) or Message(self.source, name, self.offset)

    def ignore(self, *names: str) -> None:
        """Accept fields that cannot change a result, whatever they hold."""
        self._ignored.update(names)

    def unread(self) -> Iterator[tuple[Message, str]]:
        """The fields, at any depth, that were neither asked for nor ignored."""
        for name, entries in self.entries.items():
            if name in self._ignored:
                continue
            if name not in self._asked:
                yield self, name
                continue
            for value, _ in entries:
                if isinstance(value, Message):
                    yield from value.unread()

    def complaint(self, name: str) -> str:
        """The error message for an unread field."""
        hint = suggestion(name[:80], sorted(self._asked | self._ignored))
        problem = f"{self.place(name)}: unknown or unsupported field {name!r:.80} in {self.name}"
        return f"{problem}; {hint}" if hint.endswith("?") else problem

    def plain(self) -> dict[str, list[Any]]:
        return {
            name: [value.plain() if isinstance(value, Message) else value for value, _ in entries]
            for name, entries in self.entries.items()
        }

    def _ask(self, name: str) -> list[Entry]:
        self._asked.add(name)
        return self.entries.get(name, [])

    def _check_single(self, name: str) -> None:
        if len(self.entries.get(name, [])) > 1:
            raise self._error_at(self.entries[name][1].offset, f"{name} is given more than once")

    def _error_at(self, offset: int, problem: str) -> FormatError:
        return FormatError(f"{self.source.place(offset)}: {problem}")


def refuse_unread(messages: Iterable[Message]) -> None:
    """Raise one error for all the fields that would otherwise be dropped."""
    unread = [found for message in messages for found in message.unread()]
    if unread:
        lines = [owner.complaint(name) for owner, name in unread[:_MAX_LISTED]]
        more = [f"and {len(unread) - len(lines)} more"] if unread[_MAX_LISTED:] else []
        raise FormatError("\n".join(lines + more))


def listing(heading: str, lines: Sequence[str]) -> FormatError:
    return FormatError("\n  ".join([heading, *lines]))
