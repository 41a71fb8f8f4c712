"""Dropping the first rows of each CSV file by their place, which Spark SQL cannot see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from sparknorm.errors import DataError
from sparknorm.spark.platform.shipping import ship


def squeezed(row: Sequence[str | None]) -> str:
    """What two spellings of one header have in common."""
    cells = ("".join((cell or "").lower().replace("\ufeff", "").split()) for cell in row)
    return "\x01".join(cells).rstrip("\x01")


@dataclass
class _Preamble:
    """The title rows and the header with which each file begins."""

    titles: list[list[str]]
    header: list[str] | None
    width: int

    def drop(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The rows of a file reach one task in their order, but a task may read several files."""
        length = len(self.titles) + (self.header is not None)
        piece, left = "", 0
        for batch in batches:
            pieces = batch.column("piece").dictionary_encode()
            starts = np.flatnonzero(np.diff(pieces.indices.to_numpy(), prepend=-1)).tolist()
            for start, end in pairwise([*starts, len(batch)]):
                if (name := pieces[start].as_py()) != piece:
                    self._check_passed(left, piece)
                    piece, left = name, length if name.startswith("0 ") else 0
                first = start
                while left and first < end:
                    left = self._rows_left_after(batch.slice(first, 1), left, piece)
                    first += 1
                yield batch.slice(first, end - first)
        self._check_passed(left, piece)

    def _rows_left_after(self, row: Any, left: int, piece: str) -> int:
        """How many rows of the preamble may follow this one. A file may have fewer titles."""
        cells = squeezed([column[0].as_py() for column in row.columns[: self.width]])
        if not cells and not (row.column("raw")[0].as_py() or ",").strip(" \r\n\ufeff"):
            return left  # Blank lines do not count.
        if self.header is not None and cells == squeezed(self.header):
            return left - 1 if cells in map(squeezed, self.titles) else 0
        if left == 1:
            self._check_passed(left, piece)
        return left - 1

    def _check_passed(self, left: int, piece: str) -> None:
        """Refuses a file in which the header has not come, as its first rows may have been data."""
        if left and self.header is not None:
            raise DataError(
                f"{piece.removeprefix('0 ')} lacks the header {self.header!r:.80} in its first "
                "rows; all files must begin alike, or give --no-header or --skip-lines"
            )


def without_preamble(
    cells: DataFrame, titles: list[list[str]], header: list[str] | None, width: int
) -> DataFrame:
    """`cells` without the titles and the header of each file.

    It begins with `width` columns of text, and has two more: `raw` is the text of the row, and
    `piece` is the offset at which the task began to read the file, a space and the file's name.
    """
    receive = ship(_Preamble(titles, header, width))
    return cells.mapInArrow(lambda batches: receive().drop(batches), cells.schema)
