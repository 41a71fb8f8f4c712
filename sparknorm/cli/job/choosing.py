"""Choosing a table's columns by name or pattern."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from sparknorm.core import checks
from sparknorm.errors import ConfigError, SchemaError


def chosen(wanted: Sequence[str], names: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """Names in any letter case, or patterns such as "pixel*", which never match the `reserved`."""
    if not wanted:
        raise ConfigError(
            f"name the feature columns with --columns; {checks.suggestion('', names)}"
        )
    taken = {name.lower() for name in reserved}
    by_folded: dict[str, list[str]] = {}
    for name in names:
        by_folded.setdefault(name.strip().lower(), []).append(name)
    columns: list[str] = []
    for pattern in wanted:
        folded = pattern.strip().lower()
        found = by_folded.get(folded) or [
            name
            for name in names
            if name.lower() not in taken and fnmatchcase(name.lower(), folded)
        ]
        if not found:
            raise SchemaError(
                f"there is no column {pattern!r}; {checks.suggestion(pattern, names)}"
            )
        columns += [pattern] if pattern in found and folded in by_folded else found
    return list(dict.fromkeys(columns))


def chosen_label(label: str, names: Sequence[str]) -> list[str]:
    """As `chosen`, but the error names the flag, since nobody may have typed this name."""
    try:
        return chosen([label], names)
    except SchemaError:
        hint = checks.suggestion(label, names)
        raise SchemaError(f"there is no column {label!r} for --label; {hint}") from None
