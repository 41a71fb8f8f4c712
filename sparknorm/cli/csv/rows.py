"""From the text cells that Spark splits a CSV file into, to checked and typed Arrow columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import Literal, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.cli.csv.layout import CsvLayout, named, split, trimmed
from sparknorm.cli.csv.numbers import NUMBER, Notation
from sparknorm.cli.job.sources import check_columns
from sparknorm.errors import DataError

# A "numeral" is a number that stays text, so that it keeps its digits.
Kind = Literal["number", "whole", "numeral", "text", "label", "flag"]

_TOTAL = "(?i)(^|[^a-z])(total|sum|gesamt)"
_TRUE, _FALSE = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0", ""]


@dataclass(frozen=True)
class Parser:
    """Reads batches that hold the cells, and then the columns `raw`, `file` and `start`.

    Those are the text of the row, its file, and the offset from which the task read that file.
    The columns of partition folders come last. A column without a kind is left as it is.
    """

    layout: CsvLayout
    notation: Notation
    partitions: Sequence[str] = ()
    kinds: Mapping[str, Kind] = field(default_factory=dict)
    refuses_totals: bool = False

    def survey(self, batches: Iterable[pa.RecordBatch], names: Sequence[str]) -> list[Counter[str]]:
        """The forms of the cells in these columns."""
        counts = [Counter[str]() for _ in names]
        for _, columns in self._texts(batches):
            for count, name in zip(counts, names, strict=True):
                count.update(self.notation.forms(columns[name]))
        return counts

    def parse(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The table's columns, under their places as names."""
        numeric = [name for name, kind in self.kinds.items() if kind in ("number", "numeral")][:8]
        totals, sums = 0, np.zeros((len(numeric), 2))
        for file, texts in self._texts(batches):
            try:
                columns = [self._typed(name, cells) for name, cells in texts.items()]
            except DataError as error:
                raise DataError(f"{file}: {error}") from None
            if self.refuses_totals and totals < 2:
                captions = (_matches(cells, _TOTAL) for cells in list(texts.values())[:2])
                is_total = np.any(list(captions), axis=0)
                totals += is_total.sum()
                for pair, name in zip(sums, numeric, strict=True):
                    values = self.notation.read(name, texts[name], strict=False)[0].fill_null(0)
                    pair += np.bincount(is_total, np.nan_to_num(values.to_numpy()), 2)
            yield pa.record_batch(columns, names=list(map(str, range(len(columns)))))
        # A sheet saves what it shows, so the sums may be rounded.
        if totals == 1 and sums.any() and np.allclose(sums[:, 0], sums[:, 1], rtol=1e-3, atol=0):
            raise DataError(
                f"{file} has a row of totals, which would count as data; remove it, "
                "or give --keep-totals if it is data"
            )

    def _typed(self, name: str, cells: pa.Array) -> pa.Array:
        match kind := self.kinds.get(name):
            case "number" | "whole":
                values = self.notation.read(name, cells, strict=True)[0]
                return values.cast(pa.int64()) if kind == "whole" else values
            case "numeral":
                return self.notation.read(name, cells, strict=False)[1]
            case "text":
                return self.notation.blanked(cells)
            case "label":
                return self.notation.blanked(pc.utf8_trim_whitespace(cells))
            case "flag":
                texts = pc.utf8_lower(pc.utf8_trim_whitespace(cells.fill_null("")))
                if odd := set(texts.unique().to_pylist()) - {*_TRUE, *_FALSE}:
                    raise DataError(f"column {name!r} must be true or false, but holds: {min(odd)}")
                return pc.is_in(texts, pa.array(_TRUE))
        return cells

    def _texts(
        self, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[tuple[str, dict[str, pa.Array]]]:
        """The rows of data, as columns by name, and their file."""
        layout, source = self.layout, self.notation.source
        marks = "".join(rf"\x{{{ord(mark):x}}}" for mark in layout.separator + layout.quote)
        for (file, start), group in groupby(_by_file(batches), key=lambda pair: pair[0]):
            parts = (self._checked(part) for _, part in group)
            places: list[int | None] = list(range(len(layout.names)))
            header = None
            if start == 0:
                head = next(parts)
                while len(head) <= layout.titles and (more := next(parts, None)) is not None:
                    head = pa.concat_tables([head, more])
                skipped = layout.titles
                if layout.header and len(head):
                    at, places = self._find_header(head, file)
                    skipped, header = at + 1, head["raw"][at].as_py()
                parts = chain([head.slice(skipped)], parts)  # type: ignore[assignment]
            for part in parts:
                if header and not all(re.match(NUMBER, name) for name in layout.header or ()):
                    # Files that were joined repeat their header.
                    part = part.filter(pc.not_equal(part["raw"], header).fill_null(True))
                if not source.keep_empty_rows:
                    part = part.filter(~_matches(_lines(part), rf"^[\s\p{{Zs}}{marks}]*$"))
                if not len(part):
                    continue
                end = part.schema.get_field_index("raw")
                for spare in set(range(end)) - set(places):
                    cause = "a row has more cells than the header"
                    remedy = "check its quotes and line ends, --separator and --names"
                    for row in np.flatnonzero(_matches(part[spare], r"\S"))[:1]:
                        _refuse(part, row, cause, remedy)
                nulls = pa.nulls(len(part), pa.string())
                found = [*places, *range(end + 3, part.num_columns)]
                columns = [nulls if i is None else part[i].combine_chunks() for i in found]
                yield file, dict(zip([*layout.names, *self.partitions], columns, strict=True))

    def _find_header(self, head: pa.Table, file: str) -> tuple[int, list[int | None]]:
        """The row of this file's header, and the place of each of the table's columns in it."""
        cells = head.columns[: head.schema.get_field_index("raw")]
        first = zip(
            *(column[: self.layout.titles + 1].to_pylist() for column in cells), strict=True
        )
        rows = [[name.lower() for name in named(trimmed(row))] for row in first]
        names = named(trimmed(self.layout.header or ()))
        wanted = [name.lower() for name in names]
        at = max(range(len(rows)), key=lambda i: len(set(wanted) & set(rows[i])))
        own, source = rows[at], self.notation.source
        if own == wanted:
            return at, list(range(len(self.layout.names)))
        if not set(wanted) & set(own) or len(set(own)) < len(own):
            raise DataError(
                f"{file} lacks the header {names!r:.80} in its first rows; all files must begin "
                "alike, or give --no-header or --skip-lines"
            )
        check_columns(file, own, names, source)
        if not source.multiline:  # Tasks that read the rest of this file do not see its header.
            raise DataError(f"{file} has another header than {names!r:.80}; drop --no-multiline")
        wanted = [name.lower() for name in named(self.layout.header or ())]
        return at, [own.index(name) if name in own else None for name in wanted]

    def _checked(self, part: pa.Table) -> pa.Table:
        """The rows that are not blank. Spark reads on past a stray quote or line end."""
        lines, quote = _lines(part), self.layout.quote
        undecoded = np.flatnonzero(_matches(lines, "\ufffd"))
        if len(undecoded) and self.notation.source.encoding is None:
            remedy = "give --encoding, such as windows-1252, or UTF-8 to take it as shown"
            _refuse(part, undecoded[0], "this row seems to be in another encoding", remedy)
        raw = pc.utf8_trim(part["raw"].fill_null(""), "\r\n\ufeff")
        quotes = pc.count_substring(raw, quote).to_numpy() if quote else 0
        for row in np.flatnonzero(_matches(raw, "[\r\n]") | (quotes % 2 == 1)).tolist():
            text = io.StringIO(raw[row].as_py(), newline="")
            try:
                rows = split(text, self.layout.separator, quote, strict=True)
            except csv.Error:
                remedy = "close it, or give --quote none if quotes are plain text, or --multiline"
                _refuse(part, row, "a quote is not closed in this line", remedy)
            if len(rows) > 1:
                cause = "this line ends in another way than the first"
                _refuse(part, row, cause, "give --no-multiline")
        return part.filter(~_matches(lines, "^[ \r\n\ufeff]*$"))


def _by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[tuple[str, int], pa.Table]]:
    """The rows of a file reach one task in their order, but a task may read several files."""
    for batch in batches:
        files, starts = batch["file"], batch["start"].to_numpy()
        codes = files.dictionary_encode().indices.to_numpy()
        edges = np.flatnonzero(np.diff(codes, prepend=-1) | np.diff(starts, prepend=-1))
        for first, end in pairwise([*edges.tolist(), len(batch)]):
            yield (files[first].as_py(), starts[first]), pa.Table.from_batches([batch[first:end]])


def _lines(part: pa.Table) -> pa.ChunkedArray:
    """Spark gives no `raw` text for a row that fills all the cells."""
    if not part["raw"].null_count:
        return part["raw"]
    cells = part.columns[: part.schema.get_field_index("raw")]
    tab = pa.scalar("\t", part["raw"].type)
    joined = pc.binary_join_element_wise(*cells, tab, null_handling="replace")
    return pc.coalesce(part["raw"], joined)


def _matches(texts: pa.Array | pa.ChunkedArray, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False), bool)


def _refuse(part: pa.Table, row: int, cause: str, remedy: str) -> NoReturn:
    line = _lines(part)[row].as_py().strip("\r\n").splitlines()[0]
    raise DataError(f"{part['file'][row].as_py()}: {cause}: {line:.200} ({remedy})")
