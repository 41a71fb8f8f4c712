"""Dates as people write them, rewritten in the ISO form that Arrow reads.

Each text is rewritten on its own, so its value does not depend on the rows that came with it.
"""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_YEAR_LAST = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b"
_YEAR_FIRST = {"day first": r"\3-\2-\1", "month first": r"\3-\1-\2"}
_MONTHS = (
    *("jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?"),
    *("aug(?:ust)?", "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?"),
)


def end_in_years(texts: Any) -> bool:
    """Whether all are like 03/04/2024, which does not tell the day from the month."""
    return bool(pc.all(pc.match_substring_regex(texts, _YEAR_LAST)).as_py())


def timestamps(texts: Any, order: str | None) -> Any:
    """Raises `ArrowInvalid` for what is no date, and without an `order` for 03/04/2024."""
    try:
        return _from_iso(texts)
    except pa.ArrowInvalid:
        return _from_iso(_rewritten(texts, _rules(order)))


def _rules(order: str | None) -> list[tuple[str, str]]:
    rules = [(_YEAR_LAST, _YEAR_FIRST[order])] if order else []
    for number, name in enumerate(_MONTHS, 1):
        rules += [
            (rf"(?i)^{name}\.? (\d\d?),? (\d{{4}})\b", rf"\2-{number}-\1"),
            (rf"(?i)^(\d\d?)[- ]{name}\.?[- ](\d{{4}})\b", rf"\2-{number}-\1"),
        ]
    return [
        *rules,
        (r"^(\d{4})[/.](\d\d?)[/.](\d\d?)\b", r"\1-\2-\3"),
        (r"^(\d{4})-(\d)-", r"\1-0\2-"),
        (r"^(\d{4}-\d\d)-(\d)\b", r"\1-0\2"),
        (r"(?i) 12(:\d\d(?::\d\d)?) ?am$", r" 00\1"),
        *((rf"(?i) 0?{hour}(:\d\d(?::\d\d)?) ?pm$", rf" {hour + 12}\1") for hour in range(1, 12)),
        (r"(?i) (0?[1-9]|1[0-2])(:\d\d(?::\d\d)?) ?[ap]m$", r" \1\2"),
        (r",? (\d\d?:)", r" \1"),
        (r" (\d:)", r" 0\1"),
    ]


def _from_iso(texts: Any) -> Any:
    complete = [
        (r"^(\d{4}-\d\d-\d\d)$", r"\1T00:00"),
        (r"(\.\d{6})\d+", r"\1"),
        (r"(:\d\d(?:\.\d+)?)(?: UTC)?$", r"\1Z"),
        (r"([+-]\d\d:\d\d)Z$", r"\1"),
    ]
    return _rewritten(texts, complete).cast(pa.timestamp("us", "UTC"))


def _rewritten(texts: Any, rules: list[tuple[str, str]]) -> Any:
    for pattern, replacement in rules:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts
