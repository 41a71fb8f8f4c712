"""The limits that keep a damaged or hostile ONNX or BigDL file from exhausting the machine."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from sparknorm.core.tree import MAX_DEPTH
from sparknorm.errors import FormatError, SparknormError
from sparknorm.files import PathLike, located
from sparknorm.formats.protobuf import field_at

MAX_FILE_BYTES = 2**31 - 1  # also protobuf's own limit
MAX_FIELDS = 1_000_000
MAX_LAYERS = 10_000
MAX_WINDOW = 4096
SPARE_VALUES = 1 << 22
VALUES_PER_BYTE = 4

# What NumPy, protobuf and Python itself raise when a file's numbers make no sense.
DAMAGE = (DecodeError, ValueError, TypeError, LookupError, ArithmeticError, struct.error)

M = TypeVar("M", bound=Message)


class FatalError(FormatError):
    """Ends the reading at once, where other problems are collected."""


class Budget:
    """How many values a reader may create: in proportion to the bytes that it has read."""

    def __init__(self) -> None:
        self._left = SPARE_VALUES

    def earn(self, size_in_bytes: int) -> None:
        self._left += VALUES_PER_BYTE * size_in_bytes

    def spend(self, values: int) -> None:
        self._left -= max(values, 0)
        if self._left < 0:
            raise FatalError(
                f"it asks for more than {VALUES_PER_BYTE} values for each of its bytes"
            )


@contextmanager
def reading(path: PathLike, kind: str) -> Iterator[None]:
    """Turn any error about the content into a FormatError that names the file."""
    try:
        yield
    except SparknormError as error:
        raise FormatError(f"{path}: {error}") from error
    except DAMAGE as error:
        raise FormatError(f"{path} is damaged, or is not {kind}: {error}") from error


def read_file(path: PathLike) -> bytes:
    file = located(path)
    if file.stat().st_size > MAX_FILE_BYTES:
        raise FatalError("the file is over the limit of 2 GiB")
    if not (file.is_file() or file.is_dir()):
        raise FormatError("this is not a regular file")
    return file.read_bytes()


def check_window(sizes: Iterable[int]) -> None:
    """Refuse a huge kernel, stride, dilation or padding, which is cheap to state but not to run."""
    if (largest := max(sizes, default=0)) > MAX_WINDOW:
        raise FormatError(f"a window size of {largest} is over the limit of {MAX_WINDOW}")


def listing(problems: Iterable[str], most: int = 50) -> str:
    lines = [f"\n  - {problem:.300}" for problem in problems]
    return "".join(lines[:most]) + (f"\n  and {len(lines) - most} more" if lines[most:] else "")


def refuse(problems: Mapping[str, Sequence[str]]) -> None:
    """Raise one error for all the problems, if there are any, each with where it was found."""
    if problems:
        lines = (
            f"{problem} (at {places[0]!r}{f' and {len(places) - 1} more' if places[1:] else ''})"
            for problem, places in problems.items()
        )
        raise FormatError(f"this cannot be imported:{listing(lines)}")


def parse(kind: type[M], content: bytes) -> M:
    """Parse a message, after counting its fields: an empty one is 2 bytes, but 200 once parsed."""
    pending: list[tuple[Descriptor, int, int, int]] = [(kind.DESCRIPTOR, 0, len(content), 0)]  # type: ignore[list-item]
    count = 0
    while pending:
        descriptor, position, end, depth = pending.pop()
        if depth > MAX_DEPTH:
            raise FatalError(f"its messages are nested more than {MAX_DEPTH} deep")
        while position < end:
            count += 1
            if count > MAX_FIELDS:
                raise FatalError(f"it has more than {MAX_FIELDS:,} protobuf fields")
            number, start, position = field_at(content, position)
            if position > end:
                raise DecodeError(f"the field at byte {start} is cut short")
            field = descriptor.fields_by_number.get(number) if number else None
            if field is not None and field.message_type is not None:
                pending.append((field.message_type, start, position, depth + 1))
    return kind.FromString(content)
