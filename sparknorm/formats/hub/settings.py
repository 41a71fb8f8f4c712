"""The rule for a repository's settings: each is followed, known to be harmless, or refused."""

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from sparknorm.errors import FormatError

# The content of a JSON file.
Settings: TypeAlias = dict[str, Any]

# For each known key, the values that are supported, or ANY.
Known: TypeAlias = Mapping[str, Collection[object] | None]
ANY = None


def any_value(*keys: str) -> dict[str, Collection[object] | None]:
    return dict.fromkeys(keys, ANY)


def unknown_keys(settings: Settings, known: Known) -> list[str]:
    """The keys that are not known, or not with their value. A null or empty value sets nothing."""
    given = {key: value for key, value in settings.items() if value not in (None, {}, [])}
    supported = {key: known.get(key, ()) for key in given}
    return [
        key for key, values in supported.items() if values is not ANY and given[key] not in values
    ]


def refuse_unknown(settings: Settings, known: Known, place: str) -> None:
    if keys := unknown_keys(settings, known):
        raise FormatError(f"{keys[0]} = {settings[keys[0]]!r:.120} in {place} is not supported")


def refuse(settings: Settings, keys: Collection[str], place: str) -> None:
    """Refuse these keys, in a file whose other keys a library reads for us."""
    refuse_unknown({key: settings[key] for key in keys if settings.get(key)}, {}, place)


def class_names(config: Settings) -> tuple[str, ...]:
    """The labels of a classifier of transformers, which leaves out its two default ones."""
    default = {i: f"LABEL_{i}" for i in range(config.get("num_labels", 2))}
    return in_order_of_ids(config.get("id2label") or default, "id2label")


def in_order_of_ids(labels: Mapping[Any, object], key: str) -> tuple[str, ...]:
    ids = sorted(labels, key=int)
    if list(map(int, ids)) != list(range(len(ids))):
        raise FormatError(f"{key} in config.json does not number its labels 0, 1, 2 and so on")
    return tuple(str(labels[index]) for index in ids)
