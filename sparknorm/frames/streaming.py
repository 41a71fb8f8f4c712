"""Scoring a stream of Arrow columns, with each row at its own length.

No task sees the rows of another, so only the net or an input shape can say which length is right.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from sparknorm.errors import DataError, ShapeError
from sparknorm.frames.reader import ColumnSpec, Tile, wrong_length
from sparknorm.frames.scorer import Scorer
from sparknorm.frames.typed_readers import reader_for


def scored_tiles(
    scorer: Scorer, columns: Iterable[pa.Array], *, from_pandas: bool = False
) -> Iterator[list[pa.Array]]:
    """The outputs for all the columns, a tile at a time. A tile has rows of only one column."""
    spec, accepted_length = scorer.spec, None
    for column in columns if spec.fetch is None else spec.fetch(columns):
        for tile in chain.from_iterable(map(scorer.pieces, _tiles(spec, column, from_pandas))):
            length = _row_length(tile)
            try:
                outputs = scorer.encoded(tile)
            except ShapeError:
                if length and accepted_length and length != accepted_length:
                    raise wrong_length(spec, length, accepted_length) from None
                raise
            accepted_length = length or accepted_length
            yield outputs


def _row_length(tile: Tile) -> int | None:
    """The length of the tile's rows, if it has any and they are flat arrays."""
    is_flat = isinstance(tile.x, np.ndarray) and tile.x.ndim == 2
    return tile.x.shape[1] if is_flat and len(tile.x) else None


def _tiles(spec: ColumnSpec, column: pa.Array, from_pandas: bool) -> Iterator[Tile]:
    """A reader holds its rows to one shape, so what it refuses is halved and read again.

    An error that a row has on its own is raised.
    """
    start = 0
    try:
        for tile in reader_for(spec, from_pandas=from_pandas).tiles(column):
            yield tile
            start += len(tile.valid)
    except DataError:
        if len(column) == 1:
            raise
    if start < len(column):
        middle = (start + len(column) + 1) // 2
        yield from _tiles(spec, column[start:middle], from_pandas)
        yield from _tiles(spec, column[middle:], from_pandas)
