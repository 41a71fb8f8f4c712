"""Which cells of a CSV file are numbers, and what their values are."""

import re
from collections import Counter
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.cli.job import config
from sparknorm.errors import ConfigError, DataError

NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
_PLAIN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)$"
# Only whole groups lose their marks, so that 1,5 never becomes 15. India has pairs.
_GROUPED = r"^[+-]?[1-9]\d{{0,2}}({0}\d{{2,3}})*{0}\d{{3}}({1}\d*)?$"
_MISSING = ("na", "n/a", "#n/a", "null", "none", "-")
# A cell has the first of these forms that it matches.
_FORMS = {
    "code": r"^0\d+$",
    "long": r"^[+-]?\d{16,}$",  # A double would round it.
    "whole": r"^[+-]?\d+$",
    "grouped": _GROUPED.format("[.,]", "[.,]"),  # 1,234 may have either mark.
    "unmarked": r"(?i)^[+-]?(\d+e[+-]?\d+|nan|inf|infinity)$",
    "padded": r"^\d+\.\d*[1-9]0+$",  # As a code, 1.10 is not 1.1.
    "point": _PLAIN,
    "comma": NUMBER,
}


@dataclass(frozen=True)
class Notation:
    source: config.Input
    guessed_decimal: str = "."

    def __post_init__(self) -> None:
        mark = self.source.thousands
        if mark and not re.fullmatch(r"space|[^\da-zA-Z+-]", mark):
            raise ConfigError(f"--thousands takes one mark such as , or 'space', got {mark!r}")
        if mark and mark == self.source.decimal:
            raise ConfigError(f"--thousands and --decimal cannot both be {mark!r}")

    @property
    def decimal(self) -> str:
        implied = {",": ".", ".": ","}.get(self.source.thousands or "", self.guessed_decimal)
        return self.source.decimal or implied

    def blanked(self, cells: pa.Array, marks: tuple[str, ...] = ()) -> pa.Array:
        """The cells, with null for empty ones, for `marks` and for those of --missing."""
        missing = ["", *marks, *(mark.strip().lower() for mark in self.source.missing)]
        is_missing = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), pa.array(missing))
        return pc.if_else(is_missing, None, cells)

    def _ungrouped(self, cells: pa.Array, decimal: str) -> pa.Array:
        texts = pc.utf8_trim_whitespace(self.blanked(cells, _MISSING))
        if not (mark := self.source.thousands):
            return texts
        # Spreadsheets write a no-break space, wide or narrow, where people type a plain one.
        mark = r"\p{Zs}" if mark in (" ", "space") else rf"\x{{{ord(mark):x}}}"
        is_grouped = pc.match_substring_regex(texts, _GROUPED.format(mark, f"[{decimal}]"))
        return pc.if_else(is_grouped, pc.replace_substring_regex(texts, mark, ""), texts)

    def forms(self, cells: pa.Array) -> Counter[str]:
        """How many cells have each of the `_FORMS` or another, and two of the others, in quotes."""
        texts, counts = self._ungrouped(cells, ".,").drop_null(), Counter[str]()
        for form, pattern in _FORMS.items():
            others = texts.filter(pc.invert(pc.match_substring_regex(texts, pattern)))
            counts[form], texts = len(texts) - len(others), others
        counts["other"] = len(texts)
        return counts + Counter(f"'{text:.40}'" for text in texts.unique()[:2].to_pylist())

    def read(self, name: str, cells: pa.Array, *, strict: bool) -> tuple[pa.Array, pa.Array]:
        """The values, and the texts with a decimal point. Unless `strict`, words stay texts."""
        written = texts = self._ungrouped(cells, self.decimal)
        if self.decimal == ",":  # This makes a stray point as unreadable as a stray comma is.
            texts = pc.replace_substring(pc.replace_substring(texts, ".", ";"), ",", ".")
        is_number = pc.match_substring_regex(texts, _PLAIN)
        odd = written.filter(pc.invert(is_number))
        if not strict:
            odd = odd.filter(pc.match_substring_regex(odd, f"{NUMBER}|{_FORMS['grouped']}"))
        if len(odd):
            raise DataError(
                f"column {name!r} needs numbers with the --decimal mark {self.decimal!r}, but "
                f"holds: {odd[0].as_py():.200} (give --thousands or --decimal for a number, "
                "--missing for a missing value, --treat NAME=category to train on it as text, or "
                "--header for a name)"
            )
        values = pc.if_else(is_number, texts, None).cast(pa.float64())
        marks = [float(m.replace(",", ".")) for m in self.source.missing if re.match(NUMBER, m)]
        is_mark = pc.is_in(values, pa.array(marks, pa.float64()))  # -999 also stands for -999.0.
        texts = pc.if_else(is_number, texts, written)
        return pc.if_else(is_mark, None, values), pc.if_else(is_mark, None, texts)


def are_numbers(forms: Counter[str]) -> bool:
    """Whether a column holds numbers, but for a few words or one mark for a missing value."""
    numbers = sum(forms[form] for form in _FORMS)
    has_one_mark = sum(form.startswith("'") for form in forms) == 1
    return not forms["code"] and numbers > forms["other"] * (1 if has_one_mark else 9)
