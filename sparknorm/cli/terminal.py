"""What the user sees. Markup is off, so names from users' files stay text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from sparknorm.optim.loop import ProgressCallback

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
    """A live bar on a terminal. A log file gets a line for each epoch instead."""
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
    last: dict[str, float] = {}

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("starting the workers", total=None)

        def show(record: Mapping[str, float]) -> None:
            if last and record["epoch"] != last["epoch"] and not console.is_terminal:
                say(epoch_line(last))
            last.clear()
            last.update(record)
            bar.update(
                task,
                description=epoch_line(record),
                completed=record["step"],
                total=record["total_steps"],
            )

        yield show
    if last:
        say(epoch_line(last))


def epoch_line(record: Mapping[str, float]) -> str:
    line = f"epoch {record['epoch']:.0f}  loss {record['loss']:.4f}"
    line += f"  {record['rows_per_second']:,.0f} rows/s"
    for key in ("validation_loss", "validation_accuracy"):
        line += f"  {key.replace('_', ' ')} {record[key]:.4f}" if key in record else ""
    return line
