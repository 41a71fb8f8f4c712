"""What the user sees. Markup is off, so names from users' files stay text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table

from sparknorm.optim.fitting.loop import ProgressCallback
from sparknorm.optim.fitting.reporting import epoch_line, progress_bar

console = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def _printable(text: object) -> str:
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", str(text))


def say(text: str) -> None:
    console.print(_printable(text), soft_wrap=True)


def complain(kind: str, text: object) -> None:
    _errors.print(
        _printable(f"{kind}: {text}"), style="red" if kind == "error" else "yellow", soft_wrap=True
    )


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_printable, row))
    console.print(table)


@contextmanager
def working(text: str) -> Iterator[None]:
    with console.status(_printable(text).replace("[", "\\[")):
        yield


@contextmanager
def training_progress() -> Iterator[ProgressCallback]:
    """A live bar on a terminal. In the end, a line for the last epoch."""
    last: dict[str, float] = {}
    with progress_bar(console) as draw:

        def show(record: Mapping[str, float]) -> None:
            last.clear()
            last.update(record)
            draw(record)

        yield show
    if last:
        say(epoch_line(last))
